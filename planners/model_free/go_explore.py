"""Go-Explore (Ecoffet et al. 2021): first return to a known cell without exploring, then explore from it."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from planners.model_free.base import Random, Start
from planners.objectives.features import Features
from tasks.envs.recorder import StepResult
from tasks.spaces.observations import Spaces
from worldmodel.core.config_types import Size
from worldmodel.core.nn.actions import ActionLayout
from worldmodel.core.nn.extra_state import as_tensor, from_tensor
from worldmodel.core.nn.layers import MLP
from worldmodel.core.nn.soap import Soap

Step = dict[str, Any]
"""`parent` (the step before, or None), `seed`, `state`, `action`, `next_state`, `cell`, `length` and `score`."""
_UNITS, _BATCH, _LEARNING_RATE = 64, 64, 5e-3
_HINDSIGHT, _PATIENCE, _UPDATES = 3, 5, 20
_NOISE, _COPIES = 0.02, 4


@dataclass(frozen=True)
class GoExploreSettings:
    random_actions: Size = 10
    """The random actions that are taken from each cell after returning to it."""
    robustify_every: Size = 20
    """With a task weight, one episode in this many is the imitator's, from an ordinary start."""


class Archive(nn.Module):
    """The best trajectory to each cell, as a tree of steps. A cell is never dropped, so no frontier is forgotten."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.cells: dict[str, dict[str, Any]] = {}
        """Each one's best `step` with its `snapshot` and `mask`, whether it `ends` the episode, and times `chosen`."""

    def improves(self, step: Step) -> bool:
        """A higher score is better, and then a shorter way."""
        known = self.cells.get(step["cell"])
        return known is None or _merit(step) > _merit(self.steps[known["step"]])

    def add(self, steps: list[Step], snapshot: np.ndarray, ends: bool, mask: np.ndarray | None = None) -> int:
        """Keep `steps`, which go on from the first one's parent, for the last one's cell. Returns its number."""
        parent = steps[0]["parent"]
        for step in steps:
            self.steps.append(step | {"parent": parent})
            parent = len(self.steps) - 1
        chosen = self.cells.get(steps[-1]["cell"], {"chosen": 0})["chosen"]
        self.cells[steps[-1]["cell"]] = {"step": parent, "snapshot": snapshot.tolist(), "ends": ends, "chosen": chosen}
        if mask is not None:
            self.cells[steps[-1]["cell"]]["mask"] = mask.tolist()
        return int(parent)

    def choose(self, generator: random.Random) -> dict[str, Any] | None:
        """A cell to go on from, with a chance of 1/(1 + times chosen)², which favours the frontier."""
        cells = [cell for cell in self.cells.values() if not cell["ends"]]
        if not cells:
            return None
        (cell,) = generator.choices(cells, [(1 + each["chosen"]) ** -2 for each in cells])
        cell["chosen"] += 1
        return cell

    def best(self) -> int | None:
        """The last step of the trajectory with the highest score, among those that ended an episode if any did."""
        cells = [cell for cell in self.cells.values() if cell["ends"]] or self.cells.values()
        return max((cell["step"] for cell in cells), key=lambda number: _merit(self.steps[number]), default=None)

    def trajectory(self, number: int | None) -> list[Step]:
        steps = []
        while number is not None:
            steps.append(self.steps[number])
            number = steps[-1]["parent"]
        return steps[::-1]

    def get_extra_state(self) -> Tensor:
        return as_tensor([self.steps, self.cells])

    def set_extra_state(self, state: Tensor) -> None:
        self.steps, self.cells = from_tensor(state)


def _merit(step: Step) -> tuple[float, int]:
    return step["score"], -step["length"]


class Imitator(nn.Module):
    """A small policy that learns to repeat demonstrated actions."""

    updates: Tensor

    def __init__(self, inputs: int, spaces: Spaces) -> None:
        super().__init__()
        self.actions, self.network = ActionLayout(spaces.actions), MLP(inputs, _UNITS, 2, spaces.action_size)
        self._nearest = spaces.actions.nearest
        self.optimiser = Soap(self.network.parameters(), _LEARNING_RATE, clip=1)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def act(self, inputs: Tensor, mask: np.ndarray | None = None) -> np.ndarray:
        return self._nearest(self.network(inputs)[0].numpy(), mask)

    def fit(self, inputs: Tensor, actions: Tensor, most_updates: int) -> None:
        """Train until it repeats every demonstration, or the updates are spent."""
        for _ in range(most_updates):
            if (self.actions.nearest(self.network(inputs)) - actions).abs().max() < 0.05:
                return
            rows = torch.randperm(len(inputs))[:_BATCH]
            self.optimiser.minimise((self.network(inputs[rows]) - actions[rows]).square().mean())
            self.updates += 1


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
        """Drop the route's steps up to `cell`. An agent that has lost the route explores from where it is."""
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
