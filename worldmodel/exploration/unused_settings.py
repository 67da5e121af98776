"""Which settings a run would not read, and why."""

from typing import get_args

from planners.registry import ExplorerSpec, Learner
from tasks.spaces.observations import Spaces
from worldmodel.runs.config import Config

MIXED_INTO_ACTIONS = ("collect.longest_hold", "collect.slowest_servo")
_OF_AN_RSSM = (
    *("model.cell", "model.recurrent", "model.stochastic", "model.coder_layers"),
    *("train.carried", "train.inverse_error_weights", "train.kl_scaling", "adapt.misses"),
    *("train.reconstruction_weight", "train.prediction_weight", "train.representation_weight", "train.free_nats"),
)
_OF_A_BONUS = ("bonus_weight", "dqn.bonus_discount", "tabular.count_scale")


def why_unused_in(spaces: Spaces, name: str, config: Config) -> str | None:
    if name.endswith(("slowest_servo", "servo_reach")) and not spaces.servos:
        return "this is no model file of an arm with position servos"
    if config.model.observes_state(spaces) and name in _OF_AN_RSSM:
        return "the model's state is the observation itself, unless model.state is latent"
    return None


def why_unused(name: str, config: Config, explorer: ExplorerSpec, learners: set[str], images: bool) -> str | None:
    """`model.*` and `train.*` always count, since adapting fits a world model to any explorer's episodes."""
    section, _, rest = name.partition(".")
    steps_in_parallel = name == "collect.envs" and config.collect.envs > 1
    needs_actor = section in ("actor", "objectives") or name in MIXED_INTO_ACTIONS
    learner = (
        "imagination" if needs_actor or steps_in_parallel or name in ("collect.prefill", "save.keep_from") else section
    )
    if learner in get_args(Learner) and learner not in learners:
        return f"{config.explorer} explores with the {' or '.join(sorted(learners))} learner"
    if (
        (needs_actor and not explorer.actors)
        or (section == "objectives" and rest.partition(".")[0] not in explorer.objective_sections)
        or (section == "go_explore" and not config.explorer.startswith("go-explore"))
    ):
        return f"the explorer {config.explorer} does not read it"
    if name in _OF_A_BONUS and not explorer.actors:
        return f"{config.explorer} has no bonus"
    if name == "go_explore.robustify_every" and not config.task_weight:
        return "nothing is imitated unless task_weight is above 0"
    if name in ("size", "grey", "fit_drawing") and config.obs == "state":
        return "no image is rendered with --obs state"
    if name in ("model.cnn_depth", "model.image_waves") and not images:
        return "the observations hold no image"
    return None
