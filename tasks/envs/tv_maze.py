"""A maze with a distant goal, and near the start a TV that the agent's remote switches at random."""

from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

_PLAN = (
    "S..#.....#...",
    "..T#.###.#.#.",
    "...#.#...#.#.",
    "#.##.#.###.#.",
    "#....#.....#.",
    "#.########.#.",
    "#......#...#.",
    "######.#.###.",
    ".......#.#G..",
)
_MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1), (0, 0))
_REMOTE, _SCREEN, _TILE = 4, 16, 4
FLOOR = [(row, column) for row, line in enumerate(_PLAN) for column, mark in enumerate(line) if mark != "#"]
START, TV, GOAL = (next(cell for cell in FLOOR if _PLAN[cell[0]][cell[1]] == mark) for mark in "STG")
_INDICES = {cell: index for index, cell in enumerate(FLOOR)}


class TvMaze(gymnasium.Env[dict[str, Any], int]):
    """Four moves and the remote, for 200 steps. The goal pays 1 and ends the episode.

    The screen is seen only from the TV's square, and is dark elsewhere. There the remote draws one of
    `channels` fixed images, or with None, pure noise.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 10}  # type: ignore[misc]
    horizon = 200

    def __init__(self, channels: int | None = 8, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        self._channels = np.random.default_rng(0).integers(0, 2, (channels, _SCREEN), np.int8) if channels else None
        screen = spaces.MultiBinary(_SCREEN) if channels else spaces.Box(0, 1, (_SCREEN,))
        self.observation_space = spaces.Dict([("place", spaces.Discrete(len(FLOOR))), ("screen", screen)])
        self.action_space = spaces.Discrete(len(_MOVES))  # type: ignore[assignment]

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._cell, self._steps, self._programme = START, 0, int(self.np_random.integers(2**40))
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        ahead = self._cell[0] + _MOVES[action][0], self._cell[1] + _MOVES[action][1]
        self._cell = ahead if ahead in _INDICES else self._cell
        self._programme += bool(action == _REMOTE and self._cell == TV)
        self._steps += 1
        solved = self._cell == GOAL
        truncated = self._steps >= self.horizon and not solved
        return self._observe(), float(solved), solved, truncated, {"coverage_cell": self._cell}

    def render(self) -> np.ndarray:
        """The maze from above, with the screen as a band below it."""
        tiles = np.zeros((len(_PLAN), len(_PLAN[0]), 3), np.uint8)
        tiles[tuple(np.transpose(FLOOR))] = 110
        tiles[TV], tiles[GOAL], tiles[self._cell] = (60, 60, 200), (60, 200, 60), (255, 40, 40)
        maze = tiles.repeat(_TILE, 0).repeat(_TILE, 1)
        band = (255.0 * self._screen())[np.arange(maze.shape[1]) * _SCREEN // maze.shape[1]].astype(np.uint8)
        return np.concatenate([maze, np.broadcast_to(band[:, None], (4 * _TILE, maze.shape[1], 3))])

    def snapshot(self) -> np.ndarray:
        return np.array([*self._cell, self._steps, self._programme])

    def restore(self, snapshot: np.ndarray) -> dict[str, Any]:
        row, column, self._steps, self._programme = map(int, snapshot)
        self._cell = row, column
        return self._observe()

    def _observe(self) -> dict[str, Any]:
        return {"place": _INDICES[self._cell], "screen": self._screen()}

    def _screen(self) -> np.ndarray:
        if self._cell != TV:
            return np.zeros(_SCREEN, np.float32 if self._channels is None else np.int8)
        random = np.random.default_rng(self._programme)
        return random.random(_SCREEN, np.float32) if self._channels is None else random.choice(self._channels)
