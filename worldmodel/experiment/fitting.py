"""A world model for episodes that were gathered without one."""

from collections.abc import Iterable

import filelock
from torch import Tensor

from tasks.episodes import Episode
from worldmodel.experiment.bookmark import Bookmark
from worldmodel.experiment.interruption import deferred_signals
from worldmodel.model.learner import ModelLearner
from worldmodel.model.world import WorldModel
from worldmodel.nn.acceleration import accelerated
from worldmodel.progress import progress
from worldmodel.replay.buffer import Replay
from worldmodel.runs.checkpoints import read_tensors, write_tensors
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder


def fitted_weights(folder: RunFolder, config: Config, steps: int) -> dict[str, Tensor]:
    """Fitted once to the first `steps`, with as many updates as exploring with a model would have made."""
    path = folder.adaptations / f"model-{steps}.safetensors"
    folder.adaptations.mkdir(exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            settings = config.override({"learner": "imagination"})
            with accelerated(config.compute, config.seed, settings.product_size(folder.spaces)) as device:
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
) -> tuple[Replay, int]:
    """With the number of actions that it was given. Pictures go to disk, from where the system caches what fits."""
    replay, actions = Replay(config.replay_rows(model.spaces), model.spaces, model.device, folder.adaptations), 0
    for episode in episodes:
        replay.add_episode(episode)
        actions += len(episode)
    return replay, actions
