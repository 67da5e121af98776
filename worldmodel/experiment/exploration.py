"""Plan2Explore, as a LightningModule."""

import lightning
import torch

from planners.agent import Agent
from planners.explorers import EXPLORERS, Brief
from tasks.spaces import Spaces
from worldmodel.experiment.collection import Collector
from worldmodel.model.learner import Metrics, ModelLearner
from worldmodel.model.world import WorldModel
from worldmodel.nn.capture import Captured
from worldmodel.nn.copies import frozen_view
from worldmodel.nn.optimiser import Soap, optimisers_of
from worldmodel.replay.buffer import Replay
from worldmodel.runs.config import Config


class Exploration(lightning.LightningModule):
    """A training step is one round: the environments take an action each while the learner updates."""

    collector: Collector

    def __init__(self, spaces: Spaces, config: Config, device: torch.device) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.updates = config, 0
        model = WorldModel(spaces.observation_size, spaces.action_size, config.model).to(device)
        self.learner = ModelLearner(model, config.train)
        brief = Brief(frozen_view(model), config.actor, config.bonus_weight, config.task_weight)
        self.explorer = EXPLORERS[config.explorer](brief)
        self.agent = Agent(brief.model, self.explorer)
        # A step adds one row, and another if it ends an episode.
        capacity = min(config.collect.capacity, 2 * (config.steps + config.collect.envs))
        self.replay = Replay(capacity, spaces.observation_size, spaces.action_size, device)
        self._captured_update = Captured(self.update, device)
        self._optimisers = self.configure_optimizers()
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
        collector, settings = self.collector, self.config.collect
        due = int(collector.actions / settings.actions_per_update) if collector.steps >= settings.prefill else 0
        collector.start_round()
        while self.updates < due:
            self.learn()
        collector.finish_round()
        if collector.steps >= self.config.steps:
            self.trainer.should_stop = True

    def learn(self) -> None:
        """One update, and the bookkeeping that a graph cannot hold."""
        for name, value in self._captured_update().items():
            self._totals[name] = self._totals.get(name, 0) + value
        self._summed += 1
        self.updates += 1
        for optimiser in self._optimisers:
            optimiser.refresh(self.updates)

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call. Only here are they read from the device."""
        means = {name: total.item() / self._summed for name, total in self._totals.items()}
        self._totals, self._summed = {}, 0
        return means

    def configure_optimizers(self) -> list[Soap]:
        return list(optimisers_of(self).values())
