"""The explorers by name. A new one is a file and a line in `EXPLORERS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from planners.actor_critic import ActorCritic, ActorSettings
from planners.base import Planner
from planners.features import Features
from planners.modelfree.base import OnlinePlanner, Random
from planners.modelfree.dqn import Dqn, DqnSettings
from planners.modelfree.go_explore import GoExplore, GoExploreSettings
from planners.modelfree.tabular import TabularQ, TabularSettings
from planners.objectives.base import Objective, Sizes
from planners.objectives.counts import Count, SimHash
from planners.objectives.disagreement import Disagreement, FeatureDisagreement
from planners.objectives.icm import Icm
from planners.objectives.prediction import LearningProgress, PredictionError
from planners.objectives.pseudo_count import PseudoCount
from planners.objectives.reachability import Reachability
from planners.objectives.rnd import Rnd
from planners.perturbed import Perturbed
from planners.reward_head import RewardHead
from planners.streams import LatentBonus, ObservedBonus, Stream, TaskReward
from planners.uniform import Uniform
from tasks.spaces import Spaces
from worldmodel.model.world import WorldModel

Learner = Literal["imagination", "dqn", "tabular", "direct"]
"""What turns an explorer's aim into actions. Only `imagination` has a world model; `direct` learns no values."""
Need = Literal["discrete actions", "countable observations", "snapshots"]


class Brief(NamedTuple):
    """What an explorer is built from."""

    spaces: Spaces
    bonus_weight: float
    task_weight: float
    task_discount: float
    actor: ActorSettings
    dqn: DqnSettings
    tabular: TabularSettings
    go_explore: GoExploreSettings


@dataclass(frozen=True)
class Explorer:
    imagination: Callable[[Brief, WorldModel], Planner] | None = None
    """The model follows training, and takes no gradient."""
    online: Mapping[Learner, Callable[[Brief], OnlinePlanner]] = field(default_factory=dict)
    """The first of these that suits a `Discrete` action space is the default there, unless `prefers_model`."""
    prefers_model: bool = False
    needs: tuple[Need, ...] = ()
    follows_rewards: bool = True
    shareable: bool = False
    """Whether several ranks can train it: it keeps nothing of its own from the transitions that it watches."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that it lays over the preset's."""


def imagining(bonus: Callable[[Brief, WorldModel], Stream], brief: Brief, model: WorldModel) -> Planner:
    """An actor-critic on a bonus. The task's reward has a stream only if its weight is above 0."""
    streams = [bonus(brief, model)] if brief.bonus_weight else []
    if brief.task_weight:
        streams.append(TaskReward(RewardHead(model, brief.actor.units), brief.task_weight, brief.task_discount))
    return Perturbed(ActorCritic(model, streams, brief.actor), model.actions)


def stream_of(objective: type[Objective], brief: Brief, model: WorldModel) -> Stream:
    if objective.reads == "latent":
        return LatentBonus(model, objective(Sizes(model.latent_size, model.action_size)), brief.bonus_weight)
    features = Features(brief.spaces)
    return ObservedBonus(RewardHead(model, brief.actor.units), objective(features.sizes), features, brief.bonus_weight)


def dqn(objective: type[Objective] | None, brief: Brief) -> OnlinePlanner:
    features = Features(brief.spaces)
    return Dqn(
        features, brief.dqn, brief.task_weight, objective(features.sizes) if objective else None, brief.bonus_weight
    )


def tabular(counts: bool, brief: Brief) -> OnlinePlanner:
    return TabularQ(brief.spaces, brief.tabular, brief.task_weight, brief.bonus_weight * counts)


def go_explore(restores: bool, brief: Brief) -> OnlinePlanner:
    return GoExplore(brief.spaces, brief.go_explore, brief.task_weight, restores)


def from_objective(objective: type[Objective]) -> Explorer:
    online: dict[Learner, Any] = {} if objective.reads == "latent" else {"dqn": partial(dqn, objective)}
    return Explorer(partial(imagining, partial(stream_of, objective)), online)


def _disagreement(brief: Brief, model: WorldModel) -> Stream:
    return LatentBonus(model, Disagreement(model), brief.bonus_weight)


def _q_learner(learner: Learner, **settings: Any) -> Explorer:
    build = partial(tabular, False) if learner == "tabular" else partial(dqn, None)
    return Explorer(online={learner: build}, defaults={"task_weight": 1, learner: settings})


# A frontier's value must reach the start quickly, and there stand clear of the errors that a high discount compounds.
_BOOTSTRAPPED = {"heads": 10, "epsilon": 0, "learning_rate": 4e-3, "discount": 0.96}

EXPLORERS: dict[str, Explorer] = {
    "disagreement": Explorer(
        partial(imagining, _disagreement),
        {"dqn": partial(dqn, FeatureDisagreement)},
        prefers_model=True,
        shareable=True,
    ),
    "random": Explorer(
        lambda _, model: Uniform(model),
        {"direct": lambda brief: Random(brief.spaces)},
        follows_rewards=False,
        shareable=True,
    ),
    "count": Explorer(
        from_objective(Count).imagination,
        {"tabular": partial(tabular, True), "dqn": partial(dqn, Count)},
        needs=("countable observations",),
    ),
    "simhash": from_objective(SimHash),
    "pseudo-count": from_objective(PseudoCount),
    "icm": from_objective(Icm),
    "prediction-error": from_objective(PredictionError),
    "rnd": from_objective(Rnd),
    "reachability": from_objective(Reachability),
    "learning-progress": from_objective(LearningProgress),
    "epsilon-greedy": _q_learner("tabular"),
    "optimistic": _q_learner("tabular", initial_value=2, epsilon=0),
    "dqn": _q_learner("dqn"),
    "bootstrapped-dqn": _q_learner("dqn", **_BOOTSTRAPPED, prior=3),
    "bootstrapped-dqn-no-prior": _q_learner("dqn", **_BOOTSTRAPPED),
    "noisy-nets": _q_learner("dqn", noisy=True, epsilon=0),
    "go-explore": Explorer(online={"direct": partial(go_explore, True)}, needs=("snapshots",)),
    "go-explore-policy": Explorer(online={"direct": partial(go_explore, False)}),
}
