"""Reward heads and task policies for M rewards, trained as one batch on a frozen world model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from planners.actor_critic import ActorCritic
from planners.reward_head import LEARNING_RATE, RewardHead
from planners.reward_streams import TaskReward
from worldmodel.adaptation.dataset import LatentDataset, sample_indices
from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn.cuda_graph import CudaGraph
from worldmodel.core.nn.soap import Soap
from worldmodel.core.world_model import WorldModel
from worldmodel.progress import progress
from worldmodel.runs.config import AdaptSettings
from worldmodel.training.bookmark import Bookmark

_LOG_EVERY = 50


class TaskModule(nn.Module):
    """Every tensor in its state has the member as its first axis, so one reward's policy is a slice."""

    def __init__(
        self, model: WorldModel, settings: AdaptSettings, members: int = 1, bookmark: Bookmark | None = None
    ) -> None:
        super().__init__()
        self.settings, self._bookmark, self._updates = settings, bookmark, 0
        self._streams = [TaskReward(RewardHead(model, settings.actor.units, members))]
        self.policy = ActorCritic(model, self._streams, settings.actor, members)
        self.curves: list[dict[str, list[Any]]] = bookmark.notes.setdefault("curves", []) if bookmark else []
        """Rows of metrics, with a value for each member."""

    @property
    def reward(self) -> RewardHead:
        return self._streams[0].head

    def member_state(self, member: int) -> dict[str, Tensor]:
        return {name: tensor[member : member + 1] for name, tensor in self.state_dict().items()}

    def fit_reward(self, dataset: LatentDataset, weights: Tensor, updates: int) -> None:
        """Fit the heads on rows drawn by `weights` [M, N]."""
        cumulative = weights.cumsum(1)

        def update() -> Metrics:
            rows = sample_indices(cumulative, self.settings.reward_batch)
            return {"reward/loss": self.reward.fit(dataset.latent[rows], dataset.rewards.gather(1, rows))}

        self._train("Fitting the reward", update, updates, [self.reward.optimiser], LEARNING_RATE)

    def fit_policy(self, dataset: LatentDataset, weights: Tensor, updates: int) -> None:
        """Train the policies in imagination, from rows drawn by `weights` [M, N]."""
        cumulative, actor = weights.cumsum(1), self.settings.actor

        def update() -> Metrics:
            rows = sample_indices(cumulative, actor.starts)
            return self.policy.improve(dataset.latent[rows], dataset.terminal[rows])

        optimisers = [self.policy.actor_optimiser, self.policy.critic_optimiser]
        self._train("Training the policy", update, updates, optimisers, actor.learning_rate)

    @torch.no_grad()
    def reward_error(self, dataset: LatentDataset, rows: Tensor) -> Tensor:
        """Each head's root-mean-square error [M] on `rows`, in the reward's own units."""
        parts = (dataset.latent[part].expand(self.policy.members, -1, -1) for part in rows.split(8192))
        predicted = torch.cat([self.reward.predict(part) for part in parts], 1)
        return (predicted - dataset.rewards[:, rows]).square().mean(1).sqrt()

    def _train(
        self, label: str, update: Callable[[], Metrics], updates: int, optimisers: list[Soap], learning_rate: float
    ) -> None:
        captured = CudaGraph(update, self.reward.scale.device)
        with progress(label, updates) as report:
            for done in self._bookmark.count(updates, self) if self._bookmark else range(updates):
                for optimiser in optimisers:
                    # Falling to zero over the second half, so that the last weights are not a noisy draw.
                    optimiser.learning_rate.fill_(learning_rate * min(1, 2 * (1 - done / updates)))
                metrics = captured()
                for optimiser in optimisers:
                    optimiser.refresh(done + 1)
                if (done + 1) % _LOG_EVERY == 0 or done + 1 == updates:
                    row = {name: value.tolist() for name, value in metrics.items()}
                    self.curves.append({"steps": [self._updates + done + 1] * self.policy.members} | row)
                report(done + 1)
        self._updates += updates
