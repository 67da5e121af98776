"""Plan2Explore, as a LightningModule."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch
from torch import Tensor

from planners.base import Agent
from planners.reward_streams import named_metrics
from tasks.envs.vector import VectorEnv
from tasks.rewards.relabel import Labeller
from worldmodel.core.model_learner import EncodedBatch, Metrics, ModelLearner
from worldmodel.core.nn.checked import CheckedStep
from worldmodel.core.nn.compute import sharing_cores
from worldmodel.core.nn.copies import hard_update, target_copy
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.core.nn.soap import optimisers_of
from worldmodel.core.replay_buffer import NO_ROW, ReplayBuffer
from worldmodel.core.residual_learner import learner_for
from worldmodel.core.world_model import WorldModel
from worldmodel.exploration.base import ExplorationSpec, ExplorerModule
from worldmodel.exploration.collector import Collector
from worldmodel.exploration.side_by_side import Job, SideBySide
from worldmodel.runs.checkpoints import prefixed

_WARM_UP = 100
"""Updates. At the full rate, a new optimiser's first steps would undo much of an inherited model."""


def learn_world_model(learner: ModelLearner, newest: EncodedBatch) -> Metrics:
    """One update on `newest.batch`, which leaves the model's reading of that batch in place of the last one's."""
    encoded, metrics = learner.learn(newest.batch, newest.latent[-1])
    torch._foreach_copy_([newest.latent, newest.embedding], [encoded.latent, encoded.embedding])
    return metrics


class Plan2Explore(ExplorerModule):
    """A training step is one round: the environments take an action each while the learner updates.

    The agent and its explorers use a copy of the world model that is one update old, so that all can work at once.
    """

    collector: Collector

    def __init__(self, spec: ExplorationSpec, device: torch.device, dist: DistributedContext) -> None:
        super().__init__(spec, device, dist)
        config, self.updates = spec.config, 0
        model = WorldModel(spec.spaces, config.model).to(device)
        self.learner, following = learner_for(model, config.train), target_copy(model)
        assert spec.explorer.imagination
        self.explorer = spec.explorer.imagination(config.imagination_config(spec.spaces, bool(spec.toward)), following)
        self.agent = Agent(following, self.explorer)
        self.replay = ReplayBuffer(
            config.replay_rows(spec.spaces, spec.inherited_steps),
            spec.spaces,
            device,
            spec.folder.path if spec.spill else None,
        )
        self._newest, self._previous = (
            EncodedBatch.zeros(model, config.train.length, config.train.batch) for _ in range(2)
        )
        self._has_newest, self._ends = False, torch.full((config.train.batch,), NO_ROW, device=device)
        # The optimiser's own may change only between the model's updates.
        self._learning_rate = torch.tensor(config.train.learning_rate, device=device)
        self.learners = SideBySide(self.jobs(), device, config.seed, dist.rank)
        self.checked_update = CheckedStep(
            self.update, device, self.explorer.capturable and not spec.spill and dist.world_size == 1
        )
        for optimiser in optimisers_of(self).values():
            optimiser.dist = dist
        self._totals: Metrics = {}
        self._summed = 0

    def jobs(self) -> list[Job]:
        model = Job(partial(learn_world_model, self.learner, self._newest), portable=True)
        # Each explorer seeks its objective, such as the ensemble's disagreement, in imagination.
        parts = self.explorer.parts().values()
        return [model, *(Job(partial(part.learn, self._previous), part.portable) for part in parts)]

    def update(self) -> Metrics:
        """The whole method. On a GPU this is one CUDA graph."""
        train, newest = self.config.train, self._newest
        batch = self.replay.sample(train.batch, train.length, self._ends, self.learner.carried)
        self._wait_for_model()
        if not self._has_newest:
            torch._foreach_copy_(newest.tensors(), self.learner.encode(batch).tensors())
            self._has_newest = True
        hard_update(self.agent.model, self.learner.model)
        torch._foreach_copy_(self._previous.tensors(), newest.tensors())
        torch._foreach_copy_(newest.batch, batch)
        self.learner.optimiser.param_groups[0]["lr"].copy_(self._learning_rate)
        of_model, *of_explorers = self.learners()  # the model on the newest batch, and explorers on the previous one
        return of_model | named_metrics(dict(zip(self.explorer.parts(), of_explorers, strict=True)))

    def explore(self) -> None:
        episode_log, settings = self.episode_log, self.config.collect
        _, done, budget = self.position()
        warmth = min((self.updates + 1) / _WARM_UP, 1) if self.spec.inherits_model else 1
        self._learning_rate.fill_(warmth * self.learner.learning_rate(min(done / budget, 1)))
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
        self._average_buffers()  # an explorer may have watched this rank's own observations
        if self.spec.hooks.callbacks:  # they may read or change the weights
            with self.timed("learning"):
                self._wait_for_model()

    def learn(self) -> None:
        """One update, and the bookkeeping that a graph cannot hold."""
        # The first also fills the pipeline, so it is not the one to capture.
        self._add((self.checked_update if self._has_newest else CheckedStep(self.update, self.device, False))())
        self._summed += 1
        self.updates += 1
        self._average_buffers()

    def _average_buffers(self) -> None:
        """Over the ranks: normalisers and temperatures, which no gradient moves."""
        if self.dist.world_size > 1:
            buffers = [buffer for buffer in self.buffers() if buffer.is_floating_point()]
            torch._foreach_copy_(buffers, self.dist.mean(buffers))

    def read_checkpoint(self) -> dict[str, Tensor]:
        saved = super().read_checkpoint()
        hard_update(self.agent.model, self.learner.model)
        self._has_newest = "encoded/0" in saved  # a finished run has none, and nor has one of format 1
        if self._has_newest:
            for name, tensor in self._in_transit().items():
                tensor.copy_(saved[name].view(tensor.dtype).view(tensor.shape))
        return saved

    def inherit(self, weights: dict[str, Tensor]) -> None:
        super().inherit(weights)
        hard_update(self.agent.model, self.learner.model)

    def save(self, final: bool) -> None:
        self._wait_for_model()
        super().save(final)

    @contextmanager
    def collecting(self, saved: dict[str, Tensor]) -> Iterator[None]:
        config, compute = self.config, self.config.compute
        # A GPU runs one graph, and ranks must average their gradients in one order.
        spread = self.device.type == "cpu" and self.dist.world_size == 1
        learners = config.learning_processes(self.spec.spaces, len(self.learners.jobs)) if spread else 0
        processes = compute.processes(reserved=1 + learners, sharers=config.devices)
        self.learners.calls = self.updates
        with ExitStack() as stack:
            stack.enter_context(
                self.learners.spread(learners, stack.enter_context(sharing_cores(compute, 1 + learners)))
            )
            toward = Labeller([self.spec.toward], self.spec.environment) if self.spec.toward else None
            if toward:
                stack.callback(toward.close)
            batch = VectorEnv(self.spec.recorder(), config.collect.envs, processes, compute.worker_timeout)
            stack.enter_context(closing(batch))
            self.collector = Collector(batch, self.agent, self.replay, config, self.dist, toward)
            self.episode_log = self.collector.open(self.spec.folder, saved, self.spec.exact)
            yield

    def under_way(self) -> dict[str, Tensor]:
        # As bytes, since a reward that exploring never reads need not be finite.
        in_transit = self._in_transit() if self._has_newest else {}
        return self.collector.state() | {name: x.cpu().flatten().view(torch.uint8) for name, x in in_transit.items()}

    def cut(self) -> None:
        self.collector.cut()

    def kept_model(self) -> WorldModel:
        self._wait_for_model()
        return self.learner.average

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call. Only here are they read from the device."""
        self._wait_for_model()
        means = {name: total.item() / self._summed for name, total in self._totals.items()}
        self._totals, self._summed = {}, 0
        return means

    def _wait_for_model(self) -> None:
        """In a worker, the model's update goes on while this process acts."""
        self._add(self.learners.wait())

    def _add(self, metrics: Metrics) -> None:
        for name, value in metrics.items():
            self._totals[name] = self._totals.get(name, 0) + value

    def _in_transit(self) -> dict[str, Tensor]:
        """What the lag adds to a checkpoint: the explorers' next batch and their model, and where that batch ends."""
        encoded = {str(index): tensor for index, tensor in enumerate([*self._newest.tensors(), self._ends])}
        return prefixed("encoded", encoded) | prefixed("model", self.agent.model.state_dict())
