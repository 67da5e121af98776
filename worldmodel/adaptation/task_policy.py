"""Reward heads and task policies for M rewards, trained as one batch on a frozen world model."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.actor_critic import ActorCritic
from planners.real_values import RealSteps, RealValueActorCritic
from planners.reward_head import Constraint, RewardHead
from planners.reward_streams import Avoidance, RewardStream, TaskReward
from worldmodel.adaptation.dataset import LatentDataset, sample_indices
from worldmodel.adaptation.rest import STARTS, resting_level
from worldmodel.adaptation.trust import real_misses
from worldmodel.core.model_learner import Metrics
from worldmodel.core.world_model import WorldModel
from worldmodel.runs.config import AdaptSettings
from worldmodel.training.phases import Phase, Update

_REAL_STATES_PER_START, _CRITIC_UPDATES, _BEST_ONE_IN = 3, 2, 1000
_CARRIED = "policy.carried."
Weighted = Callable[[], tuple[LatentDataset, Tensor]]
"""Gives a dataset, and each member's weights [M, N] for sampling its rows."""


class TaskShape(NamedTuple):
    """What a task adds to a policy's networks. One with goals or a constraint has one member."""

    goal_size: int = 0
    avoids: bool = False
    endings: bool = False
    """Whether episodes terminate."""

    @classmethod
    def of(cls, dataset: LatentDataset) -> "TaskShape":
        goal_size = dataset.goals.pool.shape[1] if dataset.goals else 0
        return cls(goal_size, dataset.violated is not None, bool(dataset.terminal.any()))


class TaskPolicy(nn.Module):
    """Every tensor in its state has the member as its first axis, so one reward's policy is a slice."""

    goal_mean: Tensor
    goal_std: Tensor

    def __init__(
        self, model: WorldModel, settings: AdaptSettings, members: int = 1, shape: TaskShape | None = None
    ) -> None:
        super().__init__()
        self.settings, self.shape = settings, (shape := shape or TaskShape())
        actor, size = settings.actor, shape.goal_size
        head = RewardHead(model, actor.units, members, size, shape.endings)
        constraint = Constraint(model, actor.units, size) if shape.avoids else None
        self._heads, self._model = (head, constraint), (model,)  # in tuples, their weights are not counted here
        streams: list[RewardStream] = [TaskReward(head), *([Avoidance(constraint)] if constraint else [])]
        self.policy = (
            RealValueActorCritic(model, head, actor, members, size, constraint)
            if settings.values == "real"
            else ActorCritic(model, streams, actor, members, size)
        )
        if size:
            self.register_buffer("goal_mean", torch.zeros(1, size, device=model.device))
            self.register_buffer("goal_std", torch.ones(1, size, device=model.device))

    @classmethod
    def stored(
        cls, model: WorldModel, settings: AdaptSettings, shape: TaskShape, weights: dict[str, Tensor]
    ) -> "TaskPolicy":
        """One reward's policy, with these weights. The CPU's random state stays as it is."""
        with torch.random.fork_rng(devices=[]):
            task = cls(model, settings, shape=shape)
        task.load_state_dict(weights | {name: x for name, x in task.state_dict().items() if _CARRIED in name})
        return task

    @property
    def reward(self) -> RewardHead:
        return self._heads[0]

    @property
    def constraint(self) -> Constraint | None:
        return self._heads[1]

    def context(self, goal: Tensor | None) -> Tensor | None:
        """Goals [..., G] as the networks read them."""
        return None if goal is None else (goal - self.goal_mean) / self.goal_std

    def gain(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        """What the policy seeks from arriving in a state: its reward, less the price of a violation."""
        reward = self.reward.forward(latent, context)
        return reward + self.constraint.price * self.constraint.forward(latent, context) if self.constraint else reward

    def calibrate(self, dataset: LatentDataset, may_end: list[bool]) -> None:
        self.reward.calibrate(dataset.rewards, dataset.offsets(may_end))
        if dataset.goals:
            std, mean = torch.std_mean(dataset.goals.pool, 0, correction=0)
            self.goal_mean.copy_(mean)
            # A value that hardly varies, such as a height on a table, is not blown up.
            self.goal_std.copy_(std.clamp(min=0.05 * std.max().item() or 1))

    def member_state(self, member: int) -> dict[str, Tensor]:
        """Without the rollouts that only its training goes on from."""
        return {name: each[member : member + 1] for name, each in self.state_dict().items() if _CARRIED not in name}

    def reward_phase(self, data: Weighted, updates: int) -> Phase:
        def prepare() -> Update:
            dataset, weights = data()
            cumulative = weights.cumsum(1)

            def update() -> Metrics:
                rows = sample_indices(cumulative, self.settings.reward_batch)
                (goals, rewards, violated), latent = dataset.labels_at(rows), dataset.states(rows)
                metrics = {"reward/loss": self.reward.fit(latent, rewards, self.context(goals), dataset.terminal[rows])}
                if self.constraint and violated is not None:
                    metrics["constraint/loss"] = self.constraint.fit(latent, violated, self.context(goals))
                return metrics

            return update

        return Phase("Fitting the reward", updates, prepare, [head.optimiser for head in self._heads if head])

    def policy_phase(self, data: Weighted, updates: int) -> Phase:
        def prepare() -> Update:
            dataset, weights = data()
            cumulative = weights.cumsum(1)
            if self.settings.misses and not self._model[0].observes_state:
                self.policy.misses = self.settings.misses * real_misses(self._model[0], dataset)
            if self.settings.actor.rest and self.policy.actor.actions.continuous:
                self.policy.rests_above.copy_(self._resting_level(dataset))

            def update() -> Metrics:
                metrics, count = {}, self.settings.actor.starts
                if isinstance(self.policy, RealValueActorCritic):
                    count *= _REAL_STATES_PER_START
                    for _ in range(_CRITIC_UPDATES):
                        metrics = self.policy.fit_values(*self._real_steps(dataset, sample_indices(cumulative, count)))
                rows = sample_indices(cumulative, count)
                context = self.context(dataset.goals_from(rows))
                return metrics | self.policy.improve(dataset.states(rows), dataset.terminal[rows], context)

            return update

        optimisers = [self.policy.actor_optimiser, self.policy.critic_optimiser]
        return Phase("Training the policy", updates, prepare, optimisers)

    def _resting_level(self, dataset: LatentDataset) -> Tensor:
        rewards = self.reward.to_unit_scale(dataset.goals.rewards[-1:] if dataset.goals else dataset.rewards)
        best = rewards.topk(rewards.shape[1] // _BEST_ONE_IN + 1)
        rows = best.indices[:, torch.linspace(0, best.indices.shape[1] - 1, STARTS).long()]
        context = self.context(dataset.goals.labelled[-1, rows] if dataset.goals else None)
        mean = self.reward.to_unit_scale(dataset.rewards.mean(1, keepdim=True))[:, 0]
        return resting_level(self._model[0], self.reward, dataset.states(rows), context, best.values[:, 0], mean)

    def _real_steps(self, dataset: LatentDataset, rows: Tensor) -> tuple[RealSteps, Tensor | None]:
        """A real step has labels for few goals, so with goals the heads give its rewards."""
        pairs = torch.stack([rows, (rows + 1).clamp(max=len(dataset.latent) - 1)], 1)
        latent, terminal, context = (
            dataset.states(pairs),
            dataset.terminal[pairs],
            self.context(dataset.goals_from(rows)),
        )
        joined = (dataset.episode[pairs[:, 1]] == dataset.episode[rows]) & (pairs[:, 1] > rows)
        of_pairs = None if context is None else context[:, None]
        if context is None:
            rewards = [self.reward.to_unit_scale(dataset.rewards.gather(1, pairs.flatten(1))).view_as(pairs)]
        else:
            rewards = [self.reward(latent, of_pairs, terminal)]
        rewards += [self.constraint(latent, of_pairs)] if self.constraint else []
        return RealSteps(latent, torch.stack(rewards), terminal, joined), context

    @torch.no_grad()
    def reward_error(self, dataset: LatentDataset, rows: Tensor) -> Tensor:
        """Each head's root-mean-square error [M] on `rows`, in the reward's own units."""

        def predict(part: Tensor) -> Tensor:
            context = self.context(dataset.goals.labelled[0, part] if dataset.goals else None)
            latent = dataset.states(part).expand(self.policy.members, -1, -1)
            return self.reward.predict(latent, context, dataset.terminal[part])

        predicted = torch.cat([predict(part) for part in rows.split(8192)], 1)
        return (predicted - dataset.rewards[:, rows]).square().mean(1).sqrt()
