"""What a user asks one adaptation for, from the forms in which it may be given."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from tasks.errors import UserError
from tasks.rewards import goals as goal_forms
from tasks.rewards.base import Reward, RewardLike, own_function
from tasks.rewards.goals import Achieved, Goals, GoalsLike, achieved_goal
from tasks.rewards.relabel import Labeller
from worldmodel.runs.adaptations import names_apart
from worldmodel.runs.context import RunContext

Rewards = RewardLike | Sequence[RewardLike] | Mapping[str, RewardLike]
_TRIAL_EPISODES = 5


class Task(NamedTuple):
    """Rewards that train as one batch. With goals or a constraint there is one."""

    rewards: list[Reward]
    goals: Goals | Achieved | None = None
    avoid: Reward | None = None

    @property
    def functions(self) -> list[Reward]:
        return [*self.rewards, self.avoid] if self.avoid else self.rewards


def named_rewards(context: RunContext, given: Rewards) -> list[Reward]:
    """Each under the user's name for it, from a mapping or `name=file.py:function`, or else under its own."""
    listed: Any = given if isinstance(given, list | tuple) else [given]
    pairs = list(given.items()) if isinstance(given, Mapping) else [split_name(each) for each in listed]
    if not pairs:
        raise UserError("Give at least one reward.")
    for name, _ in pairs:
        if name is not None and not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise UserError(f"A reward's name must be a line of text, not {name!r}.")
    rewards = [context.reward(each) for _, each in pairs]
    names = names_apart(name or reward.name for (name, _), reward in zip(pairs, rewards, strict=True))
    return [dataclasses.replace(each, name=name, called=each.name) for each, name in zip(rewards, names, strict=True)]


def split_name(given: Any) -> tuple[str | None, Any]:
    """A path may hold `=` too, so a name has no slash, dot or colon."""
    found = re.fullmatch(r"([\w -]+)=(.+)", given) if isinstance(given, str) else None
    return (found[1], found[2]) if found else (None, given)


def tasks_of(
    context: RunContext, rewards: list[Reward], goals: GoalsLike | None, avoid: RewardLike | None
) -> list[Task]:
    constraint = None if avoid is None else own_function(avoid, "constraint")
    family = None if goals is None else goal_forms.resolve(goals)
    tasks = [_with_goals(context, Task([reward], family, constraint)) for reward in rewards]
    return tasks if constraint or any(each.goals for each in tasks) else [Task(rewards)]


def _with_goals(context: RunContext, task: Task) -> Task:
    """A goal environment has goals of its own, for any reward that reads them."""
    has_own, name = bool(context.folder.spaces.goal), task.rewards[0].name
    if has_own and any(each.needs_goal or _reads_desired_goal(context, each) for each in task.functions):
        return task._replace(goals=task.goals or achieved_goal)
    if any(each.goal for each in task.functions):
        return task
    if task.goals:
        raise UserError(
            f"goals were given, but the reward {name!r} takes none. Write it as a function of (physics, goal), or of "
            "(observation, action, next_observation, goal)."
        )
    return task


def _reads_desired_goal(context: RunContext, reward: Reward) -> bool:
    """It is seen to, if it changes when each action is given the goal that it achieves."""
    if reward.reads != "transition":
        return reward.reads == "record"
    label = Labeller([dataclasses.replace(reward, goal=None)], None)
    return any(
        not np.array_equal(label(each), label(each, goal_forms.achieved_in(each, achieved_goal)))
        for each in islice(context.folder.episodes().read(without=["snapshots"]), _TRIAL_EPISODES)
    )
