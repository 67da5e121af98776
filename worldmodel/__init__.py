"""Explore once, solve later: reward-free exploration with a world model, and zero-shot adaptation."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from worldmodel.shadowing import check_not_shadowed

if TYPE_CHECKING:
    from planners.objectives.base import Objective
    from tasks.episodes import Episode
    from tasks.errors import RunError, UserError
    from tasks.extra_rewards import tolerance
    from worldmodel.comparison.compare import compare
    from worldmodel.comparison.findings import Comparison
    from worldmodel.experiment.evaluation import Evaluation
    from worldmodel.experiment.forecast import Forecast
    from worldmodel.experiment.importing import import_minari
    from worldmodel.experiment.launch import explore
    from worldmodel.experiment.named_environment import make_env
    from worldmodel.experiment.policy import Policy
    from worldmodel.experiment.run import Run, load
    from worldmodel.report.video import Video

__all__ = [
    "Comparison",
    "Episode",
    "Evaluation",
    "Forecast",
    "Objective",
    "Policy",
    "Run",
    "RunError",
    "UserError",
    "Video",
    "compare",
    "explore",
    "import_minari",
    "load",
    "make_env",
    "tolerance",
]

# Read when torch loads. By default its idle threads spin for so long that, beside any other busy
# process, training is ten times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "300")

# Imported on first use, so that `worldmodel --help` does not wait for torch.
_HOMES = {
    "Comparison": "worldmodel.comparison.findings",
    "Episode": "tasks.episodes",
    "Evaluation": "worldmodel.experiment.evaluation",
    "Forecast": "worldmodel.experiment.forecast",
    "Objective": "planners.objectives.base",
    "Policy": "worldmodel.experiment.policy",
    "Run": "worldmodel.experiment.run",
    "RunError": "tasks.errors",
    "UserError": "tasks.errors",
    "Video": "worldmodel.report.video",
    "compare": "worldmodel.comparison.compare",
    "explore": "worldmodel.experiment.launch",
    "import_minari": "worldmodel.experiment.importing",
    "load": "worldmodel.experiment.run",
    "make_env": "worldmodel.experiment.named_environment",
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
