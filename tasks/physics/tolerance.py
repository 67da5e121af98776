"""dm_control's `tolerance`, which spends microseconds on array handling, with a short way for a few numbers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from tasks.physics.libraries import rewards

_FLOATS, _FEW, _HUGE = (float, np.float64), 6, 1e100
_PLAIN = (*_FLOATS, int)


def tolerance(
    x: Any, bounds: Any = (0.0, 0.0), margin: float = 0.0, sigmoid: str = "gaussian", value_at_margin: float = 0.1
) -> Any:
    """1 where `x` is within `bounds`. Outside them it falls off, to `value_at_margin` at a distance of `margin`.

    It takes and gives what `dm_control.utils.rewards.tolerance` does. `sigmoid` is the shape of the fall: gaussian,
    linear, quadratic, hyperbolic, long_tail, reciprocal, cosine or tanh_squared. With no margin, it is a step.
    """
    lower, upper = bounds
    plain = type(lower) in _PLAIN and type(upper) in _PLAIN and type(margin) in _PLAIN
    if plain and type(value_at_margin) in _PLAIN and (curve := _curve(lower, upper, margin, sigmoid, value_at_margin)):
        if type(x) in _FLOATS:
            return curve(float(x))
        if type(x) is np.ndarray and x.dtype == np.float64 and x.ndim < 2 and x.size <= _FEW:
            return np.array([curve(each, in_array=True) for each in x.tolist()] if x.ndim else curve(float(x)))
    return rewards.tolerance(x, bounds, margin, sigmoid, value_at_margin)


@lru_cache(256)
def _curve(lower: float, upper: float, margin: float, sigmoid: str, edge: float) -> Callable[..., float] | None:
    """None for the rarer shapes, and for arguments that dm_control refuses."""
    lower, upper, margin = float(lower), float(upper), float(margin)
    if not (lower <= upper and margin >= 0 and 0 <= edge < 1):
        return None
    if margin == 0:
        return lambda x, in_array=False: float(lower <= x <= upper)
    if sigmoid == "gaussian" and edge:
        scale = float(np.sqrt(-2 * np.log(edge)))
    elif sigmoid in ("linear", "quadratic"):
        scale = float(1 - edge if sigmoid == "linear" else np.sqrt(1 - edge))
    else:
        return None

    def curve(x: float, in_array: bool = False) -> float:
        if lower <= x <= upper:
            return 1.0
        distance = (lower - x if x < lower else x - upper) / margin * scale
        # NumPy squares an array by multiplying and a number with pow, and their last bits can differ.
        square = distance * distance if in_array or distance > _HUGE else distance**2
        if sigmoid == "gaussian":
            return float(np.exp(-0.5 * square))
        return (1 - (distance if sigmoid == "linear" else square)) if distance < 1 else 0.0

    return curve
