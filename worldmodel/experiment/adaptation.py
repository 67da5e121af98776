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

from tasks.batch import episode_seed
from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.relabel import Labeller, relabel
from tasks.rewards import Reward
from worldmodel.experiment import few_shot, forecast
from worldmodel.experiment.bookmark import Bookmark
from worldmodel.experiment.experience import Experience, encode
from worldmodel.experiment.interruption import Interrupted, deferred_signals
from worldmodel.experiment.site import Site
from worldmodel.experiment.task_learner import TaskLearner
from worldmodel.model.world import WorldModel
from worldmodel.nn.acceleration import accelerated
from worldmodel.progress import say, track
from worldmodel.replay.store import EpisodeStore
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import prefixed, write_tensors
from worldmodel.runs.config import DATASET, Config
from worldmodel.runs.folder import write_rows
from worldmodel.runs.settings import without_compute

_HELD_OUT_EVERY = 10
_REWARDED_SHARE = 0.3
"""Of the reward head's batches, the share drawn in proportion to reward, so that rare rewards are fitted."""
_WORTH_WORKERS = 40_000
"""Steps below which starting processes costs more than it saves."""
_SEED_STREAM = 3


class Request(NamedTuple):
    config: Config
    planner: str
    shots: int
    at: int | None


def label_episodes(
    site: Site, store: EpisodeStore, rewards: Sequence[Reward], config: Config, at: int | None = None
) -> list[np.ndarray]:
    """Each stored episode's rewards, [T, M]."""
    simulated, reads = site.simulated(list(rewards)), {reward.reads for reward in rewards}
    slow = site.folder.progress().steps >= _WORTH_WORKERS and reads != {"record"}
    without = ["snapshots"] * (not simulated) + ["frames"] * ("transition" not in reads)
    labels = relabel(store.read(at, without), rewards, simulated, config.compute.processes(reserved=0) * slow)
    return list(track(labels, "Relabelling", len(store)))


class Adaptation:
    """One call's work. Relabelling, encoding and training are shared between its rewards."""

    def __init__(self, site: Site, rewards: Sequence[Reward], request: Request) -> None:
        self._site, self._rewards, self._request, self._config = site, rewards, request, request.config
        self._steps, self._store = site.steps(request.at), site.folder.episodes()
        self._labels = label_episodes(site, self._store, rewards, request.config, self._steps)
        self._model = site.load_model(request.at, request.config)[1]
        self._work = site.folder.adaptations / f"unfinished-{self._digest()}"

    def run(self) -> list[AdaptationFolder]:
        config, settings = self._config, self._config.adapt
        with ExitStack() as stack:
            stack.enter_context(_only_writer(self._work))
            device = stack.enter_context(
                accelerated(config.compute, config.seed, settings.actor.product_size(len(self._rewards)))
            )
            self._interruption = stack.enter_context(deferred_signals())
            model, bookmark = self._model.to(device), Bookmark(self._work / "shared.safetensors", self._interruption)
            experience = encode(model, self._explored(), self._labels)
            learner = TaskLearner(model, settings, len(self._rewards), bookmark)
            errors = self._fit_rewards(learner, experience, bookmark)
            learner.fit_policy(experience, experience.weights(settings.rewarded_starts), settings.updates)
            if self._request.shots:
                bookmark.save(learner)
            finished = [self._finish(member, learner, experience, error) for member, error in enumerate(errors)]
            published = [folder.publish(self._site.folder) for folder in finished]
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

    def _fit_rewards(self, learner: TaskLearner, experience: Experience, bookmark: Bookmark) -> list[float | None]:
        """Fit without every tenth episode, measure the error on those, then finish on all."""
        learner.reward.calibrate(experience.rewards, bool(experience.terminal.any()))
        weights, updates = experience.weights(_REWARDED_SHARE), self._config.adapt.reward_updates
        held_out = experience.episode % _HELD_OUT_EVERY == 1
        last = updates // 4
        learner.fit_reward(experience, weights * ~held_out, updates - last)
        errors = learner.reward_error(experience, held_out.nonzero()[:, 0]).tolist() if held_out.any() else None
        errors = bookmark.notes.setdefault("errors", errors)
        learner.fit_reward(experience, weights, last)
        return errors or [None] * len(self._rewards)

    def _finish(
        self, member: int, trained: TaskLearner, experience: Experience, error: float | None
    ) -> AdaptationFolder:
        """Take one reward's policy out of the batch, give it its shots if any, forecast it and store it."""
        config, request, reward = self._config, self._request, self._rewards[member]
        model = copy.deepcopy(self._model)
        learner = TaskLearner(model, config.adapt)
        learner.load_state_dict(trained.member_state(member))
        experience = experience._replace(rewards=experience.rewards[member : member + 1])
        folder = AdaptationFolder(self._work / str(member))
        if request.shots:
            experience = self._take_shots(member, model, learner, folder)

        starts, limit = self._starts(reward, model, experience), self._site.folder.manifest["episode_steps"]
        actions = limit and -(-min(limit, config.collect.episode_limit) // (config.action_repeat or 1))
        outlook = forecast.forecast(model, learner, experience, starts, actions, error)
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

    def _take_shots(self, member: int, model: WorldModel, learner: TaskLearner, folder: AdaptationFolder) -> Experience:
        site, reward = self._site, self._rewards[member]
        labels = [each[:, member : member + 1] for each in self._labels]
        with closing(Labeller([reward], site.simulated([reward]))) as label:
            task = few_shot.Task(site.environment(reward), label, self._explored, labels)
            tuning = few_shot.FewShot(
                model, learner, task, EpisodeStore(folder.shots, model.spaces), self._config, site.folder
            )
            return tuning.run(self._request.shots, Bookmark(self._work / f"{member}.safetensors", self._interruption))

    def _starts(self, reward: Reward, model: WorldModel, experience: Experience) -> Tensor:
        """The explored episodes' first states, unless the task has its own: then it is reset, and never stepped."""
        if reward.task is None:
            return experience.starts[torch.randint(len(experience.starts), (forecast.ROLLOUTS,))]
        with closing(self._site.environment(reward).make()) as env:
            seeds = [episode_seed(self._config.seed, _SEED_STREAM, number) for number in range(forecast.ROLLOUTS)]
            observations = np.stack([self._site.folder.spaces.flatten(env.reset(seed=seed)[0]) for seed in seeds])
        return model.start(torch.as_tensor(observations, dtype=torch.float32, device=model.device))


def _only_writer(work: Path) -> AbstractContextManager[Any]:
    work.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(work / "writer.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another process is making this very adaptation, in {work}.") from None
