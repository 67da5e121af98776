"""Rewards unlike the built-in ones. Each pays 0 to 1 a step. Only `turn` and `sidestep` helped choose defaults."""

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


def hop_backwards(physics):
    """Hopper: stand, and travel backwards at 1 m/s."""
    return wm.tolerance(physics.height(), (0.6, 2)) * _at_least(-physics.speed(), 1)


def squat(physics):
    """Hopper: hold the torso upright, between 0.4 and 0.6 m above the foot."""
    upright = max(physics.named.data.xmat["torso", "zz"], 0)
    return upright * wm.tolerance(physics.height(), (0.4, 0.6), margin=0.2)


def somersault(physics):
    """Hopper: turn forwards at 5 rad/s."""
    return _at_least(physics.named.data.qvel["rooty"].item(), 5)


def turn(physics):
    """Quadruped: stay upright, and turn left at 1.5 rad/s."""
    return max(physics.torso_upright(), 0) * _at_least(physics.named.data.qvel["root"][5], 1.5)


def sidestep(physics):
    """Quadruped: stay upright, and travel to its left at 0.5 m/s."""
    return max(physics.torso_upright(), 0) * _at_least(physics.torso_velocity()[1], 0.5)


def crouch(physics):
    """Quadruped: stay upright, with the torso below 0.35 m."""
    height = physics.named.data.xpos["torso", "z"]
    return max(physics.torso_upright(), 0) * wm.tolerance(height, (0, 0.35), margin=0.3)
