"""`make_env`: an environment as a run's agent sees it."""

from collections.abc import Mapping
from typing import Any

from tasks.envs import registry
from tasks.envs.wrappers import Env
from worldmodel.runs.config import VIEW_SETTINGS, Config


def make_env(env: str | registry.Factory, env_kwargs: Mapping[str, Any] | None = None, **settings: Any) -> Env:
    """Make a Gymnasium environment from any name that `explore` takes. It does not repeat actions.

    `settings` are those of `explore` that choose what is observed: `obs`, `size`, `camera`, `grey`, `fit_drawing`
    and `noise`.
    """
    view = Config().override(settings, only=VIEW_SETTINGS).view()
    return registry.resolve(env, env_kwargs, view).make()
