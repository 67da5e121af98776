"""Six walker rewards unlike the built-in ones, written after the defaults were settled. Each pays 0 to 1 a step."""

from math import inf

import worldmodel as wm


def _at_least(value, target):
    return min(max(value / target, 0), 1)


def moonwalk(physics):
    """Stand upright, and travel backwards at 1 m/s."""
    standing = wm.tolerance(physics.torso_height(), (1.1, inf), margin=0.5) * (1 + physics.torso_upright()) / 2
    return standing * _at_least(-physics.horizontal_velocity(), 1)


def crawl(physics):
    """Travel forwards at 1.5 m/s, with the torso below 0.6 m."""
    return wm.tolerance(physics.torso_height(), (0, 0.6), margin=0.3) * _at_least(physics.horizontal_velocity(), 1.5)


def bow(physics):
    """Keep the torso level, face down, and above 0.9 m."""
    level = wm.tolerance(physics.named.data.xmat["torso", "xz"], (0.9, 1), margin=0.6)
    return level * wm.tolerance(physics.torso_height(), (0.9, inf), margin=0.4)


def bounce(physics):
    """Move the torso up or down at 2 m/s."""
    return _at_least(abs(physics.named.data.qvel["rootz"].item()), 2)


def kneel(physics):
    """Hold the torso upright, with both knees bent past 2 radians."""
    knees = physics.named.data.qpos[["left_knee", "right_knee"]].max()
    return max(physics.torso_upright(), 0) * wm.tolerance(knees, (-inf, -2), margin=1)


def legs_up(physics):
    """Lie down, with both feet above 0.9 m."""
    feet = physics.named.data.xpos[["left_foot", "right_foot"], "z"].min()
    return wm.tolerance(physics.torso_height(), (0, 0.3), margin=0.3) * wm.tolerance(feet, (0.9, inf), margin=0.6)
