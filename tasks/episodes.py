"""An episode, at the simulator's own resolution."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from tasks.physics.scene import Scene
from tasks.spaces.observations import Spaces

Patches = dict[str, np.ndarray]
"""By name, rows of (step, flat index, value), in the order of their steps."""


@dataclass(frozen=True, eq=False, repr=False)
class Episode:
    """T actions, held for S simulator steps in all.

    Users read `observations`, `actions`, `rewards`, `terminated` and `truncated`.
    """

    spaces: Spaces
    step_observations: np.ndarray
    """[S + 1, V], flattened, without their images."""
    frames: np.ndarray
    """[T + 1, P], the images' pixels."""
    step_rewards: np.ndarray
    """[S], the environment's own."""
    snapshots: np.ndarray
    """[S, state], with no columns where there is no simulator."""
    unit_actions: np.ndarray
    """[T, A]: continuous values in [-1, 1], and discrete ones one-hot."""
    ends: np.ndarray
    """[T], the episode's step count after each action."""
    clock: np.ndarray
    """[T], the whole run's step count after each action."""
    cells: np.ndarray
    """[T, D], where on coverage's grid each action ended."""
    scene: Scene
    """What its reset changed in the MuJoCo model."""
    terminated: bool = False
    """Whether it reached a state with no future."""
    truncated: bool = False
    """Whether a time limit ended it: the environment's, or `collect.episode_limit`. The run's budget is none."""
    restored: bool = False
    """Whether it began at a snapshot, and not at one of the task's start states."""
    seed: int = 0
    """The seed of its reset."""
    env_index: int = 0
    """Which of the run's environments it took place in."""
    began: int = 0
    """The rounds of actions that the run had taken before it."""
    patches: Patches = field(default_factory=dict)
    """What the simulator held that the snapshots alone do not give back."""
    action_masks: np.ndarray | None = None
    """[T + 1, A], False for the classes that each observation ruled out. None if the environment gave no mask."""

    def __len__(self) -> int:
        return len(self.ends)

    def __repr__(self) -> str:
        return f"Episode(actions={len(self)}, steps={self.steps}, terminated={self.terminated})"

    @property
    def steps(self) -> int:
        """S, the number of simulator steps."""
        return len(self.step_rewards)

    @property
    def flat_observations(self) -> np.ndarray:
        """[T + 1, O]: what the agent saw."""
        return self.spaces.join(self.step_observations[np.r_[0, self.ends]], self.frames)

    @cached_property
    def observations(self) -> Any:
        """T + 1 observations in the environment's own form: a list for a Dict or Tuple, else an array."""
        return _gathered(self.spaces.observation, [self.spaces.unflatten(row) for row in self.flat_observations])

    @cached_property
    def actions(self) -> Any:
        """T actions, exactly as the environment received them."""
        return _gathered(self.spaces.action, [self.spaces.actions.to_environment(row) for row in self.unit_actions])

    @property
    def desired_goals(self) -> np.ndarray:
        """[T, G]: in a goal environment, the goal that each action was taken for."""
        return self.flat_observations[:-1, self.spaces.goal].astype(np.float64)

    @property
    def rewards(self) -> np.ndarray:
        """[T]: the environment's own reward for each action."""
        return self.sum_by_action(self.step_rewards)

    @property
    def succeeded(self) -> bool:
        """A step paid more than 0; or, where steps only cost, the episode terminated."""
        return bool(self.step_rewards.max() > 0 or (self.terminated and self.step_rewards.sum() < 0))

    @property
    def action_of_step(self) -> np.ndarray:
        """[S]: the number of the action that was held in each step."""
        return np.repeat(np.arange(len(self)), np.diff(self.ends, prepend=0))

    def sum_by_action(self, values: np.ndarray) -> np.ndarray:
        """[S, ...] to [T, ...]."""
        return np.add.reduceat(values, np.r_[0, self.ends][:-1])

    def until(self, clock: int) -> "Episode":
        """The part that existed when the run had taken `clock` steps. It may be empty."""
        actions = int(np.searchsorted(self.clock, clock, side="right"))
        steps = self.ends[actions - 1] if actions else 0
        parts: dict[str, Any] = {name: getattr(self, name)[:count] for name, count in rows_of(actions, steps).items()}
        parts["patches"] = {name: rows[rows[:, 0] < steps] for name, rows in self.patches.items() if rows[0, 0] < steps}
        parts["action_masks"] = None if self.action_masks is None else self.action_masks[: actions + 1]
        whole = actions == len(self)
        return replace(self, terminated=self.terminated and whole, truncated=self.truncated and whole, **parts)


def rows_of(actions: Any, steps: Any) -> dict[str, Any]:
    """The length of each of an episode's arrays."""
    rows = {"step_observations": steps + 1, "frames": actions + 1, "step_rewards": steps, "snapshots": steps}
    return rows | dict.fromkeys(("unit_actions", "ends", "clock", "cells"), actions)


def _gathered(space: gym_spaces.Space[Any], items: list[Any]) -> Any:
    return items if isinstance(space, gym_spaces.Dict | gym_spaces.Tuple) else np.array(items)
