"""The explorers by name. A new one is a function here and a line in `EXPLORERS`."""

from collections.abc import Callable
from typing import NamedTuple

from planners.actor_critic import ActorCritic, ActorSettings, Stream
from planners.base import Planner
from planners.objectives.base import Objective
from planners.objectives.disagreement import Disagreement
from planners.objectives.task_reward import TaskReward
from planners.perturbed import Perturbed
from planners.uniform import Uniform
from tasks.errors import UserError
from worldmodel.model.world import WorldModel


class Brief(NamedTuple):
    """What an explorer is built from. The model follows training, and takes no gradient."""

    model: WorldModel
    actor: ActorSettings
    bonus_weight: float
    task_weight: float


def in_imagination(bonus: Callable[[WorldModel], Objective]) -> Callable[[Brief], Planner]:
    """An actor-critic on a bonus. The task's reward has a stream only if its weight is above 0."""

    def build(brief: Brief) -> Planner:
        streams = []
        if brief.bonus_weight:
            streams.append(Stream(bonus(brief.model), brief.bonus_weight))
        if brief.task_weight:
            streams.append(Stream(TaskReward(brief.model, brief.actor.units), brief.task_weight))
        if not streams:
            raise UserError("bonus_weight and task_weight are both 0, so the explorer has nothing to seek.")
        return Perturbed(ActorCritic(brief.model, streams, brief.actor), brief.model.action_size)

    return build


def random(brief: Brief) -> Planner:
    if brief.task_weight:
        raise UserError("The random explorer cannot follow a reward. Use --task-weight with --explorer disagreement.")
    return Uniform(brief.model.action_size)


EXPLORERS: dict[str, Callable[[Brief], Planner]] = {
    "disagreement": in_imagination(Disagreement),
    "random": random,
}
