"""Reward heads and task policies for M rewards, trained as one batch on a frozen world model."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from planners.actor_critic import ActorCritic
from planners.real_values import RealSteps, RealValueActorCritic
from planners.reward_head import RewardHead
from planners.reward_streams import TaskReward
from worldmodel.adaptation.dataset import LatentDataset, sample_indices
from worldmodel.core.model_learner import Metrics
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.config import AdaptSettings
from worldmodel.training.phases import Phase, Update

_REAL_STATES_PER_START, _CRITIC_UPDATES = 3, 2
Weighted = Callable[[], tuple[LatentDataset, Tensor]]
"""Gives a dataset, and each member's weights [M, N] for sampling its rows."""


class TaskPolicy(nn.Module):
    """Every tensor in its state has the member as its first axis, so one reward's policy is a slice."""

    def __init__(self, model: WorldModel, settings: AdaptSettings, members: int = 1) -> None:
        super().__init__()
        self.settings = settings
        self._heads = [head := RewardHead(model, settings.actor.units, members)]  # its weights are the policy's
        self.policy = (
            RealValueActorCritic(model, head, settings.actor, members)
            if settings.values == "real"
            else ActorCritic(model, [TaskReward(head)], settings.actor, members)
        )

    @classmethod
    def stored(cls, model: WorldModel, settings: AdaptSettings, weights: dict[str, Tensor]) -> "TaskPolicy":
        """One reward's policy, with these weights. The CPU's random state stays as it is."""
        with torch.random.fork_rng(devices=[]):
            task = cls(model, settings)
        task.load_state_dict(weights)
        return task

    @property
    def reward(self) -> RewardHead:
        return self._heads[0]

    def member_state(self, member: int) -> dict[str, Tensor]:
        return {name: tensor[member : member + 1] for name, tensor in self.state_dict().items()}

    def reward_phase(self, data: Weighted, updates: int) -> Phase:
        def prepare() -> Update:
            dataset, weights = data()
            cumulative = weights.cumsum(1)

            def update() -> Metrics:
                rows = sample_indices(cumulative, self.settings.reward_batch)
                return {"reward/loss": self.reward.fit(dataset.states(rows), dataset.rewards.gather(1, rows))}

            return update

        return Phase("Fitting the reward", updates, prepare, [self.reward.optimiser])

    def policy_phase(self, data: Weighted, updates: int) -> Phase:
        def prepare() -> Update:
            dataset, weights = data()
            cumulative = weights.cumsum(1)

            def update() -> Metrics:
                metrics, count = {}, self.settings.actor.starts
                if isinstance(self.policy, RealValueActorCritic):
                    count *= _REAL_STATES_PER_START
                    for _ in range(_CRITIC_UPDATES):
                        metrics = self.policy.fit_values(self._real_steps(dataset, sample_indices(cumulative, count)))
                rows = sample_indices(cumulative, count)
                return metrics | self.policy.improve(dataset.states(rows), dataset.terminal[rows])

            return update

        optimisers = [self.policy.actor_optimiser, self.policy.critic_optimiser]
        return Phase("Training the policy", updates, prepare, optimisers)

    def _real_steps(self, dataset: LatentDataset, rows: Tensor) -> RealSteps:
        pairs = torch.stack([rows, (rows + 1).clamp(max=len(dataset.latent) - 1)], 1)
        rewards = self.reward.to_unit_scale(dataset.rewards.gather(1, pairs.flatten(1))).view_as(pairs)
        joined = (dataset.episode[pairs[:, 1]] == dataset.episode[rows]) & (pairs[:, 1] > rows)
        return RealSteps(dataset.states(pairs), rewards, dataset.terminal[pairs], joined)

    @torch.no_grad()
    def reward_error(self, dataset: LatentDataset, rows: Tensor) -> Tensor:
        """Each head's root-mean-square error [M] on `rows`, in the reward's own units."""
        parts = (dataset.states(part).expand(self.policy.members, -1, -1) for part in rows.split(8192))
        predicted = torch.cat([self.reward.predict(part) for part in parts], 1)
        return (predicted - dataset.rewards[:, rows]).square().mean(1).sqrt()
