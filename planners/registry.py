"""The explorers by name. A new one is a file and a line in `EXPLORERS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from planners.base import Planner
from planners.imagination import ImaginationConfig, Objectives, build_explorer, section_of
from planners.model_free.base import ModelFreePlanner, Random
from planners.model_free.dqn import Dqn, DqnSettings
from planners.model_free.go_explore import GoExplore, GoExploreSettings
from planners.model_free.tabular import TabularQ, TabularSettings
from planners.objectives.base import Objective
from planners.objectives.counts import Count, PseudoCount, SimHash
from planners.objectives.disagreement import Disagreement, FeatureDisagreement
from planners.objectives.features import Features
from planners.objectives.icm import Icm
from planners.objectives.prediction import LearningProgress, PredictionError
from planners.objectives.reachability import Reachability
from planners.objectives.rnd import Novelty, Rnd
from planners.random_actions import RandomPolicy
from tasks.errors import UserError, unknown_name
from tasks.spaces.observations import Spaces
from tasks.user_code import load_object
from worldmodel.core.world_model import WorldModel

Learner = Literal["imagination", "dqn", "tabular", "direct"]
"""What turns an explorer's aim into actions. Only `imagination` has a world model; `direct` learns no values."""
Need = Literal["discrete actions", "countable observations", "snapshots"]


class ExplorerConfig(NamedTuple):
    """What an explorer with no world model is built from."""

    spaces: Spaces
    bonus_weight: float
    task_weight: float
    dqn: DqnSettings
    tabular: TabularSettings
    go_explore: GoExploreSettings


@dataclass(frozen=True)
class ExplorerSpec:
    imagination: Callable[[ImaginationConfig, WorldModel], Planner] | None = None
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
    actors: Sequence[Objectives] = ()
    """In imagination, the objectives of each of its actors."""

    @property
    def objective_sections(self) -> set[str]:
        """The sections of `objectives.*` that it reads in imagination."""
        return {section_of(name) for objectives in self.actors for name in objectives}


def dqn(objective: type[Objective] | None, config: ExplorerConfig) -> ModelFreePlanner:
    features = Features(config.spaces)
    return Dqn(
        features, config.dqn, config.task_weight, objective(features.sizes) if objective else None, config.bonus_weight
    )


def tabular(counts: bool, config: ExplorerConfig) -> ModelFreePlanner:
    return TabularQ(config.spaces, config.tabular, config.task_weight, config.bonus_weight * counts)


def go_explore(restores: bool, config: ExplorerConfig) -> ModelFreePlanner:
    return GoExplore(config.spaces, config.go_explore, config.task_weight, restores)


def in_imagination(*actors: Objectives, **traits: Any) -> ExplorerSpec:
    return ExplorerSpec(partial(build_explorer, actors), actors=actors, **traits)


def from_objective(name: str, objective: type[Objective]) -> ExplorerSpec:
    return in_imagination(
        {name: objective}, online={} if objective.reads == "latent" else {"dqn": partial(dqn, objective)}
    )


def _q_learner(learner: Learner, **settings: Any) -> ExplorerSpec:
    build = partial(tabular, False) if learner == "tabular" else partial(dqn, None)
    return ExplorerSpec(online={learner: build}, defaults={"task_weight": 1, learner: settings})


# A frontier's value must reach the start quickly, and there stand clear of the errors that a high discount compounds.
_BOOTSTRAPPED = {"heads": 10, "epsilon": 0, "learning_rate": 4e-3, "discount": 0.96}

_PUBLISHED_ACTOR = {"horizon": 15, "discount": 0.99, "td_lambda": 0.95, "entropy": None, "optimiser": "adam"}
_PUBLISHED_ACTOR |= {"servo_reach": 0}
_AS_PUBLISHED = {
    "objectives.disagreement": {"measure": "variance", "noise_power": 0},
    "collect.longest_hold": 0,
    "collect.slowest_servo": 0,
    "model": {"state": "latent", "cell": "gru", "layers": 1, "angle_features": False}
    | {"image_waves": 0, "coder_layers": 1},
    "train": {"optimiser": "adam", "prediction_weight": 0, "inverse_error_weights": False, "average_rate": 1}
    | {"representation_weight": 1, "kl_scaling": False, "free_nats": 3, "weight_decay": 0, "annealed_share": 0}
    | {"carried": 0},
    "actor": _PUBLISHED_ACTOR,
    "adapt": {
        "actor": _PUBLISHED_ACTOR | {"noise": 1, "carried": 0, "rest": 0},
        "rewarded_starts": 0,
        "misses": 0,
        "values": "imagined",
    },
}
"""Each of our departures from the paper, switched off. Sizes, batches and learning rates stay the preset's."""

EXPLORERS: dict[str, ExplorerSpec] = {
    "disagreement-novelty": in_imagination({"disagreement": Disagreement}, {"novelty": Novelty}, shareable=True),
    "disagreement": in_imagination(
        {"disagreement": Disagreement},
        online={"dqn": partial(dqn, FeatureDisagreement)},
        prefers_model=True,
        shareable=True,
    ),
    "novelty": in_imagination({"novelty": Novelty}, shareable=True),
    "plan2explore": in_imagination({"disagreement": Disagreement}, shareable=True, defaults=_AS_PUBLISHED),
    "random": ExplorerSpec(
        lambda _, model: RandomPolicy(model),
        {"direct": lambda config: Random(config.spaces)},
        follows_rewards=False,
        shareable=True,
    ),
    "count": in_imagination(
        {"count": Count},
        online={"tabular": partial(tabular, True), "dqn": partial(dqn, Count)},
        needs=("countable observations",),
    ),
    "simhash": from_objective("simhash", SimHash),
    "pseudo-count": from_objective("pseudo-count", PseudoCount),
    "icm": from_objective("icm", Icm),
    "prediction-error": from_objective("prediction-error", PredictionError),
    "rnd": from_objective("rnd", Rnd),
    "reachability": from_objective("reachability", Reachability),
    "learning-progress": from_objective("learning-progress", LearningProgress),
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
    """An explorer with its name in the run folder, where that of a user's own class has a colon and leads nowhere.

    It is given as a built-in name, `file.py:Class` or the class. Objectives joined by `+` share one actor.
    Explorers in a list, or joined by commas, share the run's environments.
    """
    actors = [[_find_one(each) for each in _split(actor, "+")] for actor in _split(explorer, ",")]
    parts = [part for actor in actors for part in actor]
    if len(parts) == 1:
        return parts[0]
    if unfit := [name for name, spec in parts if len(spec.actors) != 1 or spec.defaults]:
        raise UserError(f"Only objectives, such as disagreement and rnd, can be combined, and {unfit[0]} is not one.")
    names = ["+".join(name for name, _ in actor) for actor in actors]
    if not parts or len(set(names)) < len(names) or any(len(dict(actor)) < len(actor) for actor in actors):
        raise UserError("Name at least one explorer, and none twice.")
    objectives = [{name: spec.actors[0][name] for name, spec in actor} for actor in actors]
    needs, shareable = tuple(need for _, spec in parts for need in spec.needs), all(spec.shareable for _, spec in parts)
    return ",".join(names), in_imagination(*objectives, needs=needs, shareable=shareable)


def _split(given: Any, mark: str) -> list[Any]:
    if isinstance(given, str) and not Path(given.rpartition(":")[0]).is_file():  # a file's name may hold the mark
        return [part.strip() for part in given.split(mark)]
    return list(given) if isinstance(given, list | tuple) else [given]


def _find_one(explorer: Any) -> tuple[str, ExplorerSpec]:
    if isinstance(explorer, str) and ":" not in explorer:
        if explorer not in EXPLORERS:
            raise unknown_name("explorer", explorer, EXPLORERS, "Your own is given as file.py:Class.")
        return explorer, EXPLORERS[explorer]
    objective = load_object(explorer) if isinstance(explorer, str) else explorer
    if not (isinstance(objective, type) and issubclass(objective, Objective)):
        raise UserError(f"The explorer {explorer!r} must be a subclass of worldmodel.Objective.")
    if missing := objective.__abstractmethods__:
        raise UserError(f"The explorer {objective.__name__} has no {', '.join(missing)} method.")
    return (name := f"python:{objective.__name__}"), from_objective(name, objective)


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
