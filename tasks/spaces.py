"""Gymnasium spaces as the learner and the run folder see them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from tasks.errors import UserError


@dataclass(frozen=True)
class Spaces:
    """An environment's spaces. The learner sees flat observations, and flat actions in [-1, 1]."""

    observation: spaces.Space[Any]
    action: spaces.Box

    def __post_init__(self) -> None:
        _describe(self.observation)
        if not isinstance(self.action, spaces.Box) or self.action.dtype.kind != "f":
            raise UserError(f"Actions must be a Box of floats, but the action space is {self.action}.")
        if not self.action.is_bounded():
            raise UserError(
                f"The action space {self.action} is unbounded. Give it finite bounds with "
                "gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high))."
            )

    @property
    def observation_size(self) -> int:
        return spaces.flatdim(self.observation)

    @property
    def action_size(self) -> int:
        return spaces.flatdim(self.action)

    def flatten(self, observation: Any) -> np.ndarray:
        """A flat copy of one observation."""
        return np.asarray(spaces.flatten(self.observation, observation))

    def checked(self, observation: Any) -> np.ndarray:
        """`flatten`, for an observation that comes from the user."""
        try:
            flat = self.flatten(observation)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"The observation does not fit {self.observation}: {error!r}") from error
        if flat.shape != (self.observation_size,):
            raise UserError(
                f"The observation has {flat.size} values, and {self.observation} has {self.observation_size}."
            )
        if problem := self.not_finite(flat):
            raise UserError(f"Cannot act on {problem}.")
        return flat

    def unflatten(self, observation: np.ndarray) -> Any:
        return spaces.unflatten(self.observation, observation.copy())

    def not_finite(self, flat: np.ndarray) -> str | None:
        """Names the first NaN or infinity in a flat observation, if there is one."""
        finite = np.isfinite(flat)
        if finite.all():
            return None
        index = int(finite.argmin())
        key: str | int = index
        if isinstance(self.observation, spaces.Dict):
            key = [name for name, space in self.observation.items() for _ in range(spaces.flatdim(space))][index]
        return f"{'NaN' if np.isnan(flat[index]) else flat[index]} in observation[{key!r}]"

    def scale_action(self, action: np.ndarray) -> np.ndarray:
        """Map one flat action from [-1, 1] to the environment's own bounds, shape and type."""
        low, high = self.action.low, self.action.high
        share = (action.reshape(low.shape).astype(np.float64) + 1) / 2
        return np.asarray((low * (1 - share) + high * share).clip(low, high), self.action.dtype)

    def describe(self) -> dict[str, Any]:
        """The spaces as plain data, which `from_description` reads."""
        return {"observation": _describe(self.observation), "action": _describe(self.action)}

    @classmethod
    def from_description(cls, description: dict[str, Any]) -> "Spaces":
        return cls(_build(description["observation"]), _build(description["action"]))


def _describe(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[key, _describe(item)] for key, item in space.items()]}
    if isinstance(space, spaces.Box):
        # As text, because JSON has no infinity.
        low, high = space.low.astype(str).tolist(), space.high.astype(str).tolist()
        return {"type": "Box", "low": low, "high": high, "dtype": str(space.dtype)}
    raise UserError(f"Observations must be a Box or a Dict of them, but the space holds {space}.")


def _build(description: dict[str, Any]) -> Any:
    if description["type"] == "Dict":
        return spaces.Dict([(key, _build(item)) for key, item in description["items"]])
    low, high = (np.array(description[bound]).astype(description["dtype"]) for bound in ("low", "high"))
    return spaces.Box(low, high, dtype=description["dtype"])
