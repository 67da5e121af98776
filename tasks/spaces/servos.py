"""What is known of an arm's position servos."""

from typing import NamedTuple


class Servo(NamedTuple):
    """An actuator whose action is a position for one joint. Targets are unit actions, from −1 to 1."""

    action: int
    """Its index in a flat action."""
    position: int
    """Its joint's index in a flat observation."""
    scale: float
    offset: float
    """The target that holds a position x is scale · x + offset."""
    start: float
    """The target that holds the first pose."""
    reach: float
    """How far a target must lie from the joint for all of the servo's force, up to the whole range of 2."""
