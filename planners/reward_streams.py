"""Sources of reward for the actor-critic in imagination."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from planners.objectives.base import Objective, Transitions
from planners.objectives.bonus import Bonus, RecentScores
from planners.objectives.features import Features
from planners.reward_head import Constraint, RewardHead
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.world_model import WorldModel

_LATENT_SAMPLES, _HEAD_SAMPLES = 64, 256


class RewardStream(nn.Module, ABC):
    """A weighted reward with a critic of its own. Without a discount of its own it takes the actor's."""

    capturable, compilable, non_episodic = True, True, False

    def __init__(self, name: str, weight: float = 1, discount: float | None = None) -> None:
        super().__init__()
        self.name, self.weight, self.discount = name, weight, discount

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        """As `Planner.watch`."""

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return {}

    def follow(self, imagined: Transitions, context: Tensor | None) -> Metrics:
        """See the rollouts that the actor has just learned from."""
        return {}

    def value_of(self, output: Tensor) -> Tensor:
        """What an output of its critic stands for."""
        return output

    def weighted(self, values: Tensor) -> Tensor:
        return self.weight * values

    @abstractmethod
    def score(self, imagined: Transitions, context: Tensor | None = None) -> Tensor:
        """Rewards [M, ...] of about unit scale, differentiable in the states and the actions."""


class TaskReward(RewardStream):
    """A reward that a head predicts from the state that it arrives with."""

    def __init__(self, head: RewardHead, weight: float = 1, discount: float | None = None) -> None:
        super().__init__("task", weight, discount)
        self.head = head

    def learn(self, encoded: EncodedBatch) -> Metrics:
        """Follow the environment's own reward while exploring, scaled by the largest so far."""
        rows = _real_rows(encoded, _HEAD_SAMPLES)
        rewards = encoded.batch.reward[1:].flatten()[rows]
        self.head.scale.clamp_(min=rewards.abs().max())
        latent = encoded.latent[1:].flatten(0, 1)[rows]
        return {"reward/loss": self.head.fit(latent[None], rewards[None]).mean()}

    def score(self, imagined: Transitions, context: Tensor | None = None) -> Tensor:
        return self.head.forward(imagined.next_state, context)


class Toward(TaskReward):
    """A reward that steers exploring, scaled to the range seen. It is NaN in rows whose episodes have yet to end."""

    seen: Tensor

    def __init__(self, head: RewardHead, weight: float, discount: float) -> None:
        super().__init__(head, weight, discount)
        self.register_buffer("seen", torch.tensor([1e30, -1e30], device=head.scale.device))

    def learn(self, encoded: EncodedBatch) -> Metrics:
        rewards, (low, high) = encoded.batch.reward[1:].flatten(), self.seen
        known = rewards.isfinite() & (encoded.batch.first[1:].flatten() == 0)
        low.clamp_(max=torch.where(known, rewards, low).amin())
        high.clamp_(min=torch.where(known, rewards, high).amax())
        self.head.offset.copy_(low)
        self.head.scale.copy_((high - low).clamp(min=1e-30))
        rows = torch.multinomial(known + 1e-9, _HEAD_SAMPLES, replacement=True)
        latent, labels = encoded.latent[1:].flatten(0, 1)[rows], torch.where(known, rewards, low)[rows]
        return {"reward/loss": self.head.fit(latent[None], labels[None]).mean()}


class Avoidance(RewardStream):
    """A constraint, whose weight is its price."""

    def __init__(self, constraint: Constraint) -> None:
        super().__init__("avoid")
        self.constraint = constraint

    def follow(self, imagined: Transitions, context: Tensor | None) -> Metrics:
        return self.constraint.reprice(imagined.next_state, context)

    def value_of(self, output: Tensor) -> Tensor:
        """It is flat where there is no risk, so the price magnifies no error there."""
        return -torch.sigmoid(4 * output - 4)

    def weighted(self, values: Tensor) -> Tensor:
        return self.constraint.price * values

    def score(self, imagined: Transitions, context: Tensor | None = None) -> Tensor:
        return self.constraint.forward(imagined.next_state, context)


class IntrinsicReward(RewardStream):
    """An objective's scores.

    One that reads latent states scores imagined transitions itself, and so seeks what it expects to be new.
    Imagination has no observations and no episode so far, so for any other objective a head learns the scores of real
    transitions: of replayed ones, or for an episodic objective, of recent ones as they were scored when they happened.
    """

    def __init__(
        self, name: str, model: WorldModel, bonus: Bonus, features: Features | None, head: RewardHead | None
    ) -> None:
        super().__init__(name, bonus.weight, bonus.settings.discount)
        objective = bonus.objective
        self.bonus, self.features, self.head, self._perceive = bonus, features, head, model.perceive
        self.recent = RecentScores(model.latent_size).to(model.device) if objective.episodic else None
        self.non_episodic, self.capturable = objective.non_episodic, objective.capturable and not objective.episodic
        self.compilable = objective.capturable or head is not None
        self._watches = objective.episodic or type(objective).watch is not Objective.watch
        if head:
            head.scale.fill_(1)

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        if self.features:
            self.features.track(fresh.next_state)
        if not self._watches:
            return
        next_latent = self._perceive(latent, fresh.action, fresh.next_state, torch.zeros_like(first))
        seen = self._read(fresh, Transitions(latent.clone(), fresh.action, next_latent))
        if self.recent:  # at an episode's first transition, the objective still remembers the last episode
            self.recent.add(next_latent, self.bonus.objective.score(seen) * (1 - first))
        self.bonus.objective.watch(seen, first)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        rows, batch = _real_rows(encoded, _HEAD_SAMPLES if self.head else _LATENT_SAMPLES), encoded.batch
        latents = _transitions_at(rows, encoded.latent, batch.action)
        seen = self._read(_transitions_at(rows, batch.observation, batch.action), latents) if self.features else latents
        latent, scores = self.recent.sample(len(rows)) if self.recent else (latents.next_state, None)
        scaled, metrics = self.bonus.learn(seen, scores)
        if self.head:
            metrics["bonus/head_loss"] = self.head.fit(latent[None], scaled[None]).mean()
        return metrics

    def score(self, imagined: Transitions, context: Tensor | None = None) -> Tensor:
        if self.head:
            return self.head.forward(imagined.next_state)
        return self.bonus.scaled(self.bonus.objective.score(imagined))

    def _read(self, observed: Transitions, latents: Transitions) -> Transitions:
        if not self.features:
            return latents
        read = self.features.shrink if self.bonus.objective.reads == "observation" else self.features
        return Transitions(read(observed.state), observed.action, read(observed.next_state))


def named_metrics(parts: Mapping[str, Metrics]) -> Metrics:
    """Where several parts have a metric, each gets its part's name, and the first keeps the plain name too."""
    plain = {key: value for metrics in reversed(list(parts.values())) for key, value in metrics.items()}
    shared = {key for key in plain if sum(key in metrics for metrics in parts.values()) > 1}
    return plain | {
        f"{name}/{key}": metrics[key] for name, metrics in parts.items() for key in metrics if key in shared
    }


def _real_rows(encoded: EncodedBatch, count: int) -> Tensor:
    """Draws from a batch's pairs of neighbouring rows, leaving out those that span two episodes."""
    return torch.multinomial(1 + 1e-9 - encoded.batch.first[1:].flatten(), count, replacement=True)


def _transitions_at(rows: Tensor, states: Tensor, actions: Tensor) -> Transitions:
    return Transitions(*(part.flatten(0, 1)[rows] for part in (states[:-1], actions[1:], states[1:])))
