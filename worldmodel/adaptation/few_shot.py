"""Few-shot adaptation, as a LightningModule: collect a few episodes of the task, and fine-tune everything on them."""

import copy
import dataclasses
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from planners.base import Agent
from tasks.envs.registry import EnvFactory
from tasks.episodes import Episode
from tasks.seeding import SeedStream, episode_seed
from worldmodel.adaptation.dataset import LatentDataset, encode
from worldmodel.adaptation.task_policy import TaskPolicy
from worldmodel.core.residual_learner import learner_for
from worldmodel.core.world_model import WorldModel
from worldmodel.evaluation.rollouts import roll_out
from worldmodel.runs.config import Config
from worldmodel.runs.episode_store import EpisodeStore
from worldmodel.runs.folder import RunFolder
from worldmodel.training.offline import ReplayFitter, filled_replay
from worldmodel.training.phases import Phase, PhasedModule, Update, once

_ROUNDS = 4
_NEW_SHARE = 0.5
"""The share of the head's and the policy's batches that comes from the new episodes."""


class Task(NamedTuple):
    environment: EnvFactory
    label: Callable[[Episode], np.ndarray]
    """Gives an episode's rewards, [T, 1]."""
    may_end: bool
    explored: Callable[[], Iterable[Episode]]
    labels: list[np.ndarray]
    """The rewards of the explored episodes."""


class FewShotModule(PhasedModule):
    """Changes `model` and `tuned` in place. Episodes go to `store`, and those there are not taken again.

    It learns between rounds of episodes. The first round is the zero-shot policy's and the last is the tuned one's,
    from the same start states and with no noise, which shows whether tuning gained anything.
    """

    def __init__(
        self,
        checkpoint: Path,
        model: WorldModel,
        tuned: TaskPolicy,
        task: Task,
        shots: int,
        store: EpisodeStore,
        config: Config,
        run: RunFolder,
    ) -> None:
        super().__init__(checkpoint, model.device)
        self.model, self.tuned, self._task = model, tuned, task
        self._store, self._config, self._run = store, config, run
        slower = dataclasses.replace(config.train, learning_rate=config.train.learning_rate / 2)
        self.learner = learner_for(copy.deepcopy(model).requires_grad_(True), slower)
        self.fitter = ReplayFitter(self.learner)
        self._old = filled_replay(task.explored(), model, config, run)[0]
        self._rounds = np.array_split(np.arange(shots), min(max(shots // 2, 2), _ROUNDS, shots))
        self.phases = [once("Collecting", partial(self._collect, 0))]
        for turn in range(1, len(self._rounds)):
            updates, seen = shots * config.adapt.shot_updates // (len(self._rounds) - 1), int(self._rounds[turn][0])
            self.phases += [
                Phase("Fine-tuning the model", updates, partial(self._model_update, seen), capturable=False),
                once("Encoding", partial(self._take_up_model, seen)),
                tuned.reward_phase(partial(self._weighted, seen), updates),
                tuned.policy_phase(partial(self._weighted, seen), updates),
                once("Collecting", partial(self._collect, turn)),
            ]
        self._encoded: tuple[int, LatentDataset] | None = None

    def gained(self) -> bool:
        """Whether the last round beat the first, start for start, by more than the standard error of the difference."""
        offset = float(self.tuned.reward.offset) if any(each.terminated for each in self._store.read()) else 0
        returns = np.array([(self._task.label(episode) - offset).sum() for episode in self._store.read()])
        gains = returns[self._rounds[-1]] - returns[: len(self._rounds[-1])]
        return bool(gains.mean() > (gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else 0))

    def _collect(self, turn: int) -> None:
        numbers, is_last = self._rounds[turn], turn == len(self._rounds) - 1
        starts = [number - is_last * numbers[0] for number in numbers if number >= len(self._store)]
        seeds = [episode_seed(self._config.seed, SeedStream.FEW_SHOT, int(start)) for start in starts]
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            agent, explore = Agent(self.model, self.tuned.policy), bool(turn) and not is_last
            for episode in roll_out(agent, self._task.environment, self._config, seeds, "Collecting", explore).episodes:
                self._store.append(episode, wait=True)
        self._store.flush()

    def _model_update(self, seen: int) -> Update:
        shots = list(islice(self._store.read(), seen))
        roomy = self._config.override({"steps": 2 * sum(episode.steps for episode in shots)})
        new = filled_replay(shots, self.model, roomy, self._run)[0]
        return partial(self.fitter.update, self._old, new)

    def _take_up_model(self, seen: int) -> None:
        self.model.load_state_dict(self.learner.average.state_dict())
        dataset = self._weighted(seen)[0]
        self.tuned.calibrate(dataset, [self._task.may_end])

    def _weighted(self, seen: int) -> tuple[LatentDataset, torch.Tensor]:
        if not self._encoded or self._encoded[0] != seen:
            self._encoded = seen, with_shots(self.model, self._task, list(islice(self._store.read(), seen)))
        dataset = self._encoded[1]
        is_new, old = dataset.episode >= len(self._task.labels), dataset.weights(self._config.adapt.rewarded_starts)
        return dataset, old * (1 - _NEW_SHARE) + is_new / is_new.sum() * _NEW_SHARE


def with_shots(model: WorldModel, task: Task, shots: list[Episode]) -> LatentDataset:
    return encode(model, chain(task.explored(), shots), [*task.labels, *map(task.label, shots)])
