"""From what the user names to a factory of Gymnasium environments."""

import json
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tasks.envs import diagnostics, dmc, model_file
from tasks.envs.wrappers import Env, Noisy, ObservationConfig, Pixels, can_render
from tasks.errors import UserError, described, unknown_name
from tasks.physics import rendering
from tasks.physics.simulator import simulator_of
from tasks.spaces.observations import Spaces
from tasks.user_code import load_object

Factory = Callable[..., Any]
Origin = Literal["built in", "model file", "code"]
DECISION_PERIOD = 0.04
"""Seconds that an action is held by default in dm_control."""
LONGEST_VECTOR = 4096
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class EnvFactory:
    """A kind of environment: its name in the run folder, and how to make one."""

    name: str
    factory: Factory
    view: ObservationConfig = ObservationConfig()
    origin: Origin = "code"
    """Only the suite, the diagnostics and model files are stepped by code that we know."""
    varying: tuple[str, ...] = ()
    """The arrays of its MuJoCo model that differ from one instance to the next."""
    most_open: int | None = None
    """How many instances may exist at once, since each may drive a real rig."""

    @property
    def builtin(self) -> bool:
        return self.origin == "built in"

    def make(self, drawable: bool = False) -> Env:
        """Make an instance with the observations that the agent sees. Images of its own are left as they are."""
        view = self.view
        if view.noise > LONGEST_VECTOR:
            raise UserError(f"The setting noise cannot be {view.noise:,}: the limit is {LONGEST_VECTOR:,} values.")
        env = self.bare()
        adds_images = view.obs != "state" and not _has_images(env)
        if (drawable or adds_images) and not can_render(env):
            env.close()
            env = self._drawable(env)
        with ExitStack() as on_failure:
            on_failure.callback(env.close)
            env = Noisy(env, view.noise) if view.noise else env
            env = Pixels(env, view) if adds_images else env
            on_failure.pop_all()
        return env

    def unseen(self) -> "EnvFactory":
        """The same environment without the images that we add, if coverage does not depend on them."""
        with closing(self.bare()) as env:
            simulator = simulator_of(env)
            return replace(self, view=ObservationConfig()) if simulator and simulator.joints else self

    def bare(self, **options: Any) -> Env:
        """Make an instance with its own observations, and none of our wrappers."""
        try:
            with rendering.on_demand():
                env = self.factory(**options)
                if not isinstance(env, gymnasium.Env) and hasattr(env, "observation_spec"):
                    env = dmc.DmEnv(env)
        except Exception as error:
            reason = str(error) if isinstance(error, UserError) else described(error)
            hidden = _without_secrets(reason, getattr(self.factory, "keywords", {}))
            raise UserError(f"Could not make {self.name}: {hidden}") from (error if hidden == reason else None)
        if not isinstance(env, gymnasium.Env):
            raise UserError(f"{self.name} returned {type(env).__name__}, not a gymnasium.Env or a dm_control one.")
        return env

    def _drawable(self, plain: Env) -> Env:
        if "rgb_array" not in plain.metadata.get("render_modes", ()):
            raise UserError(f"{self.name} gives no images: its render_modes lack 'rgb_array'.")
        try:
            return self.bare(render_mode="rgb_array")
        except UserError as error:
            raise UserError(f"{error}. For images, make it with render_mode='rgb_array'.") from error


def resolve(
    env: str | Factory, kwargs: Mapping[str, Any] | None = None, view: ObservationConfig | None = None
) -> EnvFactory:
    """`dmc/domain[-task]`, a diagnostic, a Gymnasium id, `file.py:factory`, `model.xml` or a callable."""
    name, factory, origin = _find(str(env) if isinstance(env, Path) else env)
    return EnvFactory(name, partial(factory, **kwargs or {}), view or ObservationConfig(), origin)


def is_known(name: str) -> bool:
    """Whether it is built in or already registered, so that `resolve` reads no file and imports no module it names."""
    suite_task = name.startswith(dmc.PREFIX) and name.removeprefix(dmc.PREFIX).replace("-", "_").isidentifier()
    return suite_task or diagnostics.find(name) is not None or name in gymnasium.registry


def _find(env: str | Factory) -> tuple[str, Factory, Origin]:
    if callable(env):
        return f"python:{getattr(env, '__name__', type(env).__name__)}", env, "code"
    if not isinstance(env, str):
        raise UserError(f"Give an environment's name or a function that makes one, not {type(env).__name__}.")
    if env in gymnasium.registry:
        return env, partial(gymnasium.make, env), "code"
    if env.endswith((".xml", ".urdf")):
        return f"mujoco:{Path(env).name}", partial(model_file.load, str(Path(env).expanduser().resolve())), "model file"
    if ".py:" in env:
        return f"python:{env.rpartition(':')[2]}", load_object(env), "code"
    if ":" in env:
        return env, partial(gymnasium.make, env), "code"
    if env.startswith(dmc.PREFIX):
        domain, task = dmc.parse(env)
        return f"{dmc.PREFIX}{domain}-{task}", partial(dmc.SuiteEnv, domain, task), "built in"
    if factory := diagnostics.find(env):
        return env, factory, "built in"
    names = [*gymnasium.registry, *diagnostics.EXAMPLES, *(dmc.PREFIX + domain for domain in dmc.DOMAINS)]
    raise unknown_name("environment", env, names)


def _without_secrets(message: str, value: Any) -> str:
    """Keyword arguments may hold tokens, and `gymnasium.make` repeats them all in its errors."""
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return reduce(_without_secrets, members, message.partition(" with kwargs (")[0])
    return message.replace(value, "...") if isinstance(value, str) and len(value) >= _SHORTEST_SECRET else message


def _has_images(env: Env) -> bool:
    try:
        return bool(spaces_of(env).images)
    except UserError:  # such as text, which an image can replace
        return False


def checked_kwargs(kwargs: Mapping[str, Any] | str | None) -> dict[str, Any]:
    """Keyword arguments, or JSON text of them, as the run folder will hold them."""
    try:
        plain = json.loads(kwargs if isinstance(kwargs, str) else json.dumps(kwargs or {}))
    except (TypeError, ValueError) as error:
        raise UserError(
            f'env_kwargs must be JSON, such as {{"g": 9.8}}: {error}. Other arguments belong in a factory function.'
        ) from error
    if not isinstance(plain, dict):
        raise UserError(f'env_kwargs must give values by name, such as {{"g": 9.8}}, not as a {type(plain).__name__}.')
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
    period = env.unwrapped.control_period if isinstance(env.unwrapped, dmc.DmEnv) else None
    return max(1, round(DECISION_PERIOD / period)) if period else 1
