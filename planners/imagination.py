"""Building an explorer that acts on a world model's states, from its objectives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from planners.actor_critic import ActorCritic
from planners.base import Planner
from planners.latent_policy import ActorSettings
from planners.objectives.base import Objective, Sizes
from planners.objectives.bonus import Bonus, ObjectiveSettings
from planners.objectives.disagreement import Disagreement, DisagreementSettings
from planners.objectives.features import Features
from planners.objectives.rnd import Novelty, NoveltySettings
from planners.random_actions import StickyRandomActions
from planners.replay_explorer import ReplayExplorer
from planners.reward_head import RewardHead
from planners.reward_streams import IntrinsicReward, RewardStream, TaskReward, Toward
from planners.servos import SlowServos
from planners.shared_environments import SharedEnvironments
from tasks.spaces.observations import Spaces
from worldmodel.core.world_model import WorldModel

Objectives = Mapping[str, type[Objective]]
"""What one actor seeks, by name."""


@dataclass(frozen=True)
class ObjectivesSettings:
    """A section for each built-in objective, and `own` for any that the user wrote."""

    disagreement: DisagreementSettings = DisagreementSettings()
    novelty: NoveltySettings = NoveltySettings()
    count: ObjectiveSettings = ObjectiveSettings()
    simhash: ObjectiveSettings = ObjectiveSettings()
    pseudo_count: ObjectiveSettings = ObjectiveSettings()
    icm: ObjectiveSettings = ObjectiveSettings()
    prediction_error: ObjectiveSettings = ObjectiveSettings()
    rnd: ObjectiveSettings = ObjectiveSettings()
    reachability: ObjectiveSettings = ObjectiveSettings()
    learning_progress: ObjectiveSettings = ObjectiveSettings()
    own: ObjectiveSettings = ObjectiveSettings()


def section_of(objective: str) -> str:
    return "own" if ":" in objective else objective.replace("-", "_")


class ImaginationConfig(NamedTuple):
    spaces: Spaces
    bonus_weight: float
    task_weight: float
    toward_weight: float
    task_discount: float
    longest_hold: int
    slowest_servo: float
    actor: ActorSettings
    objectives: ObjectivesSettings


def build_explorer(actors: Sequence[Objectives], config: ImaginationConfig, model: WorldModel) -> Planner:
    """An actor-critic for each entry of `actors`."""
    held = partial(StickyRandomActions, actions=model.actions, longest_hold=config.longest_hold)
    explorers = {"_".join(map(_metric_name, each)): held(_actor(each, config, model)) for each in actors}
    joined = SharedEnvironments(explorers, model) if len(explorers) > 1 else next(iter(explorers.values()))
    if config.spaces.servos and config.slowest_servo:
        return SlowServos(joined, config.spaces.servos, config.slowest_servo).to(model.device)
    return joined


def _actor(objectives: Objectives, config: ImaginationConfig, model: WorldModel) -> Planner:
    """The task's reward has a stream only if its weight is above 0."""
    if list(objectives.values()) == [Novelty] and not config.task_weight:
        features, own = Features(config.spaces).to(model.device), config.objectives.novelty
        bonus = Bonus(Novelty(features.sizes), model.device, own, config.bonus_weight)
        settings = replace(config.actor, discount=own.discount or config.actor.discount, entropy=own.entropy)
        return ReplayExplorer(model, bonus, features, settings)
    streams = [_stream(name, each, config, model) for name, each in objectives.items() if config.bonus_weight]
    if config.task_weight:
        streams.append(TaskReward(RewardHead(model, config.actor.units), config.task_weight, config.task_discount))
    if config.toward_weight:
        streams.append(Toward(RewardHead(model, config.actor.units), config.toward_weight, config.task_discount))
    return ActorCritic(model, streams, config.actor)


def _stream(name: str, kind: type[Objective], config: ImaginationConfig, model: WorldModel) -> RewardStream:
    settings = getattr(config.objectives, section_of(name))
    features = None if kind.reads == "latent" else Features(config.spaces).to(model.device)
    head = RewardHead(model, config.actor.units) if features or kind.episodic else None
    sizes = features.sizes if features else Sizes(model.latent_size, model.action_size)
    objective = Disagreement(model, settings) if kind is Disagreement else kind(sizes)
    bonus = Bonus(objective, model.device, settings, config.bonus_weight)
    return IntrinsicReward(_metric_name(name), model, bonus, features, head)


def _metric_name(objective: str) -> str:
    return objective.rpartition(":")[2]
