"""Reward heads and task policies for M rewards, trained as one batch on a frozen world model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from planners.actor_critic import ActorCritic, Stream
from planners.objectives import task_reward
from planners.objectives.task_reward import TaskReward
from worldmodel.experiment.experience import Experience, draw
from worldmodel.experiment.progress import track
from worldmodel.model.learner import Metrics
from worldmodel.model.world import WorldModel
from worldmodel.nn.capture import Captured
from worldmodel.nn.optimiser import Soap
from worldmodel.runs.config import AdaptSettings

_LOG_EVERY = 50


class TaskLearner(nn.Module):
    """Every tensor in its state has the member as its first axis, so one reward's policy is a slice."""

    def __init__(self, model: WorldModel, settings: AdaptSettings, members: int = 1) -> None:
        super().__init__()
        self.settings = settings
        reward = TaskReward(model, settings.actor.units, members)
        self.policy = ActorCritic(model, [Stream(reward)], settings.actor, members)
        self.curves: list[tuple[int, Metrics]] = []

    @property
    def reward(self) -> TaskReward:
        reward = self.policy.objectives[0]
        assert isinstance(reward, TaskReward)
        return reward

    def member_state(self, member: int) -> dict[str, Tensor]:
        return {name: tensor[member : member + 1] for name, tensor in self.state_dict().items()}

    def fit_reward(self, experience: Experience, weights: Tensor, updates: int) -> None:
        """Fit the heads on rows drawn by `weights` [M, N]."""
        cumulative = weights.cumsum(1)

        def update() -> Metrics:
            rows = draw(cumulative, self.settings.reward_batch)
            return {"reward/loss": self.reward.fit(experience.latent[rows], experience.rewards.gather(1, rows))}

        self._train("Fitting the reward", update, updates, [self.reward.optimiser], task_reward.LEARNING_RATE)

    def fit_policy(self, experience: Experience, weights: Tensor, updates: int) -> None:
        """Train the policies in imagination, from rows drawn by `weights` [M, N]."""
        cumulative, actor = weights.cumsum(1), self.settings.actor

        def update() -> Metrics:
            rows = draw(cumulative, actor.starts)
            return self.policy.improve(experience.latent[rows], experience.terminal[rows])

        optimisers = [self.policy.actor_optimiser, self.policy.critic_optimiser]
        self._train("Training the policy", update, updates, optimisers, actor.learning_rate)

    @torch.no_grad()
    def reward_error(self, experience: Experience, rows: Tensor) -> Tensor:
        """Each head's root-mean-square error [M] on `rows`, in the reward's own units."""
        parts = (experience.latent[part].expand(self.policy.members, -1, -1) for part in rows.split(8192))
        predicted = torch.cat([self.reward.predict(part) for part in parts], 1)
        return (predicted - experience.rewards[:, rows]).square().mean(1).sqrt()

    def _train(
        self, label: str, update: Callable[[], Metrics], updates: int, optimisers: list[Soap], learning_rate: float
    ) -> None:
        captured, before = Captured(update, self.reward.scale.device), self.curves[-1][0] if self.curves else 0
        for done in track(range(updates), label, updates):
            for optimiser in optimisers:
                # Falling to zero over the second half, so that the last weights are not a noisy draw.
                optimiser.learning_rate.fill_(learning_rate * min(1, 2 * (1 - done / updates)))
            metrics = captured()
            for optimiser in optimisers:
                optimiser.refresh(done + 1)
            if (done + 1) % _LOG_EVERY == 0 or done + 1 == updates:
                self.curves.append((before + done + 1, {name: value.clone() for name, value in metrics.items()}))
