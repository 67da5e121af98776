"""Explore once, solve later: reward-free exploration with a world model, and zero-shot adaptation."""

import importlib
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from worldmodel import process
from worldmodel.shadowing import check_not_shadowed

if TYPE_CHECKING:
    from planners.objectives.base import Objective as Objective
    from tasks.episodes import Episode as Episode
    from tasks.errors import RunError as RunError
    from tasks.errors import UserError as UserError
    from tasks.physics.tolerance import tolerance as tolerance
    from worldmodel.adaptation.forecast import Forecast as Forecast
    from worldmodel.adaptation.imagined_env import ImaginedEnv as ImaginedEnv
    from worldmodel.api.explore import explore as explore
    from worldmodel.api.explore import import_minari as import_minari
    from worldmodel.api.make_env import make_env as make_env
    from worldmodel.api.policy import Policy as Policy
    from worldmodel.api.run import Run as Run
    from worldmodel.api.run import load as load
    from worldmodel.comparison.compare import compare as compare
    from worldmodel.comparison.results import Comparison as Comparison
    from worldmodel.evaluation.returns import Evaluation as Evaluation
    from worldmodel.report.video import Video as Video

# This registers the diagnostics with Gymnasium. Where `tasks` is a file of the user's, our first use says so.
with process.importing(), suppress(ImportError):
    check_not_shadowed()
    importlib.import_module("tasks.envs.diagnostics")

# Imported on first use, so that `worldmodel --help` does not wait for torch.
_HOMES = {
    "Comparison": "worldmodel.comparison.results",
    "Episode": "tasks.episodes",
    "Evaluation": "worldmodel.evaluation.returns",
    "Forecast": "worldmodel.adaptation.forecast",
    "ImaginedEnv": "worldmodel.adaptation.imagined_env",
    "Objective": "planners.objectives.base",
    "Policy": "worldmodel.api.policy",
    "Run": "worldmodel.api.run",
    "RunError": "tasks.errors",
    "UserError": "tasks.errors",
    "Video": "worldmodel.report.video",
    "compare": "worldmodel.comparison.compare",
    "explore": "worldmodel.api.explore",
    "import_minari": "worldmodel.api.explore",
    "load": "worldmodel.api.run",
    "make_env": "worldmodel.api.make_env",
    "tolerance": "tasks.physics.tolerance",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'worldmodel' has no attribute {name!r}")
    check_not_shadowed()
    with process.importing():
        # The value is kept, because rewards call `wm.tolerance` at every step.
        globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
