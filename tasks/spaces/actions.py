"""Any fixed-size action space as one flat vector: amounts in [-1, 1], and choices one-hot."""

from typing import Any

import numpy as np
from gymnasium import spaces

from tasks.errors import UserError
from tasks.spaces.serialise import Space, leaves


class Actions:
    """A Box holds amounts. A Discrete, and each entry of a MultiDiscrete or MultiBinary, is a choice."""

    def __init__(self, space: Space) -> None:
        self.space, self.size = space, 0
        self.discrete_parts: list[range] = []
        """The places of each choice's options."""
        self._parts: list[tuple[Space, slice]] = []
        for _, leaf in leaves(space):
            start = self.size
            if isinstance(leaf, spaces.Box):
                _check_bounded(leaf)
                self.size += spaces.flatdim(leaf)
            for options in _options(leaf):
                self.discrete_parts.append(range(self.size, self.size + options))
                self.size += options
            self._parts.append((leaf, slice(start, self.size)))
        if not self.size:
            raise UserError(f"The action space {space} is empty, so an agent could change nothing.")
        self.discrete = isinstance(space, spaces.Discrete)
        self._numbers = list(np.arange(space.n, dtype=space.dtype) + space.start) if self.discrete else []  # type: ignore[attr-defined]

    def to_environment(self, unit: np.ndarray) -> Any:
        """The environment's own action."""
        if self.discrete:  # a tabular learner's whole step is quicker than the general way
            return self._numbers[unit.argmax()]
        flat = [_gymnasium_flat(leaf, unit[place]) for leaf, place in self._parts]
        return spaces.unflatten(self.space, np.concatenate(flat))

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

    def sample(self, random: np.random.Generator) -> np.ndarray:
        """A uniformly random flat action."""
        unit = random.uniform(-1, 1, self.size).astype(np.float32)
        for choice in self.discrete_parts:
            options = unit[choice.start : choice.stop]
            chosen = options.argmax()
            options.fill(0)
            options[chosen] = 1
        return unit


def _options(leaf: Space) -> list[int]:
    if isinstance(leaf, spaces.Discrete):
        return [int(leaf.n)]
    if isinstance(leaf, spaces.MultiDiscrete):
        return [int(options) for options in leaf.nvec.flat]
    return [2] * spaces.flatdim(leaf) if isinstance(leaf, spaces.MultiBinary) else []


def _gymnasium_flat(leaf: Space, unit: np.ndarray) -> np.ndarray:
    if not isinstance(leaf, spaces.Box):
        return unit[1::2] if isinstance(leaf, spaces.MultiBinary) else unit
    (low, high), share = span(leaf), (unit.astype(np.float64) + 1) / 2
    amount = low * (1 - share) + high * share
    return np.asarray(
        (amount if leaf.low.dtype.kind == "f" else amount.round()).clip(leaf.low.ravel(), leaf.high.ravel())
    )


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
