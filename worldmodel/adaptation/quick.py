"""The two quick ways to a policy: a preview, and going on from another reward's policy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tasks.errors import UserError
from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.adaptation.task import Task
from worldmodel.adaptation.task_policy import TaskPolicy, TaskShape
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.checkpoints import digest_of
from worldmodel.runs.config import Config

PREVIEW = "preview"
_ALIKE, _COMPARED_ROWS, _FOR_GOALS, _FOR_A_PEAK = 0.3, 20_000, 2, 2.5
_CALIBRATION = ("offset", "scale")
"""The last parts of the names of the tensors that a reward's own values set."""


class Effort(NamedTuple):
    """Less work than a run's settings ask for."""

    limits: dict[str, float]
    """The most that each of these settings may be."""
    pace: float
    """The factor on the learning rate."""

    def of(self, config: Config) -> Config:
        flat = config.flat()
        lower = {name: most if flat[name] is None else min(flat[name], most) for name, most in self.limits.items()}
        # So few updates would not repay compiling.
        return config.override(lower | {_RATE: self.pace * flat[_RATE], "compute.compile": False})


_RATE = "adapt.actor.learning_rate"
_GOING_ON = Effort({"adapt.updates": 120, "adapt.reward_updates": 150, "adapt.sample": 200_000}, pace=0.35)
"""At the full rate, a new optimiser's first steps undo more than so few updates can mend."""
_SHORT_SIGHT = {"adapt.actor.horizon": 6, "adapt.actor.starts": 64, "adapt.actor.discount": 0.96}
"""Values settle in fewer updates when they look less far, and short rollouts make each update cheap."""
_PREVIEW = Effort({"adapt.updates": 220, "adapt.reward_updates": 150, "adapt.sample": 50_000} | _SHORT_SIGHT, pace=2.5)


class Origin(NamedTuple):
    """A stored policy to start from."""

    record: dict[str, Any]
    config: Config
    weights: dict[str, Tensor]
    model: str
    """The digest of its world model."""

    @property
    def shape(self) -> TaskShape:
        return TaskShape(**self.record["shape"])

    def check_task(self, shape: TaskShape) -> None:
        for name, what in (("goal_size", "goals of the same size"), ("avoids", "a constraint")):
            if getattr(shape, name) != getattr(self.shape, name):
                raise UserError(f"start_from and the new task must both have {what}, or neither. Leave it out.")

    def settings(self) -> dict[str, Any]:
        """How its networks were made and trained, but not for how long or how hastily."""
        effort = {_RATE, *(_PREVIEW if self.record["preview"] else _GOING_ON).limits}
        flat = self.config.flat()
        return {name: value for name, value in flat.items() if name.startswith("adapt.") and name not in effort}

    def is_at_home_in(self, model: WorldModel) -> bool:
        """Whether it was trained in this very model. In a later one its states have moved, and it has more to learn."""
        return bool(self.config.adapt.updates) and self.model == digest_of(model.state_dict())

    @torch.no_grad()
    def is_unlike(self, model: WorldModel, dataset: LatentDataset) -> bool:
        """Whether any of the new rewards hardly correlates with its own. A few gentle updates cannot turn it round."""
        task = TaskPolicy.stored(model, self.config.adapt, self.shape, self.weights)
        rows = torch.arange(0, len(dataset.latent), len(dataset.latent) // _COMPARED_ROWS + 1, device=model.device)
        context = task.context(dataset.goals.labelled[0, rows] if dataset.goals else None)
        values = torch.cat([task.reward(dataset.states(rows)[None], context).double(), dataset.rewards[:, rows]])
        return bool((values.corrcoef()[0, 1:] < _ALIKE).any())

    def check_fits(self, model: WorldModel, config: Config) -> None:
        if config.adapt.values == "auto":
            raise UserError(f"With start_from, adapt.values must be that policy's: {self.config.adapt.values}.")
        with torch.random.fork_rng(devices=[]):
            wanted = TaskPolicy(model, config.adapt, shape=self.shape).member_state(0)
        if _shapes(wanted) != _shapes(self.weights):
            changed = self.config.differences(config).items()
            listed = ", ".join(f"{name}={old}" for name, (old, _) in changed if name in self.settings())
            raise UserError(
                f"start_from has networks of other shapes. It was trained with {listed or 'another model'}."
            )

    def load_into(self, task: TaskPolicy) -> None:
        """Give every member these weights. Each keeps the calibration of its own reward.

        Where only one of the two has seen an episode terminate, the reward head's last layer starts anew.
        """
        state = task.state_dict()
        kept = {name: each for name, each in self.weights.items() if name.rpartition(".")[2] not in _CALIBRATION}
        fitting = {name: each for name, each in kept.items() if each.shape[1:] == state[name].shape[1:]}
        task.load_state_dict(state | {name: each.expand_as(state[name]) for name, each in fitting.items()})


def quickened(config: Config, task: Task, preview: bool, going_on: bool, observed: bool) -> Config:
    """The defaults for one call, under the settings that it gives.

    Where the model's state is `observed`, it is the reward head that limits a policy's precision.
    """
    if going_on:
        config = _GOING_ON.of(config)
        return _PREVIEW._replace(pace=1).of(config) if preview else config
    if preview:  # real transitions teach better values in the end, and imagined ones sooner
        return _PREVIEW.of(config).override({"adapt.values": "imagined"} if config.adapt.values == "auto" else {})
    if task.goals:
        return config.override(
            {name: _FOR_GOALS * config.flat()[name] for name in ("adapt.updates", "adapt.reward_updates")}
        )
    if observed:
        config = config.override({"adapt.reward_updates": round(_FOR_A_PEAK * config.adapt.reward_updates)})
    # Each number of rewards would be compiled anew, and a batch gains too little by it to repay that.
    return config.override({"compute.compile": False}) if len(task.rewards) > 1 else config


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in weights.items()}
