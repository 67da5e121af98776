"""Small environments that each test one property of an explorer."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium

from tasks.envs.chain import Chain
from tasks.envs.tv_maze import TvMaze

EXAMPLES = ("chain-40", "trap-chain-20", "tv-maze", "tv-maze-noise")

TV_MAZES = ("tv-maze", "tv-maze-noise", "worldmodel/TvMaze-v0", "python:TvMaze")
"""The names that a run in the TV maze can have."""

gymnasium.register("worldmodel/Chain-v0", "tasks.envs.chain:Chain")
gymnasium.register("worldmodel/TrapChain-v0", "tasks.envs.chain:Chain", kwargs={"traps": True})
gymnasium.register("worldmodel/TvMaze-v0", "tasks.envs.tv_maze:TvMaze")


def find(name: str) -> Callable[..., gymnasium.Env[Any, Any]] | None:
    if match := re.fullmatch(r"(trap-)?chain-(\d+)", name):
        return partial(Chain, length=int(match[2]), traps=bool(match[1]))
    return {"tv-maze": partial(TvMaze), "tv-maze-noise": partial(TvMaze, channels=None)}.get(name)
