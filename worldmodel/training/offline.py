"""A world model for episodes that were gathered without one."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

import filelock
import torch
from torch import Tensor, nn

from tasks.episodes import Episode
from worldmodel.core.model_learner import Metrics, ModelLearner
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.replay_buffer import NO_ROW, Batch, ReplayBuffer
from worldmodel.core.residual_learner import learner_for
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.checkpoints import frozen_model, read_tensors, section, write_tensors
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.folder import RunFolder
from worldmodel.training.phases import Phase, PhasedModule
from worldmodel.training.signals import deferred_signals


class ReplayFitter(nn.Module):
    """Updates a model and its ensemble where no explorer learns beside them. It holds where its sequences ended."""

    ends: Tensor
    states: Tensor

    def __init__(self, learner: ModelLearner) -> None:
        super().__init__()
        model, self._settings = learner.model, learner.settings
        self._learn, self._carried = learner.learn, learner.carried
        for name, zeros in (
            ("ends", torch.full((self._settings.batch,), NO_ROW)),
            ("states", torch.zeros(self._settings.batch, model.latent_size)),
        ):
            self.register_buffer(name, zeros.to(model.device), persistent=bool(self._carried))

    def update(self, *replays: ReplayBuffer) -> Metrics:
        """Each replay gives an equal share of the batch."""
        shares = zip(replays, self.ends.tensor_split(len(replays)), strict=True)
        parts = [replay.sample(len(ends), self._settings.length, ends, self._carried) for replay, ends in shares]
        encoded, metrics = self._learn(Batch(*(torch.cat(each, 1) for each in zip(*parts, strict=True))), self.states)
        self.states.copy_(encoded.latent[-1])
        return metrics


class OfflineModule(PhasedModule):
    """Fits a new model with as many updates as exploring with one would have made."""

    def __init__(self, checkpoint: Path, device: torch.device, folder: RunFolder, config: Config, steps: int) -> None:
        super().__init__(checkpoint, device)
        self.learner = learner_for(WorldModel(folder.spaces, config.model).to(device), config.train)
        episodes = folder.episodes().read(steps, without=["snapshots"])
        replay, actions = filled_replay(episodes, self.learner.model, config, folder)
        updates = max(int(actions / config.collect.actions_per_update), config.adapt.reward_updates)
        self.fitter = ReplayFitter(self.learner)
        update = partial(self.fitter.update, replay)
        annealed = [self.learner.optimiser] if config.train.annealed_share else []
        self.phases = [Phase("Fitting a world model", updates, lambda: update, annealed, capturable=not replay.on_disk)]


def load_model(context: RunContext, at: int | None = None, config: Config | None = None) -> tuple[int, WorldModel]:
    """The averaged model, on the CPU, with the steps that it had seen: the newest, or one that was kept.

    Where the explorer had no world model, one is fitted first.
    """
    folder, steps = context.folder, context.steps(at)
    if not context.config.has_world_model:
        weights = fitted_weights(folder, replace(context.config, compute=(config or context.config).compute), steps)
    elif at is not None:
        weights = read_tensors(folder.kept_model(at))
    else:
        saved, prefix = section("weights", read_tensors(folder.checkpoint)), "learner.average."
        if context.steps(None) != steps:  # the run is still exploring, and saved in between
            return load_model(context)
        weights = {name.removeprefix(prefix): each for name, each in saved.items() if name.startswith(prefix)}
    return steps, frozen_model(folder, context.config, weights)


def fitted_weights(folder: RunFolder, config: Config, steps: int) -> dict[str, Tensor]:
    """Those of a model that is fitted to the first `steps`, once."""
    path = folder.adaptations / f"model-{steps}.safetensors"
    if not path.exists():
        folder.adaptations.mkdir(exist_ok=True)
        product_size = config.override({"learner": "imagination"}).product_size(folder.spaces)
        with filelock.FileLock(path.with_suffix(".lock")), deferred_signals() as interruption:
            if not path.exists():  # or another process has just fitted it
                with compute_context(config.compute, config.seed, product_size) as device:
                    module = OfflineModule(path.with_suffix(".fitting"), device, folder, config, steps)
                    module.run(interruption)
                write_tensors(path, module.learner.average.state_dict())
                module.checkpoint.unlink()
    return read_tensors(path)


def filled_replay(
    episodes: Iterable[Episode], model: WorldModel, config: Config, folder: RunFolder
) -> tuple[ReplayBuffer, int]:
    """With the number of actions that it was given. Images go to disk, from where the system caches what fits."""
    rows = config.replay_rows(model.spaces, folder.inherited.steps)
    replay, actions = ReplayBuffer(rows, model.spaces, model.device, folder.adaptations), 0
    for episode in episodes:
        replay.add_episode(episode)
        actions += len(episode)
    return replay, actions
