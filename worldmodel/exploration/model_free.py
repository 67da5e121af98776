"""Exploring with no world model, as a LightningModule: one environment, and a planner that sees each step at once."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from planners.model_free.base import play
from tasks.seeding import SeedStream, episode_seed
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.exploration.base import ExplorationSpec, ExplorerModule
from worldmodel.exploration.episode_log import EpisodeLog


class ModelFreeExploration(ExplorerModule):
    """A training step is one episode. It runs on the CPU: its networks are too small to repay a GPU."""

    def __init__(self, spec: ExplorationSpec, device: torch.device, dist: DistributedContext) -> None:
        super().__init__(spec, torch.device("cpu"), dist)
        assert spec.config.learner != "auto"
        self.planner = spec.explorer.online[spec.config.learner](spec.config.explorer_config(spec.spaces))
        self.updates = 0
        self._seen: defaultdict[str, list[float]] = defaultdict(list)

    def explore(self) -> None:
        planner, episode_log, config = self.planner, self.episode_log, self.config
        seed = episode_seed(config.seed, SeedStream.EXPLORATION, 0, episode_log.rounds)
        left = config.steps - episode_log.steps
        episode = play(self._recorder, planner, seed, left, episode_log.rounds, rewarded=bool(config.task_weight))
        episode.clock[:] += episode_log.steps
        episode_log.count_steps(episode)
        self.updates = planner.updates
        episode_log.keep(episode, wait=True)
        while planner.metrics:
            name, value = planner.metrics.popitem()
            self._seen[name].append(value)

    @contextmanager
    def collecting(self, saved: dict[str, Tensor]) -> Iterator[None]:
        self.planner.updates = self.updates
        with closing(self.spec.recorder()()) as self._recorder:
            self.episode_log = EpisodeLog(self.spec.folder, self.dist, self.spec.exact)
            yield

    def take_metrics(self) -> dict[str, float]:
        seen, self._seen = self._seen, defaultdict(list)
        return {name: sum(values) / len(values) for name, values in seen.items()}
