"""The explorers by name. A new one is a file and a line in `EXPLORERS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from planners.actor_critic import ActorCritic, ActorSettings
from planners.base import Planner
from planners.model_free.base import ModelFreePlanner, Random
from planners.model_free.dqn import Dqn, DqnSettings
from planners.model_free.go_explore import GoExplore, GoExploreSettings
from planners.model_free.tabular import TabularQ, TabularSettings
from planners.objectives.base import Objective, Sizes
from planners.objectives.counts import Count, PseudoCount, SimHash
from planners.objectives.disagreement import Disagreement, FeatureDisagreement
from planners.objectives.features import Features
from planners.objectives.icm import Icm
from planners.objectives.prediction import LearningProgress, PredictionError
from planners.objectives.reachability import Reachability
from planners.objectives.rnd import Rnd
from planners.random_actions import RandomPolicy, StickyRandomActions
from planners.reward_head import RewardHead
from planners.reward_streams import LatentBonus, ObservedBonus, RewardStream, TaskReward
from tasks.errors import UserError, unknown_name
from tasks.spaces.observations import Spaces
from tasks.user_code import load_object
from worldmodel.core.world_model import WorldModel

Learner = Literal["imagination", "dqn", "tabular", "direct"]
"""What turns an explorer's aim into actions. Only `imagination` has a world model; `direct` learns no values."""
Need = Literal["discrete actions", "countable observations", "snapshots"]


class ExplorerConfig(NamedTuple):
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
class ExplorerSpec:
    imagination: Callable[[ExplorerConfig, WorldModel], Planner] | None = None
    """The model follows training, and takes no gradient."""
    online: Mapping[Learner, Callable[[ExplorerConfig], ModelFreePlanner]] = field(default_factory=dict)
    """The first of these that suits a `Discrete` action space is the default there, unless `prefers_model`."""
    prefers_model: bool = False
    needs: tuple[Need, ...] = ()
    follows_rewards: bool = True
    shareable: bool = False
    """Whether several ranks can train it: it keeps nothing of its own from the transitions that it watches."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Settings that it lays over the preset's."""


def imagining(
    bonus: Callable[[ExplorerConfig, WorldModel], RewardStream], config: ExplorerConfig, model: WorldModel
) -> Planner:
    """An actor-critic on a bonus. The task's reward has a stream only if its weight is above 0."""
    streams = [bonus(config, model)] if config.bonus_weight else []
    if config.task_weight:
        streams.append(TaskReward(RewardHead(model, config.actor.units), config.task_weight, config.task_discount))
    return StickyRandomActions(ActorCritic(model, streams, config.actor), model.actions)


def stream_of(objective: type[Objective], config: ExplorerConfig, model: WorldModel) -> RewardStream:
    if objective.reads == "latent":
        return LatentBonus(model, objective(Sizes(model.latent_size, model.action_size)), config.bonus_weight)
    features = Features(config.spaces)
    return ObservedBonus(
        RewardHead(model, config.actor.units), objective(features.sizes), features, config.bonus_weight
    )


def dqn(objective: type[Objective] | None, config: ExplorerConfig) -> ModelFreePlanner:
    features = Features(config.spaces)
    return Dqn(
        features, config.dqn, config.task_weight, objective(features.sizes) if objective else None, config.bonus_weight
    )


def tabular(counts: bool, config: ExplorerConfig) -> ModelFreePlanner:
    return TabularQ(config.spaces, config.tabular, config.task_weight, config.bonus_weight * counts)


def go_explore(restores: bool, config: ExplorerConfig) -> ModelFreePlanner:
    return GoExplore(config.spaces, config.go_explore, config.task_weight, restores)


def from_objective(objective: type[Objective]) -> ExplorerSpec:
    online: dict[Learner, Any] = {} if objective.reads == "latent" else {"dqn": partial(dqn, objective)}
    return ExplorerSpec(partial(imagining, partial(stream_of, objective)), online)


def _disagreement(config: ExplorerConfig, model: WorldModel) -> RewardStream:
    return LatentBonus(model, Disagreement(model), config.bonus_weight)


def _q_learner(learner: Learner, **settings: Any) -> ExplorerSpec:
    build = partial(tabular, False) if learner == "tabular" else partial(dqn, None)
    return ExplorerSpec(online={learner: build}, defaults={"task_weight": 1, learner: settings})


# A frontier's value must reach the start quickly, and there stand clear of the errors that a high discount compounds.
_BOOTSTRAPPED = {"heads": 10, "epsilon": 0, "learning_rate": 4e-3, "discount": 0.96}

EXPLORERS: dict[str, ExplorerSpec] = {
    "disagreement": ExplorerSpec(
        partial(imagining, _disagreement),
        {"dqn": partial(dqn, FeatureDisagreement)},
        prefers_model=True,
        shareable=True,
    ),
    "random": ExplorerSpec(
        lambda _, model: RandomPolicy(model),
        {"direct": lambda config: Random(config.spaces)},
        follows_rewards=False,
        shareable=True,
    ),
    "count": ExplorerSpec(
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
    "go-explore": ExplorerSpec(online={"direct": partial(go_explore, True)}, needs=("snapshots",)),
    "go-explore-policy": ExplorerSpec(online={"direct": partial(go_explore, False)}),
}


_LEARNER_NEEDS: dict[Learner, tuple[Need, ...]] = {
    "dqn": ("discrete actions",),
    "tabular": ("discrete actions", "countable observations"),
}


def find(explorer: Any) -> tuple[str, ExplorerSpec]:
    """A built-in name, `file.py:Class` or the class. The name of a user's own has a colon, and leads nowhere."""
    if isinstance(explorer, str) and ":" not in explorer:
        if explorer not in EXPLORERS:
            raise unknown_name("explorer", explorer, EXPLORERS, "Your own is given as file.py:Class.")
        return explorer, EXPLORERS[explorer]
    objective = load_object(explorer) if isinstance(explorer, str) else explorer
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise UserError(f"The explorer {explorer!r} must be a subclass of worldmodel.Objective.")
    if missing := objective.__abstractmethods__:
        raise UserError(f"The explorer {objective.__name__} has no {', '.join(missing)} method.")
    return f"python:{objective.__name__}", from_objective(objective)


def choose_learner(name: str, explorer: ExplorerSpec, asked: str, spaces: Spaces, snapshots: bool) -> Learner:
    """The learner that was asked for, or with `auto` the explorer's default here."""
    has: dict[Need, bool] = {
        "discrete actions": spaces.actions.discrete,
        "countable observations": spaces.countable,
        "snapshots": snapshots,
    }

    def lacks(each: ExplorerSpec, learner: Learner) -> list[Need]:
        return [need for need in (*each.needs, *_LEARNER_NEEDS.get(learner, ())) if not has[need]]

    options = [each for each in _learners(explorer, spaces) if asked in ("auto", each)]
    if not options:
        raise UserError(
            f"The explorer {name} has no {asked} learner. It has: {', '.join(_learners(explorer, spaces))}."
        )
    for learner in options:
        if not lacks(explorer, learner):
            return learner
    fitting = [key for key, each in EXPLORERS.items() if any(not lacks(each, one) for one in _learners(each, spaces))]
    raise UserError(
        f"The explorer {name} needs {' and '.join(dict.fromkeys(lacks(explorer, options[0])))}, which this "
        f"environment does not have. These work here: {', '.join(fitting)}."
    )


def _learners(explorer: ExplorerSpec, spaces: Spaces) -> list[Learner]:
    model: list[Learner] = ["imagination"] if explorer.imagination else []
    online_first = spaces.actions.discrete and not explorer.prefers_model
    return [*explorer.online, *model] if online_first else [*model, *explorer.online]
