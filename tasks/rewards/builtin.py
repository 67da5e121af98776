"""Benchmark rewards that dm_control lacks, as defined by URLB (walker, quadruped) and Plan2Explore (cheetah)."""

from collections.abc import Callable
from math import inf
from typing import Any

from tasks.physics.tolerance import tolerance


def _unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)


def walker_flip(physics: Any) -> float:
    standing = tolerance(physics.torso_height(), bounds=(1.2, inf), margin=0.6)
    upright = (1 + physics.torso_upright()) / 2
    spinning = _unit(physics.named.data.subtree_angmom["torso", "y"] / 5)
    return float((3 * standing + upright) / 4 * (5 * spinning + 1) / 6)


def quadruped_stand(physics: Any) -> float:
    return float(1 + physics.torso_upright()) / 2


def quadruped_jump(physics: Any) -> float:
    height = physics.named.data.subtree_com["torso", "z"]
    high = tolerance(height, bounds=(1, inf), margin=1, sigmoid="linear", value_at_margin=0.5)
    return quadruped_stand(physics) * float(high)


def cheetah_run_backward(physics: Any) -> float:
    return _unit(-physics.speed() / 10)


def cheetah_flip(physics: Any) -> float:
    return _unit(physics.named.data.qvel["rooty"].item() / 5)


def cheetah_flip_backward(physics: Any) -> float:
    return _unit(-physics.named.data.qvel["rooty"].item() / 5)


EXTRA_REWARDS: dict[str, dict[str, Callable[[Any], float]]] = {
    "walker": {"flip": walker_flip},
    "quadruped": {"stand": quadruped_stand, "jump": quadruped_jump},
    "cheetah": {"run_backward": cheetah_run_backward, "flip": cheetah_flip, "flip_backward": cheetah_flip_backward},
}
