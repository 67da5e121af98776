"""Few-shot adaptation: collect a few episodes with the task policy, and fine-tune everything on them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from planners.base import Agent
from tasks.envs.registry import EnvFactory
from tasks.episodes import Episode
from tasks.seeding import SeedStream, episode_seed
from worldmodel.adaptation.dataset import LatentDataset, encode
from worldmodel.adaptation.task_module import TaskModule
from worldmodel.core.model_learner import ModelLearner
from worldmodel.core.replay_buffer import Batch, ReplayBuffer
from worldmodel.core.world_model import WorldModel
from worldmodel.evaluation.rollouts import roll_out
from worldmodel.progress import track
from worldmodel.runs.config import Config
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.folder import RunFolder
from worldmodel.training.bookmark import Bookmark
from worldmodel.training.offline import filled_replay

_ROUNDS = 4
_NEW_SHARE = 0.5
"""Of what is trained on, the share that comes from the new episodes."""


class Task(NamedTuple):
    environment: EnvFactory
    label: Callable[[Episode], np.ndarray]
    """An episode's rewards, [T, 1]."""
    explored: Callable[[], Iterable[Episode]]
    labels: list[np.ndarray]
    """Those of the explored episodes."""


class FewShot:
    """Changes `model` and `learner` in place. Episodes go to `store`, and those there are not taken again."""

    def __init__(
        self, model: WorldModel, learner: TaskModule, task: Task, store: EpisodeStore, config: Config, run: RunFolder
    ) -> None:
        self._model, self._learner, self._task, self._store = model, learner, task, store
        self._config, self._run = config, run
        slower = dataclasses.replace(config.train, learning_rate=config.train.learning_rate / 2)
        self._trainer = ModelLearner(copy.deepcopy(model).requires_grad_(True), slower)
        self._old = filled_replay(task.explored(), model, config, run)[0]

    def run(self, shots: int, bookmark: Bookmark) -> LatentDataset:
        rounds = np.array_split(np.arange(shots), min(shots, _ROUNDS))
        for turn in bookmark.count(len(rounds), nn.ModuleList([self._model, self._learner, self._trainer]), seconds=0):
            first, end = int(rounds[turn][0]), int(rounds[turn][-1]) + 1
            seeds = [
                episode_seed(self._config.seed, SeedStream.FEW_SHOT, number) for number in range(len(self._store), end)
            ]
            with torch.random.fork_rng():
                agent = Agent(self._model, self._learner.policy)
                for episode in roll_out(
                    agent, self._task.environment, self._config, seeds, "Collecting", True
                ).episodes:
                    self._store.append(episode)
            self._learn(first * self._config.adapt.shot_updates, (end - first) * self._config.adapt.shot_updates)
        return self._dataset()

    def _learn(self, before: int, updates: int) -> None:
        config, learner = self._config, self._learner
        roomy = config.override({"steps": 2 * sum(episode.steps for episode in self._store.read())})
        new = filled_replay(self._store.read(), self._model, roomy, self._run)[0]
        for done in track(range(updates), "Fine-tuning the model", updates):
            self._trainer.learn_offline(_mixed_batch(self._old, new, config), before + done + 1)
        self._model.load_state_dict(self._trainer.average.state_dict())

        dataset = self._dataset()
        is_new = dataset.episode >= len(self._task.labels)
        weights = dataset.weights(config.adapt.rewarded_starts) * (1 - _NEW_SHARE) + is_new / is_new.sum() * _NEW_SHARE
        learner.reward.calibrate(dataset.rewards, bool(dataset.terminal.any()))
        learner.fit_reward(dataset, weights, updates)
        learner.fit_policy(dataset, weights, updates)

    def _dataset(self) -> LatentDataset:
        task = self._task
        labels = [*task.labels, *map(task.label, self._store.read())]
        return encode(self._model, chain(task.explored(), self._store.read()), labels)


def _mixed_batch(old: ReplayBuffer, new: ReplayBuffer, config: Config) -> Batch:
    size, length = config.train.batch, config.train.length
    fresh = round(size * _NEW_SHARE)
    pairs = zip(old.sample(size - fresh, length), new.sample(fresh, length), strict=True)
    return Batch(*(torch.cat(pair, 1) for pair in pairs))
