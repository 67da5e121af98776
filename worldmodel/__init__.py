"""Explore once, solve later: reward-free exploration with a world model, and zero-shot adaptation."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from worldmodel.shadowing import check_not_shadowed

if TYPE_CHECKING:
    from tasks.environments import make_env
    from tasks.episodes import Episode
    from tasks.errors import UserError
    from tasks.extra_rewards import tolerance
    from worldmodel.experiment.evaluation import Evaluation
    from worldmodel.experiment.forecast import Forecast
    from worldmodel.experiment.launch import explore
    from worldmodel.experiment.policy import Policy
    from worldmodel.experiment.run import Run, load

__all__ = [
    "Episode",
    "Evaluation",
    "Forecast",
    "Policy",
    "Run",
    "UserError",
    "explore",
    "load",
    "make_env",
    "tolerance",
]

# Read when torch loads. By default its idle threads spin for so long that, beside any other busy
# process, training is ten times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "300")

# Imported on first use, so that `worldmodel --help` does not wait for torch.
_HOMES = {
    "Episode": "tasks.episodes",
    "Evaluation": "worldmodel.experiment.evaluation",
    "Forecast": "worldmodel.experiment.forecast",
    "Policy": "worldmodel.experiment.policy",
    "Run": "worldmodel.experiment.run",
    "UserError": "tasks.errors",
    "explore": "worldmodel.experiment.launch",
    "load": "worldmodel.experiment.run",
    "make_env": "tasks.environments",
    "tolerance": "tasks.extra_rewards",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'worldmodel' has no attribute {name!r}")
    check_not_shadowed()
    # Kept, because rewards call `wm.tolerance` at every step.
    globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
