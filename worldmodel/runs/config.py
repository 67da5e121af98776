"""Every setting of a run, and how overrides are laid over them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from planners.imagination import ImaginationConfig, ObjectivesSettings
from planners.latent_policy import ActorSettings
from planners.model_free.dqn import DqnSettings
from planners.model_free.go_explore import GoExploreSettings
from planners.model_free.tabular import TabularSettings
from planners.mpc import MpcSettings
from planners.registry import ExplorerConfig, Learner
from tasks.envs.wrappers import ObservationConfig
from tasks.errors import UserError, unknown_name
from tasks.spaces.observations import Spaces
from worldmodel.core.config_types import Count, Fraction, ImageSize, Length, Positive, Size, Text, Weight
from worldmodel.core.model_learner import LearnerSettings
from worldmodel.core.nn.compute import ComputeSettings
from worldmodel.core.world_model import ModelSettings
from worldmodel.runs.overrides import COMPUTE, flatten, nest

_LOPSIDED = 48


@dataclass(frozen=True)
class CollectSettings:
    envs: Size = 20
    """Environments that are stepped side by side. No command opens more than this at once."""
    prefill: Count = 4000
    """Steps of random actions before learning starts."""
    actions_per_update: Positive = 20
    """Actions that are taken for each update. With images the default is half of the preset's."""
    longest_hold: Count = 32
    """Parts of the explorer's actions are held at random values, for up to this many actions on average. 0 is none."""
    slowest_servo: Fraction = 0.015
    """In a model file, each episode limits how far an action moves a position servo's target, to this or more of half
    its range. 0 is no limit."""
    episode_limit: Size = 10_000
    """Longer episodes are cut at this many steps, as by a time limit."""
    capacity: Length = 2_000_000
    """Observations that are held on the device for sampling. The disk keeps every episode."""


@dataclass(frozen=True)
class SaveSettings:
    every: Size = 20_000
    """Steps between checkpoints. One is also written after a minute without."""
    keep_from: Size = 25_000
    """The model is kept at this many steps and at each doubling, for `adapt --at`."""
    log_every: Size = 4000
    """Steps between rows of metrics. For Lightning's callbacks this is an epoch."""


@dataclass(frozen=True)
class AdaptSettings:
    reward_updates: Size = 800
    """Updates of the reward head."""
    reward_batch: Size = 512
    """States in each of those updates."""
    updates: Count = 1500
    """Updates of the policy. With 0, only MPC can act."""
    values: Literal["auto", "imagined", "real"] = "auto"
    """Which transitions the critics learn from. `auto` is imagined ones where the model predicts well enough."""
    rewarded_starts: Fraction = 0.25
    """The share of imagined starts that is drawn in proportion to reward."""
    misses: Weight = 1.0
    """How strongly imagined steps are shaken by what an RSSM missed in real ones, so that a policy learns to cope."""
    actor: ActorSettings = ActorSettings(
        starts=96, horizon=12, carried=0.35, discount=0.985, entropy=-1.1, noise=None, rest=0.2
    )
    shot_updates: Size = 60
    """Updates of the model, and of the policy, for each few-shot episode."""
    sample: Size | None = None
    """Steps to relabel and learn from, in whole episodes; more where a reward is rare. By default all."""


@dataclass(frozen=True)
class Config:
    steps: Size = 500_000
    """The budget, in simulator steps."""
    episodes: Size | None = None
    """A budget in episodes. Exploring ends at whichever budget it meets first."""
    stop_at_success: bool = False
    """Whether to end at the first episode that earns the environment's own reward."""
    seed: Count = 0
    """The seed of the weights, the environments and all sampling."""
    explorer: str = "disagreement-novelty"
    """A built-in name or `file.py:Class`. Objectives joined by `+` share an actor; commas separate several actors."""
    learner: Learner | Literal["auto"] = "auto"
    """What turns the explorer's objective into actions. By default it follows the explorer and the action space."""
    obs: Literal["state", "pixels", "both"] = "state"
    """What the agent observes."""
    size: ImageSize = "64x64"
    """The size of rendered images: 32, or height by width as 48x64."""
    camera: Text | None = None
    """A MuJoCo camera's name or number."""
    grey: bool = False
    """Whether rendered images are grey."""
    fit_drawing: bool = True
    """Whether MuJoCo draws to suit that size: round shapes with fewer faces, and small images with smoother edges."""
    noise: Count = 0
    """How many uniformly random values to append to each observation."""
    devices: Size = 1
    """Processes on each node that train the one model, each with environments of its own."""
    nodes: Size = 1
    """Machines that train the one model."""
    action_repeat: Size | None = None
    """Steps that each action is held for. The default is the nearest to 0.04 s in dm_control, and 1 elsewhere."""
    bonus_weight: Weight = 1.0
    """The weight on the explorer's intrinsic reward."""
    task_weight: Weight = 0.0
    """The weight on the environment's own reward while exploring. Above 0, no result is zero-shot."""
    toward_weight: Positive = 3.0
    """The weight on the reward given as `toward`, scaled to the range 0 to 1."""
    collect: CollectSettings = CollectSettings()
    """How experience is collected while exploring with a world model."""
    model: ModelSettings = ModelSettings()
    """The world model's architecture."""
    train: LearnerSettings = LearnerSettings()
    """How the world model and its ensemble learn."""
    actor: ActorSettings = ActorSettings()
    """The explorer's actor and critics."""
    objectives: ObjectivesSettings = ObjectivesSettings()
    """The objectives of explorers that learn in imagination. `own` is for any that you wrote."""
    dqn: DqnSettings = DqnSettings()
    """Explorers whose learner is `dqn`."""
    tabular: TabularSettings = TabularSettings()
    """Explorers whose learner is `tabular`."""
    go_explore: GoExploreSettings = GoExploreSettings()
    """The two Go-Explore explorers."""
    adapt: AdaptSettings = AdaptSettings()
    """How a policy is trained for a reward."""
    mpc: MpcSettings = MpcSettings()
    """MPC around a trained policy."""
    mpc_alone: MpcSettings = MpcSettings(samples=128, horizon=16, deviation=0.8)
    """With no trained policy to follow and no critic to close its plans, MPC must look wider and further."""
    save: SaveSettings = SaveSettings()
    """What is saved, and how often."""
    compute: ComputeSettings = ComputeSettings()
    """How the work runs on this machine. These settings are not kept with a run."""

    @property
    def repeat(self) -> int:
        """`action_repeat`, which a run has resolved by the time that it starts."""
        return self.action_repeat or 1

    @property
    def has_world_model(self) -> bool:
        return self.learner == "imagination"

    def view(self) -> ObservationConfig:
        height, width = map(int, self.size.split("x"))
        return ObservationConfig(self.obs, (height, width), self.camera, self.grey, self.noise, self.fit_drawing)

    def explorer_config(self, spaces: Spaces) -> ExplorerConfig:
        return ExplorerConfig(spaces, self.bonus_weight, self.task_weight, self.dqn, self.tabular, self.go_explore)

    def imagination_config(self, spaces: Spaces, steered: bool = False) -> ImaginationConfig:
        weights = self.bonus_weight, self.task_weight, self.toward_weight * steered, self.adapt.actor.discount
        mixing = self.collect.longest_hold, self.collect.slowest_servo
        return ImaginationConfig(spaces, *weights, *mixing, self.actor, self.objectives)

    def product_size(self, spaces: Spaces) -> int:
        """The multiplications in a typical product of exploring."""
        pixels = self.train.batch * self.train.length * spaces.pixel_size * self.model.cnn_depth
        return max(self.actor.product_size(), pixels) if self.has_world_model else 0

    def learning_processes(self, spaces: Spaces, jobs: int) -> int:
        """Images are a reason for threads in place of processes only where the model's job would dwarf the others."""
        size, of_actor = self.product_size(spaces), self.actor.product_size()
        return self.compute.learning_processes(jobs, size if size > _LOPSIDED * of_actor else of_actor)

    def replay_rows(self, spaces: Spaces, inherited_steps: int = 0) -> int:
        """An action adds one row, and another if it ends an episode.

        Images are too large to leave room for the worst case, so with very short episodes their oldest drop out.
        """
        steps = self.steps + inherited_steps
        rows = int(1.25 * steps / self.repeat) if spaces.images else 2 * steps
        return min(self.collect.capacity, rows + 2 * self.collect.envs)

    def flat(self) -> dict[str, Any]:
        """Every setting by its dotted name."""
        return dict(flatten(dataclasses.asdict(self)))

    def for_adaptation(self) -> dict[str, Any]:
        return {name: value for name, value in self.flat().items() if name.startswith(ADAPTATION_SECTIONS)}

    def override(self, settings: Mapping[str, Any], only: tuple[str, ...] = ("",)) -> "Config":
        """A copy with `settings`, nested or dotted, perhaps as text. Only names that begin as in `only` may change."""
        flat = self.flat()
        for name, value in flatten(settings):
            if name not in flat:
                section = [valid for valid in flat if valid.split(".")[0] == name.split(".")[0]]
                raise unknown_name("setting", name, section or flat, "--print-config shows them all.")
            flat[name] = None if value in ("null", "None") else value
        try:
            config = _VALIDATOR.validate_python(nest(flat))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name, reason = (
                ".".join(str(part) for part in first["loc"] if "[" not in str(part)),
                first["msg"].removeprefix("Value error, "),
            )
            raise UserError(f"The setting {name} cannot be {first['input']!r}: {reason}.") from None
        for name in self.differences(config):
            if not name.startswith(only):
                free = ", ".join(f"{start}*" if start.endswith(".") else start for start in only)
                raise UserError(f"The setting {name} is fixed by now. Those that can be chosen here are {free}.")
        return config

    def differences(self, other: "Config") -> dict[str, tuple[Any, Any]]:
        theirs = other.flat()
        return {name: (value, theirs[name]) for name, value in self.flat().items() if value != theirs[name]}


_VALIDATOR = pydantic.TypeAdapter(Config)
DATASET = "dataset"
"""The explorer of a run whose episodes were imported."""
VIEW_SETTINGS = ("obs", "size", "camera", "grey", "fit_drawing", "noise")
"""The settings that `Config.view` reads."""
ACTING_SECTIONS = ("mpc.", "mpc_alone.", COMPUTE)
ADAPTATION_SECTIONS = ("adapt.", *ACTING_SECTIONS)
"""The settings that can still be chosen once a run is explored."""
