"""From an explored run and some rewards to one stored policy for each."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tasks.batch import episode_seed
from tasks.episodes import Episode
from tasks.relabel import Labeller, relabel
from tasks.rewards import Reward
from worldmodel.experiment import few_shot, forecast
from worldmodel.experiment.experience import Experience, encode
from worldmodel.experiment.progress import say, track
from worldmodel.experiment.site import Site
from worldmodel.experiment.task_learner import TaskLearner
from worldmodel.model.world import WorldModel
from worldmodel.nn.acceleration import accelerated
from worldmodel.replay.store import EpisodeStore
from worldmodel.runs.adaptations import AdaptationFolder
from worldmodel.runs.checkpoints import prefixed, write_tensors
from worldmodel.runs.config import Config

_HELD_OUT_EVERY = 10
_REWARDED_SHARE = 0.3
"""Of the reward head's batches, the share drawn in proportion to reward, so that rare rewards are fitted."""
_WORTH_WORKERS = 40
"""Episodes below which starting processes costs more than it saves."""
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
    processes = config.compute.processes(reserved=0) if len(store) >= _WORTH_WORKERS else 0
    snapshots = any(reward.reads in ("task", "physics") for reward in rewards)
    labels = relabel(store.read(at, snapshots), rewards, site.env_name, processes)
    return list(track(labels, "Relabelling", len(store)))


class Adaptation:
    """One call's work. Relabelling, encoding and training are shared between its rewards."""

    def __init__(self, site: Site, rewards: Sequence[Reward], request: Request) -> None:
        self._site, self._rewards, self._request, self._config = site, rewards, request, request.config
        self._store = site.folder.episodes()
        self._steps, self._model = site.load_model(request.at)
        self._labels = label_episodes(site, self._store, rewards, request.config, request.at)

    def run(self) -> list[AdaptationFolder]:
        settings = self._config.adapt
        with accelerated(
            self._config.compute, self._config.seed, settings.actor.product_size(len(self._rewards))
        ) as device:
            model = self._model.to(device)
            experience = encode(model, self._explored(), self._labels)
            learner = TaskLearner(model, settings, len(self._rewards))
            errors = self._fit_rewards(learner, experience)
            learner.fit_policy(experience, experience.weights(settings.rewarded_starts), settings.updates)
            return [self._finish(member, learner, experience, error) for member, error in enumerate(errors)]

    def _explored(self) -> Iterator[Episode]:
        return self._store.read(self._request.at, snapshots=False)

    def _fit_rewards(self, learner: TaskLearner, experience: Experience) -> list[float | None]:
        """Fit without every tenth episode, measure the error on those, then finish on all."""
        learner.reward.calibrate(experience.rewards, bool(experience.terminal.any()))
        weights, updates = experience.weights(_REWARDED_SHARE), self._config.adapt.reward_updates
        held_out = experience.episode % _HELD_OUT_EVERY == 1
        last = updates // 4
        learner.fit_reward(experience, weights * ~held_out, updates - last)
        errors = learner.reward_error(experience, held_out.nonzero()[:, 0]).tolist() if held_out.any() else None
        learner.fit_reward(experience, weights, last)
        return errors or [None] * len(self._rewards)

    def _finish(
        self, member: int, trained: TaskLearner, experience: Experience, error: float | None
    ) -> AdaptationFolder:
        """Take one reward's policy out of the batch, give it its shots if any, forecast it and store it."""
        site, config, request, reward = self._site, self._config, self._request, self._rewards[member]
        model = copy.deepcopy(self._model)
        learner = TaskLearner(model, config.adapt)
        learner.load_state_dict(trained.member_state(member))
        experience = experience._replace(rewards=experience.rewards[member : member + 1])
        folder = AdaptationFolder.create(site.folder, reward.name)
        if request.shots:
            experience = self._take_shots(member, model, learner, folder)

        starts = self._starts(reward, model, experience)
        outlook = forecast.forecast(model, learner, experience, starts, error, trained=config.adapt.updates > 0)
        if outlook.warning:
            say(f"{reward.name}: {outlook.warning}")
        record: dict[str, Any] = {
            "reward": reward.name,
            "reads": reward.reads,
            "source": reward.source,
            "label": "supervised" if config.task_weight else "few-shot" if request.shots else "zero-shot",
            "steps": self._steps,
            "shots": request.shots,
            "planner": request.planner,
            "settings": config.for_adaptation() | {"seed": config.seed},
            "forecast": dataclasses.asdict(outlook),
            "evaluations": [],
        }
        write_tensors(folder.weights, prefixed("model", model.state_dict()) | prefixed("task", learner.state_dict()))
        curves = [
            {"steps": updates, **{name: values[member].item() for name, values in metrics.items()}}
            for updates, metrics in trained.curves
        ]
        child = site.tracker.log_adaptation(record, curves)
        folder.write(record | {"mlflow": site.tracker.location() | {"run_id": child}})
        return folder

    def _take_shots(self, member: int, model: WorldModel, learner: TaskLearner, folder: AdaptationFolder) -> Experience:
        site, reward = self._site, self._rewards[member]
        store = EpisodeStore(folder.shots, site.folder.spaces)
        with closing(Labeller([reward], site.env_name)) as label:

            def keep(episode: Episode) -> np.ndarray:
                store.append(episode)
                return label(episode)

            labels = [each[:, member : member + 1] for each in self._labels]
            environment, shots = site.environment(reward), self._request.shots
            return few_shot.fine_tune(
                model, learner, list(self._explored()), labels, environment, self._config, shots, keep
            )

    def _starts(self, reward: Reward, model: WorldModel, experience: Experience) -> Tensor:
        """The explored episodes' first states, unless the task has its own: then it is reset, and never stepped."""
        if reward.task is None:
            return experience.starts[torch.randint(len(experience.starts), (forecast.ROLLOUTS,))]
        with closing(self._site.environment(reward).make()) as env:
            seeds = [episode_seed(self._config.seed, _SEED_STREAM, number) for number in range(forecast.ROLLOUTS)]
            observations = np.stack([self._site.folder.spaces.flatten(env.reset(seed=seed)[0]) for seed in seeds])
        return model.start(torch.as_tensor(observations, dtype=torch.float32, device=model.device))
