"""Sources of reward for the actor-critic in imagination."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from planners.objectives.base import Objective, Transitions
from planners.objectives.bonus import Bonus
from planners.objectives.features import Features
from planners.reward_head import RewardHead
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.world_model import WorldModel

_LATENT_SAMPLES, _HEAD_SAMPLES = 64, 256


class RewardStream(nn.Module, ABC):
    """Each has a critic of its own. Without a discount of its own it takes the actor's."""

    on_device, non_episodic = True, False

    def __init__(self, weight: float, discount: float | None = None) -> None:
        super().__init__()
        self.weight, self.discount = weight, discount

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        """As `Planner.watch`."""

    @abstractmethod
    def learn(self, encoded: EncodedBatch) -> Metrics: ...

    @abstractmethod
    def score(self, imagined: Transitions) -> Tensor:
        """Rewards [M, ...] of about unit scale, differentiable in the states and the actions."""


class LatentBonus(RewardStream):
    """An objective that scores imagined transitions itself, and so seeks what it expects to be new."""

    def __init__(self, model: WorldModel, objective: Objective, weight: float) -> None:
        super().__init__(weight)
        self.bonus, self.non_episodic = Bonus(objective, model.device), objective.non_episodic

    def learn(self, encoded: EncodedBatch) -> Metrics:
        rows = real_transitions(encoded, _LATENT_SAMPLES)
        return self.bonus.learn(transitions_at(rows, encoded.latent, encoded.batch.action))[1]

    def score(self, imagined: Transitions) -> Tensor:
        return self.bonus.scaled(self.bonus.objective.score(imagined))


class TaskReward(RewardStream):
    """A reward that a head predicts from the state that it arrives with."""

    def __init__(self, head: RewardHead, weight: float = 1, discount: float | None = None) -> None:
        super().__init__(weight, discount)
        self.head = head

    def learn(self, encoded: EncodedBatch) -> Metrics:
        """Follow the environment's own reward while exploring, scaled by the largest so far."""
        rows = real_transitions(encoded, _HEAD_SAMPLES)
        rewards = encoded.batch.reward[1:].flatten()[rows]
        self.head.scale.clamp_(min=rewards.abs().max())
        return {"reward/loss": self._fit(encoded, rows, rewards)}

    def score(self, imagined: Transitions) -> Tensor:
        return self.head.forward(imagined.next_state)

    def _fit(self, encoded: EncodedBatch, rows: Tensor, rewards: Tensor) -> Tensor:
        return self.head.fit(encoded.latent[1:].flatten(0, 1)[rows].unsqueeze(0), rewards.unsqueeze(0)).mean()


class ObservedBonus(TaskReward):
    """An objective on observations. The head learns its scores of freshly replayed transitions."""

    on_device = False

    def __init__(self, head: RewardHead, objective: Objective, features: Features, weight: float) -> None:
        super().__init__(head, weight)
        head.scale.fill_(1)
        self.features = features.to(head.scale.device)
        self.bonus, self.non_episodic = Bonus(objective, head.scale.device), objective.non_episodic

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        self.features.track(fresh.next_state)
        self.bonus.objective.watch(self._read(fresh), first)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        rows = real_transitions(encoded, _HEAD_SAMPLES)
        observed = transitions_at(rows, encoded.batch.observation, encoded.batch.action)
        scores, metrics = self.bonus.learn(self._read(observed))
        return metrics | {"bonus/head_loss": self._fit(encoded, rows, scores)}

    def _read(self, observed: Transitions) -> Transitions:
        read = self.features.shrink if self.bonus.objective.reads == "observation" else self.features
        return Transitions(read(observed.state), observed.action, read(observed.next_state))


def real_transitions(encoded: EncodedBatch, count: int) -> Tensor:
    """Draws from a batch's pairs of neighbouring rows, leaving out those that span two episodes."""
    return torch.multinomial(1 + 1e-9 - encoded.batch.first[1:].flatten(), count, replacement=True)


def transitions_at(rows: Tensor, states: Tensor, actions: Tensor) -> Transitions:
    return Transitions(*(part.flatten(0, 1)[rows] for part in (states[:-1], actions[1:], states[1:])))
