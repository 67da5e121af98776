"""Any fixed-size action space as one flat vector: continuous values in [-1, 1], and discrete ones one-hot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from tasks.errors import UserError
from tasks.spaces.serialise import Space, leaves


class Actions:
    """A Box is continuous. A Discrete, and each entry of a MultiDiscrete or MultiBinary, is one discrete part."""

    def __init__(self, space: Space) -> None:
        self.space, self.size = space, 0
        self.discrete_parts: list[range] = []
        """The flat indices of each discrete part's classes."""
        self._parts: list[tuple[Space, slice]] = []
        for _, leaf in leaves(space):
            start = self.size
            if isinstance(leaf, spaces.Box):
                _check_bounded(leaf)
                self.size += spaces.flatdim(leaf)
            for count in _class_counts(leaf):
                self.discrete_parts.append(range(self.size, self.size + count))
                self.size += count
            self._parts.append((leaf, slice(start, self.size)))
        if not self.size:
            raise UserError(f"The action space {space} is empty, so an agent could change nothing.")
        self._spans = [span(leaf) if isinstance(leaf, spaces.Box) else None for leaf, _ in self._parts]
        self.discrete = isinstance(space, spaces.Discrete)
        self._numbers = list(np.arange(space.n, dtype=space.dtype) + space.start) if self.discrete else []  # type: ignore[attr-defined]

    def to_environment(self, unit: np.ndarray) -> Any:
        """The environment's own action."""
        if self.discrete:  # a tabular learner's whole step is quicker than the general way
            return self._numbers[unit.argmax()]
        if isinstance(box := self.space, spaces.Box):
            return _gymnasium_flat(box, unit, self._spans[0]).astype(box.dtype, copy=False).reshape(box.shape)
        flat = [
            _gymnasium_flat(leaf, unit[indices], ends)
            for (leaf, indices), ends in zip(self._parts, self._spans, strict=True)
        ]
        return spaces.unflatten(self.space, np.concatenate(flat))

    def flat_own(self, action: Any) -> np.ndarray:
        """An action's values in the environment's own units, end to end. A class is its number."""
        parts = list(action.values()) if isinstance(action, dict) else action
        return (
            np.concatenate([self.flat_own(each) for each in parts])
            if isinstance(parts, list | tuple)
            else np.ravel(parts)
        )

    def to_unit(self, action: Any) -> np.ndarray:
        """The inverse of `to_environment`."""
        flat, parts = np.asarray(spaces.flatten(self.space, action), np.float64), []
        for leaf, _ in self._parts:
            part, flat = np.split(flat, [spaces.flatdim(leaf)])
            if isinstance(leaf, spaces.Box):
                low, high = span(leaf)
                part = 2 * (part - low) / np.where(high > low, high - low, 1) - 1
            parts.append(np.column_stack([1 - part, part]).ravel() if isinstance(leaf, spaces.MultiBinary) else part)
        return np.concatenate(parts).astype(np.float32)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """An environment's action mask as booleans [A], which are False for each class that is not allowed.

        The mask has the form that `Space.sample(mask=)` takes, or is one flat array with a value for each class.
        """
        try:
            flat = _flat_mask(self.space, mask)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UserError(f"The action mask {mask!r} does not fit {self.space}: {error}") from error
        if not all(flat[part.start : part.stop].any() for part in self.discrete_parts):
            raise UserError(f"The action mask {mask!r} allows no action of {self.space}.")
        return flat

    def sample(self, random: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """A uniformly random flat action, among those that a flat mask allows."""
        return self.nearest(random.uniform(-1, 1, self.size), mask)

    def nearest(self, values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """The valid flat action with these continuous values, and in each part the allowed class that is highest."""
        unit = (values if mask is None else np.where(mask, values, -np.inf)).astype(np.float32)
        for part in self.discrete_parts:
            classes = unit[part.start : part.stop]
            chosen = classes.argmax()
            classes.fill(0)
            classes[chosen] = 1
        return unit.clip(-1, 1, out=unit)


def stack_masks(masks: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Flat masks as one array, in which None allows everything. None if all of them are."""
    given = next((mask for mask in masks if mask is not None), None)
    return None if given is None else np.array([np.ones_like(given) if mask is None else mask for mask in masks])


def _class_counts(leaf: Space) -> list[int]:
    if isinstance(leaf, spaces.Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, spaces.MultiDiscrete):
        return [int(count) for count in leaf.nvec.flat]
    return [2] * spaces.flatdim(leaf) if isinstance(leaf, spaces.MultiBinary) else []


def _flat_mask(space: Space, mask: Any) -> np.ndarray:
    if isinstance(space, spaces.Dict):
        if unknown := set(mask or ()) - set(space):
            raise ValueError(f"there is no action called {unknown.pop()!r}")
        return np.concatenate([_flat_mask(item, (mask or {}).get(key)) for key, item in space.items()])
    if isinstance(space, spaces.Tuple):
        masks = [None] * len(space) if mask is None else mask
        return np.concatenate([_flat_mask(item, part) for item, part in zip(space, masks, strict=True)])
    size = sum(_class_counts(space))
    if mask is None or not size:
        return np.ones(size or spaces.flatdim(space), bool)
    values = _ravel(mask)
    if isinstance(space, spaces.MultiBinary) and 2 * values.size == size:
        if values.dtype == bool:
            raise ValueError("give 0 or 1 for an entry that must have that value, and 2 for a free one")
        return np.column_stack([values != 1, values != 0]).ravel()
    if values.size != size or not ((values == 0) | (values == 1)).all():
        raise ValueError(f"it needs {size} values, which are 1 for an allowed action and 0 for the others")
    return values.astype(bool)


def _ravel(values: Any) -> np.ndarray:
    """Nested sequences of any lengths, end to end."""
    return np.concatenate([_ravel(each) for each in values]) if isinstance(values, list | tuple) else np.ravel(values)


def _gymnasium_flat(leaf: Any, unit: np.ndarray, ends: tuple[np.ndarray, np.ndarray] | None) -> np.ndarray:
    if ends is None:
        return unit[1::2] if isinstance(leaf, spaces.MultiBinary) else unit
    (low, high), share = ends, (unit.astype(np.float64) + 1) / 2
    value = low * (1 - share) + high * share
    value = value if leaf.low.dtype.kind == "f" else value.round()
    return np.asarray(np.minimum(np.maximum(value, leaf.low.ravel()), leaf.high.ravel()))


def span(box: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """What [-1, 1] maps to. Whole numbers each get an equal share of it."""
    margin = 0 if box.low.dtype.kind == "f" else 0.5
    return box.low.ravel().astype(np.float64) - margin, box.high.ravel().astype(np.float64) + margin


def _check_bounded(box: spaces.Box) -> None:
    if not box.is_bounded():
        raise UserError(
            f"The action space {box} is unbounded. Give it finite bounds with "
            "gymnasium.wrappers.TransformAction(env, lambda action: action, Box(low, high))."
        )
