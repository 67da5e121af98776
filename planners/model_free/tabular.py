"""Tabular Q-learning: ε-greedy, optimistic, or with a bonus from counts."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from planners.model_free.base import ModelFreePlanner
from tasks.envs.recorder import StepResult
from tasks.spaces.observations import Spaces
from worldmodel.core.config_types import Discount, Fraction, Number, Weight
from worldmodel.core.nn.extra_state import Table


@dataclass(frozen=True)
class TabularSettings:
    epsilon: Fraction = 0.1
    """The chance of a uniformly random action."""
    step_size: Fraction = 0.2
    """The share of each error that corrects the value, α."""
    discount: Discount = 0.99
    """The discount of future rewards, γ."""
    initial_value: Number = 0.0
    """The value of an untried action. A high one makes the learner optimistic."""
    count_scale: Weight = 0.5
    """The scale β in the bonus β/√N(s, a)."""


class TabularQ(ModelFreePlanner):
    """In plain Python, which for so small a step is many times faster than arrays."""

    def __init__(self, spaces: Spaces, settings: TabularSettings, task_weight: float, bonus_weight: float) -> None:
        super().__init__()
        self.table, self._settings = Table(), settings
        self._rows, self._actions = self.table.rows, list(np.eye(spaces.action_size, dtype=np.float32))
        self._task_weight, self._beta = task_weight, bonus_weight * settings.count_scale
        self._numbered = isinstance(spaces.observation, Discrete)
        self._latest: list[Any] = [None, None]  # a list, because setting a Module's attribute is slow

    def row(self, observation: np.ndarray) -> Any:
        """A state's values and its counts, for each action."""
        if observation is not self._latest[0]:  # each is asked for three times in a row
            key = int(observation.argmax()) if self._numbered else observation.tobytes().hex()
            if key not in self._rows:
                self._rows[key] = [self._settings.initial_value] * len(self._actions), [1] * len(self._actions)
            self._latest[:] = observation, self._rows[key]
        return self._latest[1]

    def act(self, observation: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        values, actions, draw = self.row(observation)[0], self._actions, self.random.random
        if mask is not None:
            values, actions = list(compress(values, mask)), list(compress(actions, mask))
        best = max(values)
        if draw() < self._settings.epsilon:
            return actions[int(draw() * len(values))]
        action: int = values.index(best)
        for _ in range(int(draw() * values.count(best))):  # ties are broken at random
            action = values.index(best, action + 1)
        return actions[action]

    def watch(
        self, observation: np.ndarray, action: np.ndarray, outcome: StepResult, snapshot: Callable[[], np.ndarray]
    ) -> None:
        """Q(s, a) += α (r + β/√N(s, a) + γ max Q(s′, ·) − Q(s, a))."""
        (values, counts), taken, settings = self.row(observation), int(action.argmax()), self._settings
        counts[taken] += 1
        bonus = self._beta / counts[taken] ** 0.5
        target = bonus + (self._task_weight * outcome.reward if self._task_weight else 0)
        if not outcome.terminated:
            following = self.row(outcome.observation)[0]
            target += settings.discount * max(following if outcome.mask is None else compress(following, outcome.mask))
        values[taken] += settings.step_size * (target - values[taken])
        if self._beta:
            self.metrics["bonus/mean"] = bonus
