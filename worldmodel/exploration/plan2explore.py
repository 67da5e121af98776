"""Plan2Explore, as a LightningModule."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from planners.base import Agent
from tasks.envs.vector import VectorEnv
from worldmodel.core.model_learner import Metrics, ModelLearner
from worldmodel.core.nn.copies import frozen_view
from worldmodel.core.nn.cuda_graph import CudaGraph
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.core.nn.soap import optimisers_of
from worldmodel.core.replay_buffer import ReplayBuffer
from worldmodel.core.world_model import WorldModel
from worldmodel.exploration.base import ExplorationSpec, ExplorerModule
from worldmodel.exploration.collector import Collector


class Plan2Explore(ExplorerModule):
    """A training step is one round: the environments take an action each while the learner updates."""

    collector: Collector

    def __init__(self, spec: ExplorationSpec, device: torch.device, dist: DistributedContext) -> None:
        super().__init__(spec, device, dist)
        config, self.updates = spec.config, 0
        model = WorldModel(spec.spaces, config.model).to(device)
        self.learner, following = ModelLearner(model, config.train), frozen_view(model)
        assert spec.explorer.imagination
        self.explorer = spec.explorer.imagination(config.imagination_config(spec.spaces), following)
        self.agent = Agent(following, self.explorer)
        self.replay = ReplayBuffer(
            config.replay_rows(spec.spaces), spec.spaces, device, spec.folder.path if spec.spill else None
        )
        self._captured_update = CudaGraph(
            self.update, device, self.explorer.capturable and not spec.spill and dist.world_size == 1
        )
        for optimiser in optimisers_of(self).values():
            optimiser.dist = dist
        self._totals: Metrics = {}
        self._summed = 0

    def update(self) -> Metrics:
        """The whole method. On a GPU this is one CUDA graph."""
        batch = self.replay.sample(self.config.train.batch, self.config.train.length)
        encoded, metrics = self.learner.learn_model(batch)  # reconstruction, prediction, continuation, KL
        metrics |= self.learner.learn_ensemble(encoded)  # one-step predictors of the next embedding
        metrics |= self.explorer.learn(encoded)  # seek their disagreement, in imagination
        self.learner.update_average()
        return metrics

    def explore(self) -> None:
        episode_log, settings = self.episode_log, self.config.collect
        due = (
            int(episode_log.actions / self.dist.world_size / settings.actions_per_update)
            if episode_log.steps >= settings.prefill
            else 0
        )
        with self.timed("acting"):
            self.collector.start_round()
        with self.timed("learning"):
            while self.updates < due:
                self.learn()
        with self.timed("environments"):
            self.collector.finish_round()

    def learn(self) -> None:
        """One update, and the bookkeeping that a graph cannot hold."""
        for name, value in self._captured_update().items():
            self._totals[name] = self._totals.get(name, 0) + value
        self._summed += 1
        self.updates += 1
        if self.dist.world_size > 1:  # normalisers and temperatures, which no gradient moves
            buffers = [buffer for buffer in self.buffers() if buffer.is_floating_point()]
            torch._foreach_copy_(buffers, self.dist.mean(buffers))

    @contextmanager
    def collecting(self, saved: dict[str, Tensor]) -> Iterator[None]:
        config, compute = self.config, self.config.compute
        processes = compute.processes(reserved=1, sharers=config.devices)
        batch = VectorEnv(self.spec.recorder(), config.collect.envs, processes, compute.worker_timeout)
        with closing(batch):
            self.collector = Collector(batch, self.agent, self.replay, config, self.dist)
            self.episode_log = self.collector.open(self.spec.folder, saved, self.spec.exact)
            yield

    def under_way(self) -> dict[str, Tensor]:
        return self.collector.state()

    def cut(self) -> None:
        self.collector.cut()

    def kept_model(self) -> WorldModel:
        return self.learner.average

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call. Only here are they read from the device."""
        means = {name: total.item() / self._summed for name, total in self._totals.items()}
        self._totals, self._summed = {}, 0
        return means
