"""One environment, with action repeat, that records its episodes."""

from typing import Any, NamedTuple

import numpy as np

from tasks.environments import Environment, simulator_of, spaces_of
from tasks.episodes import Episode
from tasks.errors import UserError


class Outcome(NamedTuple):
    """What one action led to."""

    observation: np.ndarray
    reward: float
    terminated: bool
    steps: int
    episode: Episode | None
    """The finished episode, if the action ended one."""


class Recorder:
    def __init__(self, environment: Environment, action_repeat: int, step_limit: int) -> None:
        self._name, self._env = environment.name, environment.make()
        self._action_repeat, self._step_limit = action_repeat, step_limit
        self._spaces, self._simulator = spaces_of(self._env), simulator_of(self._env)
        self._actions: list[np.ndarray] = []

    def reset(self, seed: int) -> np.ndarray:
        self._actions = []
        self._rewards: list[float] = []
        self._snapshots: list[np.ndarray] = []
        self._ends: list[int] = []
        self._clock: list[int] = []
        self._observations = [self._flatten(self._env.reset(seed=seed)[0])]
        self._scene = self._simulator.stage.capture() if self._simulator else {}
        return self._observations[0]

    def step(self, action: np.ndarray, clock: int) -> Outcome:
        """Hold a flat action in [-1, 1]. `clock` is the run's step count once this round is over."""
        start, scaled = len(self._rewards), self._spaces.scale_action(action)
        for _ in range(self._action_repeat):
            observation, reward, terminated, truncated, _ = self._env.step(scaled.copy())
            self._rewards.append(float(reward))
            self._observations.append(self._flatten(observation))
            self._snapshots.append(self._simulator.snapshot.copy() if self._simulator else np.empty(0))
            if ended := terminated or truncated or len(self._rewards) >= self._step_limit:
                break
        self._actions.append(action)
        self._ends.append(len(self._rewards))
        self._clock.append(clock)
        held = self._rewards[start:]
        episode = self.cut(bool(terminated)) if ended else None
        return Outcome(self._observations[-1], sum(held), bool(terminated), len(held), episode)

    def cut(self, terminated: bool = False) -> Episode | None:
        """End the episode here and return it, unless no action has been taken."""
        actions, self._actions = self._actions, []
        if not actions:
            return None
        return Episode(
            self._spaces,
            step_observations=np.array(self._observations),
            step_rewards=np.array(self._rewards),
            snapshots=np.array(self._snapshots),
            unit_actions=np.array(actions, np.float32),
            ends=np.array(self._ends),
            clock=np.array(self._clock),
            terminated=terminated,
            scene=self._scene,
        )

    def close(self) -> None:
        self._env.close()

    def _flatten(self, observation: Any) -> np.ndarray:
        flat = self._spaces.flatten(observation)
        if problem := self._spaces.not_finite(flat):
            raise UserError(f"{self._name} gave {problem} at step {len(self._rewards)} of an episode.")
        return flat
