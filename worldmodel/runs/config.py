"""Every setting of a run, the presets, and how overrides are laid over them."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic
import torch
import yaml

from planners.actor_critic import ActorSettings
from planners.explorers import Brief, Learner
from planners.modelfree.dqn import DqnSettings
from planners.modelfree.go_explore import GoExploreSettings
from planners.modelfree.tabular import TabularSettings
from planners.mpc import MpcSettings
from tasks.errors import UserError, unknown_name
from tasks.spaces import Spaces
from tasks.views import View
from worldmodel.model.learner import LearnerSettings
from worldmodel.model.world import ModelSettings
from worldmodel.nn.acceleration import ComputeSettings
from worldmodel.quantities import Count, Length, PictureSize, Positive, Share, Size, Text, Weight


@dataclass(frozen=True)
class CollectSettings:
    envs: Size = 20
    prefill: Count = 4000
    """Steps of random actions before learning starts."""
    actions_per_update: Positive = 20
    episode_limit: Size = 10_000
    """Longer episodes are cut here, as by a time limit."""
    capacity: Length = 2_000_000
    """Observations held on the device for sampling. The disk keeps every episode."""


@dataclass(frozen=True)
class SaveSettings:
    every: Size = 20_000
    """Steps between checkpoints. One is also written after two minutes without."""
    keep_from: Size = 25_000
    """The model is kept at this many steps and at each doubling, for `adapt --at`."""
    log_every: Size = 4000


@dataclass(frozen=True)
class AdaptSettings:
    reward_updates: Size = 800
    reward_batch: Size = 512
    updates: Count = 1000
    """Of the policy. With 0, only MPC can act."""
    rewarded_starts: Share = 0.25
    """The share of imagined starts that is drawn in proportion to reward."""
    actor: ActorSettings = ActorSettings(starts=96, horizon=12, discount=0.985, entropy=-1.1)
    shot_updates: Size = 60
    """Updates of the model, and of the policy, for each few-shot episode."""


@dataclass(frozen=True)
class Config:
    steps: Size = 500_000
    episodes: Size | None = None
    """A budget in episodes. Exploring ends at whichever budget it meets first."""
    stop_at_success: bool = False
    seed: Count = 0
    explorer: str = "disagreement"
    learner: Learner | Literal["auto"] = "auto"
    obs: Literal["state", "pixels", "both"] = "state"
    size: PictureSize = "64x64"
    """Of pictures: 32, or height by width as 48x64."""
    camera: Text | None = None
    grey: bool = False
    noise: Count = 0
    """Uniformly random values to append to each observation."""
    devices: Size = 1
    """Processes on each node that train the one model, each with environments of its own."""
    nodes: Size = 1
    action_repeat: Size | None = None
    """By default the nearest to 0.04 seconds in dm_control, and 1 elsewhere."""
    bonus_weight: Weight = 1.0
    task_weight: Weight = 0.0
    collect: CollectSettings = CollectSettings()
    model: ModelSettings = ModelSettings()
    train: LearnerSettings = LearnerSettings()
    actor: ActorSettings = ActorSettings()
    dqn: DqnSettings = DqnSettings()
    tabular: TabularSettings = TabularSettings()
    go_explore: GoExploreSettings = GoExploreSettings()
    adapt: AdaptSettings = AdaptSettings()
    mpc: MpcSettings = MpcSettings()
    mpc_alone: MpcSettings = MpcSettings(samples=128, horizon=16, deviation=0.8)
    """With no trained policy to follow and no critic to close its plans, MPC must look wider and further."""
    save: SaveSettings = SaveSettings()
    compute: ComputeSettings = ComputeSettings()

    def view(self) -> View:
        height, width = map(int, self.size.split("x"))
        return View(self.obs, (height, width), self.camera, self.grey, self.noise)

    def brief(self, spaces: Spaces) -> Brief:
        weights = self.bonus_weight, self.task_weight, self.adapt.actor.discount
        return Brief(spaces, *weights, self.actor, self.dqn, self.tabular, self.go_explore)

    def product_size(self, spaces: Spaces) -> int:
        """The multiplications in a typical product of exploring."""
        pixels = self.train.batch * self.train.length * spaces.pixel_size * self.model.picture_depth
        return max(self.actor.product_size(), pixels) if self.learner == "imagination" else 0

    def replay_rows(self, spaces: Spaces) -> int:
        """An action adds one row, and another if it ends an episode.

        Pictures are too large to leave room for the worst case, so with very short episodes their oldest drop out.
        """
        rows = int(1.25 * self.steps / (self.action_repeat or 1)) if spaces.pictures else 2 * self.steps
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
            config = _VALIDATOR.validate_python(_nest(flat))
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
ACTING_SECTIONS = ("mpc.", "mpc_alone.", "compute.")
ADAPTATION_SECTIONS = ("adapt.", *ACTING_SECTIONS)
"""The settings that can still be chosen once a run is explored."""

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "steps": 4000,
        "collect": {"envs": 2, "prefill": 500, "actions_per_update": 40},
        "model": {"units": 32, "recurrent": 32, "ensemble_units": 16, "picture_depth": 4},
        "train": {"batch": 16, "average_rate": 0.2},
        "actor": {"units": 32, "starts": 32, "horizon": 4},
        "adapt": {
            "reward_updates": 60,
            "reward_batch": 128,
            "updates": 40,
            "shot_updates": 10,
            "actor": {"units": 32, "starts": 32, "horizon": 4},
        },
        "dqn": {"capacity": 5000},
        "mpc": {"samples": 16, "horizon": 3, "iterations": 1},
        "mpc_alone": {"samples": 64, "horizon": 3},
        "save": {"every": 2000, "keep_from": 1000, "log_every": 500},
        "compute": {"precision": "float32", "compile": False, "threads": 1, "workers": 0},
    },
    "cpu": {},
    "gpu": {
        "collect": {"actions_per_update": 10},
        "model": {"units": 512, "recurrent": 512, "ensemble_units": 256, "picture_depth": 96},
        "train": {"batch": 128, "learning_rate": 2e-3, "ensemble_learning_rate": 1e-3},
        "actor": {"units": 256, "starts": 1024, "learning_rate": 1e-3},
        "adapt": {
            "reward_updates": 2000,
            "reward_batch": 2048,
            "updates": 3000,
            "actor": {"units": 256, "starts": 1024, "learning_rate": 1e-3},
        },
        "mpc": {"samples": 512},
        "mpc_alone": {"samples": 1024, "iterations": 3},
    },
}


def default_preset() -> str:
    return "gpu" if torch.cuda.is_available() else "cpu"


def from_preset(name: str) -> Config:
    if name not in PRESETS:
        raise unknown_name("preset", name, PRESETS)
    return Config().override(PRESETS[name])


def stored_config(manifest: Mapping[str, Any]) -> Config:
    """A run's settings. `compute` belongs to the machine, so it is the preset's again."""
    own = {name: value for name, value in manifest["config"].items() if not name.startswith("compute.")}
    return from_preset(manifest["preset"]).override(own)


def read_settings(path: str | Path | None) -> dict[str, Any]:
    """A YAML file's settings by their dotted names."""
    if path is None:
        return {}
    try:
        # Values stay text, so that they read exactly as flags do.
        settings = yaml.load(Path(path).read_bytes(), yaml.BaseLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Could not read the config file {path}: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"The config file {path} must hold `name: value` lines.")
    return dict(flatten(settings))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        name = prefix + str(key).replace("-", "_")
        if isinstance(value, Mapping):
            yield from flatten(value, name + ".")
        else:
            yield name, value


def _nest(flat: dict[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in flat.items():
        *sections, key = name.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value
    return nested
