"""The two quick ways to a policy: a preview, and going on from another reward's policy."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tasks.errors import UserError
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.checkpoints import digest_of
from worldmodel.runs.config import Config

PREVIEW = "preview"
_FEWEST_UPDATES = 100
_CALIBRATION = ("offset", "scale")
"""The last parts of the names of the tensors that a reward's own values set."""


class Effort(NamedTuple):
    """Shares of a full adaptation's updates, and the steps to relabel."""

    updates: float
    reward_updates: float
    sample: int

    def of(self, config: Config) -> Config:
        counts = {name: getattr(config.adapt, name) for name in ("updates", "reward_updates")}
        fewer = {
            name: max(round(count * getattr(self, name)), min(count, _FEWEST_UPDATES)) for name, count in counts.items()
        }
        return config.override({"adapt": fewer | {"sample": min(config.adapt.sample or self.sample, self.sample)}})


_PREVIEW = Effort(updates=0.2, reward_updates=0.25, sample=60_000)
_GOING_ON = Effort(updates=0.25, reward_updates=0.25, sample=120_000)


class Origin(NamedTuple):
    """A stored policy to start from."""

    record: dict[str, Any]
    config: Config
    weights: dict[str, Tensor]
    model: str
    """The digest of its world model."""

    def settings(self) -> dict[str, Any]:
        """How its networks were made and trained, but not for how long."""
        effort = {f"adapt.{name}" for name in Effort._fields}
        return {
            name: value
            for name, value in self.config.flat().items()
            if name.startswith("adapt.") and name not in effort
        }

    def is_at_home_in(self, model: WorldModel) -> bool:
        """Whether it was trained in this very model. In a later one its states have moved, and it has more to learn."""
        return bool(self.config.adapt.updates) and self.model == digest_of(model.state_dict())

    def check_fits(self, model: WorldModel, config: Config) -> None:
        with torch.random.fork_rng(devices=[]):
            wanted = TaskPolicy(model, config.adapt).state_dict()
        if _shapes(wanted) != _shapes(self.weights):
            changed = self.config.differences(config).items()
            listed = ", ".join(f"{name}={old}" for name, (old, _) in changed if name in self.settings())
            raise UserError(
                f"start_from has networks of other shapes. It was trained with {listed or 'another model'}."
            )

    def load_into(self, task: TaskPolicy) -> None:
        """Give every member these weights. Each keeps the calibration of its own reward."""
        state = task.state_dict()
        kept = {name: each for name, each in self.weights.items() if name.rpartition(".")[2] not in _CALIBRATION}
        task.load_state_dict(state | {name: each.expand_as(state[name]) for name, each in kept.items()})


def quickened(config: Config, preview: bool, going_on: bool) -> Config:
    if preview or going_on:  # so few updates would not repay compiling
        return (_PREVIEW if preview else _GOING_ON).of(config).override({"compute.compile": False})
    return config


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in weights.items()}
