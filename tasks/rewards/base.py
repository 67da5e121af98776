"""From what the user names to a reward: a function, its name and its source."""

import inspect
import math
import numbers
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tasks.envs import dmc
from tasks.envs.registry import spaces_of
from tasks.errors import UserError, described, unknown_name
from tasks.rewards.builtin import EXTRA_REWARDS
from tasks.rewards.source import source_of
from tasks.user_code import load_object

RewardLike = str | Callable[..., Any]
_LARGEST = 1e30  # sums of these stay within float32


@dataclass(frozen=True)
class Reward:
    name: str
    reads: Literal["record", "task", "physics", "transition"]
    """The environment's recorded reward, a dm_control task's own, or `function` with 1 or 3 arguments."""
    source: str
    function: Callable[..., Any] | None = None
    task: str | None = None
    """The dm_control task whose scene and start states it has, if not the explored one's."""

    @property
    def reads_simulator(self) -> bool:
        return self.reads in ("task", "physics")

    @property
    def is_own(self) -> bool:
        """Whether the user wrote it."""
        return self.function is not None and not any(self.function in each.values() for each in EXTRA_REWARDS.values())

    def checked(self, value: Any) -> float:
        """`value` as a finite number, or an error that says what it was."""
        if isinstance(value, float) and abs(value) < _LARGEST:
            return float(value)
        if hasattr(value, "item") and math.prod(getattr(value, "shape", ())) == 1:
            value = value.item()  # an array or a tensor that holds one number
        if isinstance(value, numbers.Real | np.bool_) and abs(float(value)) < _LARGEST:
            return float(value)
        if isinstance(value, numbers.Real):
            found = "NaN" if math.isnan(value) else str(value)
        else:
            found = f"an array of shape {tuple(value.shape)}" if hasattr(value, "shape") else repr(value)[:80]
        raise UserError(f"The reward {self.name!r} returned {found}; it must return one number within ±{_LARGEST:g}.")

    def compute(self, function: Callable[..., Any], *arguments: Any) -> float:
        try:
            value = function(*arguments)
        except Exception as error:
            raise UserError(f"The reward {self.name!r} raised {described(error)}") from error
        return self.checked(value)


def resolve(reward: RewardLike, env_name: str) -> Reward:
    """`env`, a built-in name, `file.py:function`, `package.module:function` or a callable."""
    if not isinstance(reward, str):
        name = getattr(reward, "__name__", type(reward).__name__).strip("<>")
        return _from_function(name, reward)
    if ":" in reward:
        return _from_function(reward.rpartition(":")[2], load_object(reward))
    if reward == "env":
        return Reward("env", "record", "# The environment's own recorded reward.\n")
    if not env_name.startswith(dmc.PREFIX):
        raise unknown_name("reward", reward, ["env"], "Your own is given as file.py:function.")
    return _built_in(reward.replace("-", "_"), env_name)


def _built_in(name: str, env_name: str) -> Reward:
    domain, explored = dmc.parse(env_name)
    extras = EXTRA_REWARDS.get(domain, {})
    if name in extras:
        return Reward(name, "physics", f"# The built-in reward {name} for {domain}.\n", extras[name])
    if name not in dmc.task_names(domain):
        valid = [*dmc.task_names(domain), *extras, "env"]
        raise unknown_name(f"{domain} reward", name, valid, "Your own is given as file.py:function.")
    with closing(dmc.SuiteEnv(domain, name)) as env, closing(dmc.SuiteEnv(domain, explored)) as other:
        if spaces_of(env) != spaces_of(other):
            raise UserError(
                f"{domain} {name} has other observations or actions than the explored {explored}. "
                f"Explore {dmc.PREFIX}{domain}-{name} to solve it."
            )
    source = f"# dm_control's own reward for {domain} {name}.\n"
    return Reward(name, "task", source, task=None if name == explored else name)


def _from_function(name: str, function: Any) -> Reward:
    if not callable(function):
        raise UserError(f"The reward {name!r} is {function!r}, not a function.")
    source, signature = source_of(function), inspect.signature(function)
    if _takes(signature, 1):
        return Reward(name, "physics", source, function)
    if _takes(signature, 3):
        return Reward(name, "transition", source, function)
    raise UserError(
        f"The reward {name!r} takes {signature}; it must take (physics) or (observation, action, next_observation)."
    )


def _takes(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True
