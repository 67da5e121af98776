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
_FORMS: dict[int, Literal["physics", "transition"]] = {1: "physics", 3: "transition"}


@dataclass(frozen=True)
class Reward:
    name: str
    reads: Literal["record", "task", "physics", "transition"]
    """The environment's recorded reward, a dm_control task's own, or `function` with 1 or 3 arguments."""
    source: str
    function: Callable[..., Any] | None = None
    task: str | None = None
    """The dm_control task whose scene and start states it has, if not the explored one's."""
    goal: str | None = None
    """The name of the function's parameter that takes a goal, where there is one to give."""
    needs_goal: bool = False
    role: str = "reward"
    """What messages call it. A constraint, a success or a measure is written and computed as a reward is."""
    called: str | None = None
    """The name of its function or task, where `name` is the user's choice."""

    @property
    def own_name(self) -> str:
        return self.called or self.name

    @property
    def reads_simulator(self) -> bool:
        return self.reads in ("task", "physics")

    @property
    def is_own(self) -> bool:
        """Whether the user wrote it."""
        return self.function is not None and not any(self.function in each.values() for each in EXTRA_REWARDS.values())

    def check_has_no_need_of_goals(self) -> None:
        if self.needs_goal:
            raise UserError(
                f"The {self.role} {self.name!r} takes a goal, {self.goal!r}, and there is none. Give `adapt` a family "
                "of them with --goals or goals=. Without goals it must take (physics) or "
                "(observation, action, next_observation)."
            )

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
        raise UserError(
            f"The {self.role} {self.name!r} returned {found}; it must return one number within ±{_LARGEST:g}."
        )

    def compute(self, function: Callable[..., Any], *arguments: Any, goal: np.ndarray | None = None) -> float:
        try:
            value = (
                function(*arguments, **{self.goal: goal.copy()})
                if self.goal and goal is not None
                else function(*arguments)
            )
        except Exception as error:
            raise UserError(f"The {self.role} {self.name!r} raised {described(error)}") from error
        return self.checked(value)


def resolve(reward: RewardLike, env_name: str) -> Reward:
    """`env`, a built-in name, `file.py:function`, `package.module:function` or a callable."""
    if not isinstance(reward, str) or ":" in reward:
        return own_function(reward, "reward")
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


def own_function(given: RewardLike, role: str) -> Reward:
    """A callable, `file.py:function` or `package.module:function`."""
    if not isinstance(given, str):
        name, function = getattr(given, "__name__", type(given).__name__).strip("<>"), given
    elif ":" in given:
        name, function = given.rpartition(":")[2], load_object(given)
    else:
        raise UserError(f"The {role} {given!r} must be a function, or file.py:function.")
    if not callable(function):
        raise UserError(f"The {role} {name!r} is {function!r}, not a function.")
    source, signature = source_of(function), inspect.signature(function)
    names = list(signature.parameters)
    # A parameter called `goal` takes it. So does one by any name that leaves the function no other form.
    is_open = "goal" in names and "goal" not in getattr(function, "keywords", {})  # a partial may have fixed it
    for goal in ["goal"] * is_open + [None, *names[1:4:2]]:
        for count, reads in _FORMS.items():
            if _takes(signature, count, goal):
                return Reward(name, reads, source, function, None, goal, not _takes(signature, count, None), role)
    raise UserError(
        f"The {role} {name!r} takes {signature}; it must take (physics) or (observation, action, next_observation), "
        "and after those it may take a goal."
    )


def _takes(signature: inspect.Signature, count: int, goal: str | None) -> bool:
    try:
        signature.bind(*range(count), **{goal: None} if goal else {})
    except TypeError:
        return False
    return True
