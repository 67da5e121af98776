"""The interface of a planner that acts in one environment, with no lag."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import nn

from tasks.recorder import Outcome
from tasks.spaces import Spaces


class Start(NamedTuple):
    """Where an episode is to begin: the reset of this seed, and then the snapshot if there is one."""

    seed: int
    snapshot: np.ndarray | None = None


class OnlinePlanner(nn.Module, ABC):
    """Its state is saved between episodes. `random` is seeded anew for each, so it needs no saving."""

    def __init__(self) -> None:
        super().__init__()
        self.random = random.Random()
        self.updates = 0
        self.metrics: dict[str, float] = {}
        """The latest values, for the run's curves."""

    def begin(self, seed: int) -> Start:
        """Before each episode, which would by itself have this seed."""
        self.random.seed(seed)
        return Start(seed)

    @abstractmethod
    def act(self, observation: np.ndarray) -> np.ndarray | None:
        """A flat action for a flat observation. None ends the episode."""

    def watch(
        self, observation: np.ndarray, action: np.ndarray, outcome: Outcome, snapshot: Callable[[], np.ndarray]
    ) -> None:
        """See what the action led to. `snapshot` gives the environment's state now."""


class Random(OnlinePlanner):
    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._actions = spaces.actions

    def begin(self, seed: int) -> Start:
        self._generator = np.random.default_rng(seed)
        return super().begin(seed)

    def act(self, observation: np.ndarray) -> np.ndarray:
        return self._actions.sample(self._generator)
