"""A world model for episodes that were gathered without one."""

from collections.abc import Iterable
from dataclasses import replace

import filelock
from torch import Tensor

from tasks.episodes import Episode
from worldmodel.core.model_learner import ModelLearner
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.replay_buffer import ReplayBuffer
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import progress
from worldmodel.runs.checkpoints import frozen_model, read_tensors, section, write_tensors
from worldmodel.runs.config import Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.folder import RunFolder
from worldmodel.training.bookmark import Bookmark
from worldmodel.training.signals import deferred_signals


def load_model(context: RunContext, at: int | None = None, config: Config | None = None) -> tuple[int, WorldModel]:
    """The averaged model, on the CPU, with the steps that it had seen: the newest, or one that was kept."""
    folder, steps = context.folder, context.steps(at)
    if context.config.learner != "imagination":
        weights = fitted_weights(folder, replace(context.config, compute=(config or context.config).compute), steps)
    elif at is not None:
        weights = read_tensors(folder.kept_model(at))
    else:
        saved, prefix = section("weights", read_tensors(folder.checkpoint)), "learner.average."
        weights = {name.removeprefix(prefix): each for name, each in saved.items() if name.startswith(prefix)}
    return steps, frozen_model(folder, context.config, weights)


def fitted_weights(folder: RunFolder, config: Config, steps: int) -> dict[str, Tensor]:
    """Fitted once to the first `steps`, with as many updates as exploring with a model would have made."""
    path = folder.adaptations / f"model-{steps}.safetensors"
    folder.adaptations.mkdir(exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            settings = config.override({"learner": "imagination"})
            with compute_context(config.compute, config.seed, settings.product_size(folder.spaces)) as device:
                learner = ModelLearner(WorldModel(folder.spaces, config.model).to(device), config.train)
                episodes = folder.episodes().read(steps, without=["snapshots"])
                replay, actions = filled_replay(episodes, learner.model, config, folder)
                updates = max(int(actions / config.collect.actions_per_update), config.adapt.reward_updates)
                with deferred_signals() as interruption, progress("Fitting a world model", updates) as report:
                    for done in Bookmark(path.with_suffix(".unfinished"), interruption).count(updates, learner):
                        learner.learn_offline(replay.sample(config.train.batch, config.train.length), done + 1)
                        report(done + 1)
            write_tensors(path, learner.average.state_dict())
            path.with_suffix(".unfinished").unlink(missing_ok=True)
    return read_tensors(path)


def filled_replay(
    episodes: Iterable[Episode], model: WorldModel, config: Config, folder: RunFolder
) -> tuple[ReplayBuffer, int]:
    """With the number of actions that it was given. Pictures go to disk, from where the system caches what fits."""
    replay, actions = ReplayBuffer(config.replay_rows(model.spaces), model.spaces, model.device, folder.adaptations), 0
    for episode in episodes:
        replay.add_episode(episode)
        actions += len(episode)
    return replay, actions
