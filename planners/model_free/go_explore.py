"""Go-Explore (Ecoffet et al. 2021): first return to a known cell without exploring, then explore from it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from planners.model_free.archive import Archive, Step
from planners.model_free.base import Random, Start
from planners.model_free.imitation import Imitator
from planners.objectives.features import Features
from tasks.envs.recorder import StepResult
from tasks.spaces.observations import Spaces
from worldmodel.core.config_types import Size

_HINDSIGHT, _PATIENCE, _UPDATES = 3, 5, 20
_NOISE, _COPIES = 0.02, 4


@dataclass(frozen=True)
class GoExploreSettings:
    random_actions: Size = 10
    """The random actions that are taken from each cell after returning to it."""
    robustify_every: Size = 20
    """With a task weight, one episode in this many is the imitator's, from an ordinary start."""


class GoExplore(Random):
    """It returns by restoring the simulator, or else by a policy whose goal is the trajectory's next state."""

    episodes: Tensor

    def __init__(self, spaces: Spaces, settings: GoExploreSettings, task_weight: float, restores: bool) -> None:
        super().__init__(spaces)
        self._settings, self._task_weight = settings, task_weight
        self.archive, self.features = Archive(), Features(spaces)
        self.returner = None if restores else Imitator(2 * self.features.sizes.state, spaces)
        self.robust = Imitator(self.features.sizes.state, spaces) if task_weight else None
        self.register_buffer("episodes", torch.zeros((), dtype=torch.long))

    def begin(self, seed: int) -> Start:
        start = super().begin(seed)
        self.episodes += 1
        self._last: Step = {"seed": seed, "length": 0, "score": 0.0}
        self._parent: int | None = None
        self._unarchived: list[Step] = []
        self._route: list[Step] = []
        self._left, self._lost = self._settings.random_actions, 0
        self._imitating = bool(self.robust and self.episodes % self._settings.robustify_every == 0)
        self.metrics["archive/cells"] = len(self.archive.cells)
        if self._imitating:
            self._robustify()
        elif cell := self.archive.choose(self.random):
            step = self.archive.steps[cell["step"]]
            self._last["seed"] = step["seed"]
            if self.returner:
                self._route = self.archive.trajectory(cell["step"])
                self.returner.fit(*self._hindsight(self._route), _UPDATES)
                return Start(step["seed"])
            self._last, self._parent = step, cell["step"]
            return Start(step["seed"], np.array(cell["snapshot"]), np.array(cell["mask"]) if "mask" in cell else None)
        return start

    def act(self, observation: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray | None:  # type: ignore[override]
        if self.robust and self._imitating:
            return self.robust.act(self._standard([self._shrunk(observation)]), mask)
        if self.returner and self._route:
            state_and_goal = self._standard([self._shrunk(observation), self._route[0]["next_state"]])
            return self.returner.act(state_and_goal.view(1, -1), mask)
        self._left -= 1
        return super().act(observation, mask) if self._left >= 0 else None

    def watch(
        self, observation: np.ndarray, action: np.ndarray, outcome: StepResult, snapshot: Callable[[], np.ndarray]
    ) -> None:
        last, cell = self._last, ",".join(map(str, outcome.cell))
        step = {"parent": self._parent, "seed": last["seed"], "length": last["length"] + 1, "cell": cell}
        step["score"] = last["score"] + (self._task_weight * outcome.reward if self._task_weight else 0)
        if self.returner or self.robust:
            self.features.track(torch.as_tensor(outcome.observation[None], dtype=torch.float32))
            step |= {"state": self._shrunk(observation), "next_state": self._shrunk(outcome.observation)}
        self._last = step | {"action": action.tolist()}
        self._unarchived.append(self._last)
        # A time limit is no goal, and nothing can be explored from it.
        if self.archive.improves(step) and (outcome.terminated or not outcome.episode):
            state = np.empty(0) if self.returner else snapshot()
            self._parent = self.archive.add(self._unarchived, state, outcome.terminated, outcome.mask)
            self._unarchived = []
        if self._route:
            self._follow(cell)
        if self._imitating and outcome.episode:
            self.metrics["robust/return"] = float(outcome.episode.step_rewards.sum())

    def _follow(self, cell: str) -> None:
        """Strike off the route as far as `cell`. Once lost, explore from here."""
        ahead = [step["cell"] for step in self._route[:_PATIENCE]]
        self._lost = 0 if cell in ahead else self._lost + 1
        self._route = self._route[ahead.index(cell) + 1 :] if cell in ahead else self._route * (self._lost < _PATIENCE)

    def _hindsight(self, route: list[Step]) -> tuple[Tensor, Tensor]:
        """Each action, with a state that was in fact reached a little later as its goal."""
        pairs = [(step, later) for t, step in enumerate(route) for later in route[t : t + _HINDSIGHT]]
        states = self._standard([step["state"] for step, _ in pairs])
        goals = self._standard([later["next_state"] for _, later in pairs])
        return torch.cat([states, goals], 1), torch.tensor([step["action"] for step, _ in pairs])

    def _robustify(self) -> None:
        """Imitate the best trajectory, from states with noise on them, so that a small slip does not derail it."""
        if self.robust and (route := self.archive.trajectory(self.archive.best())):
            # Where a state recurs, only its last action led on. The earlier ones would teach a loop.
            route = list({tuple(step["state"]): step for step in route}.values())
            states = self._standard([step["state"] for step in route] * _COPIES)
            actions = torch.tensor([step["action"] for step in route] * _COPIES)
            self.robust.fit(states + _NOISE * torch.randn_like(states), actions, 10 * _UPDATES)

    def _shrunk(self, observation: np.ndarray) -> list[float]:
        return self.features.shrink(torch.as_tensor(observation[None], dtype=torch.float32))[0].tolist()

    def _standard(self, states: list[list[float]]) -> Tensor:
        return self.features.standardise(torch.tensor(states))
