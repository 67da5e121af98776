"""The interface of a planner that acts in one environment, and sees each step before it takes the next."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import nn

from tasks.envs.recorder import Recorder, StepResult
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.spaces.observations import Spaces


class Start(NamedTuple):
    """Where an episode is to begin: the reset of this seed, and then the snapshot if there is one."""

    seed: int
    snapshot: np.ndarray | None = None
    mask: np.ndarray | None = None
    """The action mask that held at the snapshot."""


class ModelFreePlanner(nn.Module, ABC):
    """Its state is saved between episodes. `random` is seeded anew for each, so it needs no saving."""

    def __init__(self) -> None:
        super().__init__()
        self.random = random.Random()
        self.updates = 0
        self.metrics: dict[str, float] = {}
        """The latest values, for the run's curves."""

    def begin(self, seed: int) -> Start:
        """Choose where the next episode begins. By default that is the reset with this seed."""
        self.random.seed(seed)
        return Start(seed)

    @abstractmethod
    def act(self, observation: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray | None:
        """A flat action for a flat observation, among those that a flat mask allows. None ends the episode."""

    def watch(
        self, observation: np.ndarray, action: np.ndarray, outcome: StepResult, snapshot: Callable[[], np.ndarray]
    ) -> None:
        """See what the action led to. `snapshot` gives the environment's state now."""


class Random(ModelFreePlanner):
    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._actions = spaces.actions

    def begin(self, seed: int) -> Start:
        self._generator = np.random.default_rng(seed)
        return super().begin(seed)

    def act(self, observation: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        return self._actions.sample(self._generator, mask)


def play(
    recorder: Recorder, planner: ModelFreePlanner, seed: int, steps: int, began: int = 0, rewarded: bool = False
) -> Episode:
    """One episode, of at most `steps`. `rewarded` says that the planner uses the environment's reward."""
    start, episode = planner.begin(seed), None
    observation = recorder.reset(start.seed, 0, began, start.snapshot, start.mask)
    mask = recorder.action_mask()
    while episode is None and steps > 0 and (action := planner.act(observation, mask)) is not None:
        outcome = recorder.step(action)
        if rewarded and not math.isfinite(outcome.reward):
            raise UserError(f"The environment's reward was {outcome.reward}, and task_weight uses it.")
        planner.watch(observation, action, outcome, recorder.snapshot)
        observation, mask, episode, steps = outcome.observation, outcome.mask, outcome.episode, steps - outcome.steps
    return episode or recorder.so_far()
