"""From an explored run and some rewards to one stored policy for each."""

import copy
import dataclasses
import hashlib
import json
import shutil
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch
from torch import Tensor

from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.rewards.base import Reward
from tasks.rewards.relabel import Labeller, relabel
from tasks.seeding import SeedStream, episode_seed
from worldmodel.adaptation import few_shot, forecast
from worldmodel.adaptation.dataset import LatentDataset, encode
from worldmodel.adaptation.task_module import TaskModule
from worldmodel.core.nn.compute import compute_context
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import say, track
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import prefixed, write_tensors
from worldmodel.runs.config import DATASET, Config
from worldmodel.runs.context import RunContext
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.folder import write_rows
from worldmodel.runs.overrides import without_compute
from worldmodel.training.bookmark import Bookmark
from worldmodel.training.offline import load_model
from worldmodel.training.signals import Interrupted, deferred_signals

_HELD_OUT_EVERY = 10
_REWARDED_SHARE = 0.3
"""Of the reward head's batches, the share drawn in proportion to reward, so that rare rewards are fitted."""
_WORTH_WORKERS = 40_000
"""Steps below which starting processes costs more than it saves."""


class AdaptRequest(NamedTuple):
    config: Config
    planner: str
    shots: int
    at: int | None


def label_episodes(
    context: RunContext, store: EpisodeStore, rewards: Sequence[Reward], config: Config, at: int | None = None
) -> list[np.ndarray]:
    """Each stored episode's rewards, [T, M]."""
    simulated, reads = context.simulated(list(rewards)), {reward.reads for reward in rewards}
    slow = context.folder.progress().steps >= _WORTH_WORKERS and reads != {"record"}
    without = ["snapshots"] * (not simulated) + ["frames"] * ("transition" not in reads)
    labels = relabel(store.read(at, without), rewards, simulated, config.compute.processes(reserved=0) * slow)
    return list(track(labels, "Relabelling", len(store)))


class Adaptation:
    """One call's work. Relabelling, encoding and training are shared between its rewards."""

    def __init__(self, context: RunContext, rewards: Sequence[Reward], request: AdaptRequest) -> None:
        self._context, self._rewards, self._request, self._config = context, rewards, request, request.config
        self._steps, self._store = context.steps(request.at), context.folder.episodes()
        self._labels = label_episodes(context, self._store, rewards, request.config, self._steps)
        self._model = load_model(context, request.at, request.config)[1]
        self._work = context.folder.adaptations / f"unfinished-{self._digest()}"

    def run(self) -> list[AdaptationFolder]:
        config, settings = self._config, self._config.adapt
        with ExitStack() as stack:
            stack.enter_context(_only_writer(self._work))
            device = stack.enter_context(
                compute_context(config.compute, config.seed, settings.actor.product_size(len(self._rewards)))
            )
            self._interruption = stack.enter_context(deferred_signals())
            model, bookmark = self._model.to(device), Bookmark(self._work / "shared.safetensors", self._interruption)
            dataset = encode(model, self._explored(), self._labels)
            learner = TaskModule(model, settings, len(self._rewards), bookmark)
            errors = self._fit_rewards(learner, dataset, bookmark)
            learner.fit_policy(dataset, dataset.weights(settings.rewarded_starts), settings.updates)
            if self._request.shots:
                bookmark.save(learner)
            finished = [self._finish(member, learner, dataset, error) for member, error in enumerate(errors)]
            published = [folder.publish(self._context.folder) for folder in finished]
            shutil.rmtree(self._work)
        if self._interruption.number:
            say("Stopped, with the policies stored. `worldmodel evaluate` measures them.")
            raise Interrupted(self._interruption.number)
        return published

    def _digest(self) -> str:
        """The same for the same request, so that it finds what it left unfinished."""
        settings = without_compute(self._config.flat())
        sources = [(reward.name, reward.source) for reward in self._rewards]
        digest = hashlib.sha256(json.dumps([settings, sources, self._steps, self._request.shots]).encode())
        for labels in self._labels:
            digest.update(labels.tobytes())
        return digest.hexdigest()[:16]

    def _explored(self) -> Iterator[Episode]:
        return self._store.read(self._steps, without=["snapshots"])

    def _fit_rewards(self, learner: TaskModule, dataset: LatentDataset, bookmark: Bookmark) -> list[float | None]:
        """Fit without every tenth episode, measure the error on those, then finish on all."""
        learner.reward.calibrate(dataset.rewards, bool(dataset.terminal.any()))
        weights, updates = dataset.weights(_REWARDED_SHARE), self._config.adapt.reward_updates
        held_out = dataset.episode % _HELD_OUT_EVERY == 1
        last = updates // 4
        learner.fit_reward(dataset, weights * ~held_out, updates - last)
        errors = learner.reward_error(dataset, held_out.nonzero()[:, 0]).tolist() if held_out.any() else None
        errors = bookmark.notes.setdefault("errors", errors)
        learner.fit_reward(dataset, weights, last)
        return errors or [None] * len(self._rewards)

    def _finish(
        self, member: int, trained: TaskModule, dataset: LatentDataset, error: float | None
    ) -> AdaptationFolder:
        """Take one reward's policy out of the batch, give it its shots if any, forecast it and store it."""
        config, request, reward = self._config, self._request, self._rewards[member]
        model = copy.deepcopy(self._model)
        learner = TaskModule(model, config.adapt)
        learner.load_state_dict(trained.member_state(member))
        dataset = dataset._replace(rewards=dataset.rewards[member : member + 1])
        folder = AdaptationFolder(self._work / str(member))
        if request.shots:
            dataset = self._take_shots(member, model, learner, folder)

        starts, limit = self._starts(reward, model, dataset), self._context.folder.manifest["episode_steps"]
        actions = limit and -(-min(limit, config.collect.episode_limit) // (config.action_repeat or 1))
        outlook = forecast.forecast(model, learner, dataset, starts, actions, error)
        if outlook.warning:
            say(f"{reward.name}: {outlook.warning}")
        record: dict[str, Any] = {
            "id": uuid.uuid4().hex,
            "time": time.time(),
            "reward": reward.name,
            "reads": reward.reads,
            "source": reward.source,
            "label": self._label(),
            "steps": self._steps,
            "shots": request.shots,
            "planner": request.planner,
            "settings": config.for_adaptation() | {"seed": config.seed},
            "forecast": dataclasses.asdict(outlook),
            "evaluations": [],
        }
        write_tensors(folder.weights, prefixed("model", model.state_dict()) | prefixed("task", learner.state_dict()))
        write_rows(folder.metrics, [{name: values[member] for name, values in row.items()} for row in trained.curves])
        folder.write(record)
        return folder

    def _label(self) -> str:
        if self._config.task_weight:
            return "supervised"
        # Nothing is known of how a dataset was gathered, so what follows from one is not called zero-shot.
        return "few-shot" if self._request.shots else "offline" if self._config.explorer == DATASET else "zero-shot"

    def _take_shots(
        self, member: int, model: WorldModel, learner: TaskModule, folder: AdaptationFolder
    ) -> LatentDataset:
        context, reward = self._context, self._rewards[member]
        labels = [each[:, member : member + 1] for each in self._labels]
        with closing(Labeller([reward], context.simulated([reward]))) as label:
            task = few_shot.Task(context.environment(reward), label, self._explored, labels)
            tuning = few_shot.FewShot(
                model, learner, task, EpisodeStore(folder.shots, model.spaces), self._config, context.folder
            )
            return tuning.run(self._request.shots, Bookmark(self._work / f"{member}.safetensors", self._interruption))

    def _starts(self, reward: Reward, model: WorldModel, dataset: LatentDataset) -> Tensor:
        """The explored episodes' first states, unless the task has its own: then it is reset, and never stepped."""
        if reward.task is None:
            return dataset.starts[torch.randint(len(dataset.starts), (forecast.ROLLOUTS,))]
        with closing(self._context.environment(reward).make()) as env:
            seeds = [
                episode_seed(self._config.seed, SeedStream.FORECAST, number) for number in range(forecast.ROLLOUTS)
            ]
            observations = np.stack([self._context.folder.spaces.flatten(env.reset(seed=seed)[0]) for seed in seeds])
        return model.start(torch.as_tensor(observations, dtype=torch.float32, device=model.device))


def _only_writer(work: Path) -> AbstractContextManager[Any]:
    work.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(work / "writer.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is making this very adaptation, in {work}.") from None
