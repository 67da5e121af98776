"""From what the user names to a factory of Gymnasium environments."""

import json
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tasks.envs import diagnostics, dm_env, dmc, model_file
from tasks.envs.wrappers import Env, Noisy, ObservationConfig, Pixels, can_render
from tasks.errors import UserError, unknown_name
from tasks.physics.simulator import simulator_of
from tasks.spaces.observations import Spaces
from tasks.user_code import load_object

Factory = Callable[..., Any]
DECISION_PERIOD = 0.04
"""Seconds that an action is held by default in dm_control."""


@dataclass(frozen=True)
class EnvFactory:
    """A kind of environment: its name in the run folder, and how to make one."""

    name: str
    """It has a colon exactly when making the environment runs the user's own code or reads their files."""
    factory: Factory
    view: ObservationConfig = ObservationConfig()

    def make(self, drawable: bool = False) -> Env:
        """As the agent sees it. Pictures of its own are left as they are."""
        env, view = self.bare(), self.view
        adds_images = view.obs != "state" and not spaces_of(env).images
        if (drawable or adds_images) and not can_render(env):
            env.close()
            env = self._drawable(env)
        env = Noisy(env, view.noise) if view.noise else env
        return Pixels(env, view) if adds_images else env

    def unseen(self) -> "EnvFactory":
        """Without the pictures that we add, where coverage does not depend on them."""
        with closing(self.bare()) as env:
            return replace(self, view=ObservationConfig()) if simulator_of(env) else self

    def bare(self, **options: Any) -> Env:
        """With its own observations."""
        try:
            env = self.factory(**options)
        except Exception as error:
            reason = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            raise UserError(f"Could not make {self.name}: {reason}") from error
        if hasattr(env, "observation_spec"):
            env = dm_env.adopt(env)
        if not isinstance(env, gymnasium.Env):
            raise UserError(f"{self.name} returned {type(env).__name__}, not a gymnasium.Env or a dm_control one.")
        return env

    def _drawable(self, plain: Env) -> Env:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise UserError(f"{self.name} gives no pictures: its render_modes lack 'rgb_array'.")
        try:
            return self.bare(render_mode="rgb_array")
        except UserError as error:
            raise UserError(f"{error}. For pictures, make it with render_mode='rgb_array'.") from error


def resolve(
    env: str | Factory, kwargs: Mapping[str, Any] | None = None, view: ObservationConfig | None = None
) -> EnvFactory:
    """`dmc/domain[-task]`, a diagnostic, a Gymnasium id, `file.py:factory`, `model.xml` or a callable."""
    name, factory = _find(str(env) if isinstance(env, Path) else env)
    return EnvFactory(name, partial(factory, **kwargs or {}), view or ObservationConfig())


def _find(env: str | Factory) -> tuple[str, Factory]:
    if callable(env):
        return f"python:{getattr(env, '__name__', type(env).__name__)}", env
    if not isinstance(env, str):
        raise UserError(f"Give an environment's name or a function that makes one, not {type(env).__name__}.")
    if env.endswith(".xml"):
        return f"mujoco:{Path(env).name}", partial(model_file.load, str(Path(env).expanduser().resolve()))
    if ".py:" in env:
        return f"python:{env.rpartition(':')[2]}", load_object(env)
    if ":" in env:
        return env, partial(gymnasium.make, env)
    if env.startswith(dmc.PREFIX):
        domain, task = dmc.parse(env)
        return f"{dmc.PREFIX}{domain}-{task}", partial(dmc.SuiteEnv, domain, task)
    if factory := diagnostics.find(env):
        return env, factory
    if env not in gymnasium.registry:
        names = [*gymnasium.registry, *diagnostics.EXAMPLES, *(dmc.PREFIX + domain for domain in dmc.DOMAINS)]
        raise unknown_name("environment", env, names)
    return env, partial(gymnasium.make, env)


def checked_kwargs(kwargs: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Keyword arguments, or JSON text of them, as the run folder will hold them."""
    try:
        plain = json.loads(kwargs if isinstance(kwargs, str) else json.dumps(kwargs or {}))
    except (TypeError, ValueError) as error:
        raise UserError(
            f'env_kwargs must be JSON, such as {{"g": 9.8}}: {error}. Other arguments belong in a factory function.'
        ) from error
    if not isinstance(plain, dict):
        raise UserError(f'env_kwargs must give values by name, such as {{"g": 9.8}}, not {kwargs!r}.')
    return plain


def own_registrations() -> dict[str, EnvSpec]:
    """What the user's program has registered with Gymnasium, in a form that a worker can register too."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        entry = spec.entry_point
        if isinstance(entry, str) and entry.startswith("__main__:"):  # workers have another main module
            creator: Any = load_env_creator(entry)
            specs[name] = replace(spec, entry_point=creator)
        elif not (entry if isinstance(entry, str) else getattr(entry, "__module__", "")).startswith("gymnasium."):
            specs[name] = spec
    return specs


def spaces_of(env: Env) -> Spaces:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gymnasium.Space):
            raise UserError(f"{type(env.unwrapped).__name__} has no Gymnasium space as its {name}.")
    return Spaces(env.observation_space, env.action_space)


def default_action_repeat(env: Env) -> int:
    inner = env.unwrapped
    return max(1, round(DECISION_PERIOD / inner.control_period)) if isinstance(inner, dm_env.ControlEnv) else 1
