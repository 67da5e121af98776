"""Plan2Explore, as a LightningModule."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor

from planners.agent import Agent
from tasks.batch import EnvironmentBatch
from worldmodel.experiment.collection import Collector
from worldmodel.experiment.explorer_module import ExplorerModule, Plan
from worldmodel.model.learner import Metrics, ModelLearner
from worldmodel.model.world import WorldModel
from worldmodel.nn.capture import Captured
from worldmodel.nn.copies import frozen_view
from worldmodel.nn.team import Team
from worldmodel.replay.buffer import Replay


class Exploration(ExplorerModule):
    """A training step is one round: the environments take an action each while the learner updates."""

    collector: Collector

    def __init__(self, plan: Plan, device: torch.device, team: Team) -> None:
        super().__init__(plan, device, team)
        config, self.updates = plan.config, 0
        model = WorldModel(plan.spaces, config.model).to(device)
        self.learner, following = ModelLearner(model, config.train), frozen_view(model)
        assert plan.explorer.imagination
        self.explorer = plan.explorer.imagination(config.brief(plan.spaces), following)
        self.agent = Agent(following, self.explorer)
        self.replay = Replay(
            config.replay_rows(plan.spaces), plan.spaces, device, plan.folder.path if plan.spill else None
        )
        self._captured_update = Captured(
            self.update, device, self.explorer.on_device and not plan.spill and team.size == 1
        )
        self._optimisers = self.configure_optimizers()
        for optimiser in self._optimisers:
            optimiser.team = team
        self._totals: Metrics = {}
        self._summed = 0

    def update(self) -> Metrics:
        """The whole method. On a GPU this is one CUDA graph."""
        batch = self.replay.sample(self.config.train.batch, self.config.train.length)
        replayed, metrics = self.learner.learn_model(batch)  # reconstruction, prediction, continuation, KL
        metrics |= self.learner.learn_ensemble(replayed)  # one-step predictors of the next embedding
        metrics |= self.explorer.learn(replayed)  # seek their disagreement, in imagination
        self.learner.update_average()
        return metrics

    def training_step(self, batch: int) -> None:
        ledger, settings = self.ledger, self.config.collect
        due = (
            int(ledger.actions / self.team.size / settings.actions_per_update)
            if ledger.steps >= settings.prefill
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
        for optimiser in self._optimisers:
            optimiser.refresh(self.updates)
        if self.team.size > 1:  # normalisers and temperatures, which no gradient moves
            buffers = [buffer for buffer in self.buffers() if buffer.is_floating_point()]
            torch._foreach_copy_(buffers, self.team.mean(buffers))

    @contextmanager
    def collecting(self, saved: dict[str, Tensor]) -> Iterator[None]:
        config, compute = self.config, self.config.compute
        processes = compute.processes(reserved=1, sharers=config.devices)
        batch = EnvironmentBatch(self.plan.recorder(), config.collect.envs, processes, compute.worker_timeout)
        with closing(batch):
            self.collector = Collector(batch, self.agent, self.replay, config, self.team)
            self.ledger = self.collector.open(self.plan.folder, saved, self.plan.exact)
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
