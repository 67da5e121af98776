"""The goals that one policy is trained for."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box

from tasks.episodes import Episode
from tasks.errors import UserError, described
from tasks.user_code import load_object

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
"""The keys of a goal environment's observations."""
MOST_VALUES, _LARGEST = 256, 1e15
Achieved = Callable[[Any], Any]
GoalsLike = Box | np.ndarray | list[Any] | Achieved | str


@dataclass(frozen=True, eq=False)
class Goals:
    values: np.ndarray
    """[N, G]: the goals themselves, or the two corners of a box of them."""
    is_box: bool = False

    @property
    def size(self) -> int:
        return int(self.values.shape[1])

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        if self.is_box:
            return random.uniform(self.values[0], self.values[1], (count, self.size))
        return self.values[random.integers(len(self.values), size=count)]

    def checked(self, given: Any, count: int) -> np.ndarray:
        """[count, G], from one goal or from that many. They need not be among these."""
        values = _numbers(given, "The goal")
        if values.size != self.size and values.shape != (count, self.size):
            several = f", or an array of {count} such goals" * (count > 1)
            raise UserError(f"The goal has the shape {values.shape}. This policy takes {self.size} values{several}.")
        return np.resize(values, (count, self.size))


def resolve(given: GoalsLike) -> Goals | Achieved:
    """A Box, an array [N, G] or a function of an observation; or as text, `file.py:name` or JSON."""
    goals: Any = _read(given) if isinstance(given, str) else given
    if callable(goals):
        return goals  # type: ignore[no-any-return]
    if isinstance(goals, Box):
        if goals.low.dtype.kind != "f" or not goals.is_bounded():
            raise UserError(f"goals cannot be {goals}: a Box of goals needs finite bounds, and a float type.")
        return Goals(_table(np.stack([goals.low.ravel(), goals.high.ravel()]), "goals"), is_box=True)
    return Goals(_table(goals, "goals"))


def achieved_in(episode: Episode, achieved: Achieved) -> np.ndarray:
    """[T, G], the goal that each action led to."""
    try:
        found = [np.ravel(achieved(episode.spaces.unflatten(row))) for row in episode.flat_observations[1:]]
    except Exception as error:
        raise UserError(f"The goals function, given an observation, raised {described(error)}") from error
    return _table(found, "What the goals function gives")


def achieved_goal(observation: dict[str, np.ndarray]) -> np.ndarray:
    """The goals of a goal environment, unless others are given."""
    return observation[ACHIEVED]


def is_goal_env(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether it keeps to Gymnasium-Robotics' interface."""
    space: Any = env.observation_space
    has_keys = isinstance(space, gymnasium.spaces.Dict) and all(
        isinstance(space.get(k), Box) for k in (ACHIEVED, DESIRED)
    )
    return has_keys and space[ACHIEVED].shape == space[DESIRED].shape and hasattr(env.unwrapped, "compute_reward")


def _read(text: str) -> Any:
    if not text.lstrip().startswith(("[", "{")) and ":" in text:
        return load_object(text)
    try:
        found = json.loads(text)
        return (
            Box(np.array(found["low"]), np.array(found["high"]), dtype=np.float64) if isinstance(found, dict) else found
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f'goals cannot be {text!r} ({error}). Give file.py:name, a box such as {{"low": [0, 0], "high": [1, 1]}}, '
            "or a list such as [[0, 1], [1, 0]]."
        ) from error


def _table(given: Any, what: str) -> np.ndarray:
    values = _numbers(given, what)
    if values.ndim != 2 or not values.size or values.shape[1] > MOST_VALUES:
        raise UserError(
            f"{what} has the shape {values.shape}. It must be [N, G]: a row a goal, of 1 to {MOST_VALUES} values."
        )
    return values


def _numbers(given: Any, what: str) -> np.ndarray:
    try:
        values = np.array(given, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"{what} must be an array of numbers, not {repr(given)[:80]}.") from error
    if not (abs(values) <= _LARGEST).all():
        raise UserError(f"{what} must hold finite numbers, not {values[~(abs(values) <= _LARGEST)].flat[0]}.")
    return values
