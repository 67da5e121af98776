"""From what the user names to a factory of Gymnasium environments."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from tasks import dmc
from tasks.errors import UserError, unknown_name
from tasks.spaces import Spaces
from tasks.user_code import load_object

Factory = Callable[[], gymnasium.Env[Any, Any]]
DECISION_PERIOD = 0.04
"""Seconds that an action is held by default in dm_control."""


@dataclass(frozen=True)
class Environment:
    """A kind of environment: its name in the run folder, and how to make one."""

    name: str
    """It has a colon exactly when making the environment runs the user's own code."""
    factory: Factory

    def make(self) -> gymnasium.Env[Any, Any]:
        try:
            env = self.factory()
        except Exception as error:
            raise UserError(f"Could not make {self.name}: {type(error).__name__}: {error}") from error
        if not isinstance(env, gymnasium.Env):
            raise UserError(f"{self.name} returned {type(env).__name__}, not a gymnasium.Env.")
        return env


def resolve(env: str | Factory) -> Environment:
    """`dmc/domain[-task]`, a Gymnasium id, `module:Id-v0`, `file.py:factory` or a callable."""
    if callable(env):
        return Environment(f"python:{getattr(env, '__name__', type(env).__name__)}", env)
    if not isinstance(env, str):
        raise UserError(f"Give an environment's name or a function that makes one, not {type(env).__name__}.")
    if ".py:" in env:
        return Environment(f"python:{env.rpartition(':')[2]}", load_object(env))
    if ":" in env:
        return Environment(env, partial(gymnasium.make, env))
    if env.startswith(dmc.PREFIX):
        domain, task = dmc.parse(env)
        return Environment(f"{dmc.PREFIX}{domain}-{task}", partial(dmc.ControlEnv, domain, task))
    if env not in gymnasium.registry:
        names = [*gymnasium.registry, *(dmc.PREFIX + domain for domain in dmc.DOMAINS)]
        raise unknown_name("environment", env, names)
    return Environment(env, partial(gymnasium.make, env))


def make_env(env: str) -> gymnasium.Env[Any, Any]:
    """A Gymnasium environment by any name that `explore` takes, such as `dmc/walker-run`, with no action repeat."""
    return resolve(env).make()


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


def spaces_of(env: gymnasium.Env[Any, Any]) -> Spaces:
    return Spaces(env.observation_space, env.action_space)  # type: ignore[arg-type]  # Spaces checks it


def simulator_of(env: gymnasium.Env[Any, Any]) -> dmc.ControlEnv | None:
    """The dm_control environment under any wrappers."""
    return env.unwrapped if isinstance(env.unwrapped, dmc.ControlEnv) else None


def default_action_repeat(env: gymnasium.Env[Any, Any]) -> int:
    simulator = simulator_of(env)
    return max(1, round(DECISION_PERIOD / simulator.control_period)) if simulator else 1
