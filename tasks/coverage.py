"""The grid on which exploration is measured, and which Go-Explore archives. docs/explorers.md defines it."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from gymnasium import spaces as gym_spaces

from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.physics.simulator import Simulator
from tasks.spaces.observations import Spaces
from tasks.spaces.serialise import leaves

Cell = tuple[int, ...]
CellOf = Callable[[Any], Hashable]
_COORDINATES = 6  # with more, nearly every state would have a cell to itself
_ANGLE, _LENGTH, _BINS = math.pi / 4, 0.2, 10


class Grid:
    """A grid over a simulator's first joints, or else over the observation's first values without appended `noise`."""

    def __init__(self, spaces: Spaces, simulator: Simulator | None, noise: int = 0) -> None:
        self._spaces, self._simulator = spaces, simulator if simulator and simulator.joints else None
        self._axes: list[Callable[[np.ndarray], int]] = []
        start = 0
        for _, leaf in leaves(spaces.observation):
            size = gym_spaces.flatdim(leaf)
            if size and not spaces.is_pixel[start] and start < spaces.observation_size - noise:
                self._axes += _axes(leaf, start)
            start += size

    def cell(self, observation: np.ndarray) -> Cell:
        """The cell of the present state, whose flat observation is given."""
        if self._simulator:
            position = self._simulator.data.qpos.tolist()
            return tuple(
                round(position[index] / _ANGLE) % 8 if is_angle else round(position[index] / _LENGTH)
                for index, is_angle in self._simulator.joints[:_COORDINATES]
                if index < len(position)  # the environment may have loaded another model
            )
        if self._axes:
            return tuple(axis(observation) for axis in self._axes[:_COORDINATES])
        return tuple(int(band.mean() // 8) for band in np.array_split(self._spaces.split(observation)[1], _COORDINATES))


def _axes(leaf: Any, start: int) -> list[Callable[[np.ndarray], int]]:
    def chosen(first: int, classes: int) -> Callable[[np.ndarray], int]:
        return lambda flat: int(flat[first : first + classes].argmax())

    def binned(index: int, low: float, high: float) -> Callable[[np.ndarray], int]:
        if 0 < high - low < 1e6:
            return lambda flat: min(max(int((flat[index] - low) / (high - low) * _BINS), -1), _BINS - 1)
        return lambda flat: round(2 * math.asinh(flat[index]))

    if isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete):
        sizes = np.ravel(leaf.n if isinstance(leaf, gym_spaces.Discrete) else leaf.nvec)
        return [chosen(start + end - size, size) for size, end in zip(sizes, sizes.cumsum(), strict=True)]
    box: Any = gym_spaces.flatten_space(leaf)
    bounds = zip(box.low[:_COORDINATES], box.high[:_COORDINATES], strict=True)
    return [binned(start + index, float(low), float(high)) for index, (low, high) in enumerate(bounds)]


def cells_of(episode: Episode, cell_of: CellOf | None = None) -> list[Hashable]:
    """The cell in which each action ended. `cell_of` replaces the grid: it maps an observation to its cell."""
    if cell_of is None:
        return list(map(tuple, episode.cells.tolist()))
    try:
        return [tuple(np.ravel(cell_of(observation)).tolist()) for observation in episode.observations[1:]]  # type: ignore[call-overload]
    except Exception as error:
        raise UserError(
            f"The coverage function, given an observation, raised {type(error).__name__}: {error}"
        ) from error
