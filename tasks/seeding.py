"""Seeds for episodes and processes, derived from the run's one seed."""

from enum import IntEnum

import numpy as np


class SeedStream(IntEnum):
    """What a seed is for. Each purpose has its own stream, so that evaluation never repeats an explored start."""

    EXPLORATION = 0
    EVALUATION = 1
    FEW_SHOT = 2
    FORECAST = 3
    RANKS = 4
    RANDOM_BASELINE = 5
    UPDATES = 6
    GOALS = 7


def episode_seed(*path: int) -> int:
    """Unrelated seeds for different paths, where `seed + i` would let runs share environments."""
    return int(np.random.SeedSequence([len(path), *path]).generate_state(1)[0])
