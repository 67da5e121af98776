from functools import partial

import numpy as np
import pytest

from tasks.rewards.source import source_of
from tests.environments import near

GOAL, TOKEN = np.array([1.5, 2]), "hunter2"


def distance(position):
    return abs(position - GOAL).sum()


def reach(physics, scale=1):
    return TOKEN and -scale * distance(physics.position())


class Reach:
    def __init__(self, goal):
        self.goal = goal

    def __call__(self, physics):
        return -abs(physics.position() - self.goal)


def typed(text):
    return eval(text)


@pytest.mark.parametrize(
    "make",
    [
        near,
        Reach,
        lambda x: partial(reach, scale=x),
        lambda x: lambda physics, x=x: x,
        lambda x: typed(f"lambda physics: {x}"),
        lambda x: (lambda physics: 1, lambda physics: 2)[x - 1],
    ],
)
def test_rewards_that_share_their_text_are_told_apart(make):
    assert source_of(make(1)) == source_of(make(1)) != source_of(make(2))


def test_the_source_has_its_numbers_and_helpers_but_no_strings():
    source = source_of(reach)
    assert all(part in source for part in ("GOAL = [1.5, 2.0]", "def distance", "def reach"))
    assert TOKEN not in source
