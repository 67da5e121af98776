"""Six walker rewards unlike the built-in ones, written after the defaults were settled. Each pays 0 to 1 a step."""

from math import inf

import worldmodel as wm


def backwards(physics):
    """Travel backwards at 2 m/s, in any posture."""
    return wm.tolerance(-physics.horizontal_velocity(), (2, inf), margin=2, sigmoid="linear", value_at_margin=0)


def crouch(physics):
    """Hold the torso upright at 0.7 m."""
    return wm.tolerance(physics.torso_height(), (0.65, 0.75), margin=0.3) * max(physics.torso_upright(), 0)


def headstand(physics):
    """Upside down, with both feet high."""
    feet = physics.named.data.xpos[["left_foot", "right_foot"], "z"].min()
    return (1 - physics.torso_upright()) / 2 * wm.tolerance(feet, (1.2, inf), margin=0.8)


def high_kick(physics):
    """Stand with the left foot above 0.8 m."""
    foot = physics.named.data.xpos["left_foot", "z"]
    return wm.tolerance(physics.torso_height(), (1.1, inf), margin=0.5) * wm.tolerance(foot, (0.8, inf), margin=0.7)


def splits(physics):
    """The feet 1.4 m apart along the ground."""
    left, right = physics.named.data.xpos[["left_foot", "right_foot"], "x"]
    return wm.tolerance(abs(left - right), (1.4, inf), margin=1)


def roll_back(physics):
    """Turn the torso backwards at 4 rad/s."""
    return min(max(-physics.named.data.qvel["rooty"].item() / 4, 0), 1)
