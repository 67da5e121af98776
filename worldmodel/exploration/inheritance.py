"""Going on from another run: from its model, and from its episodes if the robot is the same."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from tasks.envs.registry import EnvFactory
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.progress import say, track
from worldmodel.runs.checkpoints import read_tensors, section, write_tensors
from worldmodel.runs.config import VIEW_SETTINGS, Config
from worldmodel.runs.context import RunContext, env_differences
from worldmodel.runs.episode_store import BULK
from worldmodel.runs.folder import Progress, RunFolder
from worldmodel.training.offline import load_model

_OF_THE_MODEL = ("model.", *VIEW_SETTINGS, "action_repeat")
"""The settings that a trained model holds to."""


class Parent(NamedTuple):
    """The run to go on from. It is only read, unless its model has yet to be fitted."""

    context: RunContext

    @classmethod
    def at(cls, path: str | Path, child: RunFolder | None) -> "Parent":
        if not isinstance(path, str | Path):
            raise UserError(f"start_from takes a run or its folder, not {path!r}.")
        context = RunContext(path, None)
        if child and context.folder.path in (child.path, *child.path.parents):
            raise UserError(f"start_from leaves {context.folder.path} as it is, so give --out a new folder outside it.")
        context.steps(None)
        return cls(context)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: each for name, each in self.context.config.flat().items() if name.startswith(_OF_THE_MODEL)}

    def record(self, config: Config, environment: EnvFactory, spaces: Spaces, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The new run's `start_from` entry. It counts the steps and episodes that are taken over."""
        folder, flat = self.context.folder, config.flat()
        if spaces != folder.spaces:
            raise UserError(f"{environment.name} has other spaces than those that {folder.path} explored.")
        for name in (name for name, value in self.settings.items() if flat[name] != value):
            raise UserError(f"With start_from, {name} must stay {self.settings[name]}, as its model was trained.")
        if not config.has_world_model or config.episodes or config.stop_at_success:
            raise UserError("start_from needs an explorer that learns in imagination, and a budget in steps.")
        changes = env_differences(folder, environment, replay=True)
        changes += ["env_kwargs differ"] * (environment.builtin and kwargs != folder.manifest["env_kwargs"])
        if changes:
            say(f"The robot has changed ({'; '.join(changes)}), so only the model of {folder.path} is taken over.")
        lengths = [] if changes else [each.steps for each in self._episodes(*BULK)]
        about = {"name": folder.path.name, "id": folder.manifest["id"], "label": self.context.label}
        return about | {"steps": sum(lengths), "episodes": len(lengths)}

    def bequeath(self, child: RunFolder, config: Config) -> None:
        """Copy what `record` promised. The episodes end before the child's first round, and so before its step 1."""
        count, store = child.manifest["start_from"]["episodes"], child.episodes()
        store.rewind(0)  # these are from a copying that was stopped
        envs = config.collect.envs * config.devices * config.nodes
        lengths = [len(each) for each in self._episodes(*BULK)][:count]
        began = [-sum(lengths[index::envs]) for index in range(envs)]
        for number, episode in track(zip(range(count), self._episodes(), strict=False), "Copying episodes", count):
            index = number % envs
            store.append(
                replace(episode, env_index=index, began=began[index], clock=np.zeros_like(episode.clock)), True
            )
            began[index] += len(episode)
        store.flush()
        write_tensors(child.checkpoint, {}, Progress(episodes=count))
        write_tensors(child.first_weights, self._weights(config))

    def _episodes(self, *without: str) -> Iterator[Episode]:
        return self.context.folder.episodes().read(self.context.steps(None), without)

    def _weights(self, config: Config) -> dict[str, Tensor]:
        """The averaged model, and what the same explorer has learned."""
        model = load_model(self.context, config=config)[1].state_dict()
        same = self.context.config.has_world_model and self.context.config.explorer == config.explorer
        weights = section("weights", read_tensors(self.context.folder.checkpoint)) if same else {}
        return weights | {
            f"learner.{kind}.{name}": x.clone() for kind in ("model", "average") for name, x in model.items()
        }
