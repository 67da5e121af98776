"""Sources of reward for the actor-critic in imagination."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from planners.bonus import Bonus
from planners.features import Features
from planners.objectives.base import Objective, Transitions
from planners.reward_head import RewardHead
from worldmodel.model.learner import Metrics, Replayed
from worldmodel.model.world import WorldModel

_LATENT_SAMPLES, _HEAD_SAMPLES = 64, 256


class Stream(nn.Module, ABC):
    """Each has a critic of its own. Without a discount of its own it takes the actor's."""

    on_device, crosses_ends = True, False

    def __init__(self, weight: float, discount: float | None = None) -> None:
        super().__init__()
        self.weight, self.discount = weight, discount

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        """As `Planner.watch`."""

    @abstractmethod
    def learn(self, replayed: Replayed) -> Metrics: ...

    @abstractmethod
    def score(self, imagined: Transitions) -> Tensor:
        """Rewards [M, ...] of about unit scale, differentiable in the states and the actions."""


class LatentBonus(Stream):
    """An objective that scores imagined transitions itself, and so seeks what it expects to be new."""

    def __init__(self, model: WorldModel, objective: Objective, weight: float) -> None:
        super().__init__(weight)
        self.bonus, self.crosses_ends = Bonus(objective, model.device), objective.crosses_ends

    def learn(self, replayed: Replayed) -> Metrics:
        rows = real_transitions(replayed, _LATENT_SAMPLES)
        return self.bonus.learn(transitions_at(rows, replayed.latent, replayed.batch.action))[1]

    def score(self, imagined: Transitions) -> Tensor:
        return self.bonus.scaled(self.bonus.objective.score(imagined))


class TaskReward(Stream):
    """A reward that a head predicts from the state that it arrives with."""

    def __init__(self, head: RewardHead, weight: float = 1, discount: float | None = None) -> None:
        super().__init__(weight, discount)
        self.head = head

    def learn(self, replayed: Replayed) -> Metrics:
        """Follow the environment's own reward while exploring, scaled by the largest so far."""
        rows = real_transitions(replayed, _HEAD_SAMPLES)
        rewards = replayed.batch.reward[1:].flatten()[rows]
        self.head.scale.clamp_(min=rewards.abs().max())
        return {"reward/loss": self._fit(replayed, rows, rewards)}

    def score(self, imagined: Transitions) -> Tensor:
        return self.head.forward(imagined.next_state)

    def _fit(self, replayed: Replayed, rows: Tensor, rewards: Tensor) -> Tensor:
        return self.head.fit(replayed.latent[1:].flatten(0, 1)[rows].unsqueeze(0), rewards.unsqueeze(0)).mean()


class ObservedBonus(TaskReward):
    """An objective on observations. The head learns its scores of freshly replayed transitions."""

    on_device = False

    def __init__(self, head: RewardHead, objective: Objective, features: Features, weight: float) -> None:
        super().__init__(head, weight)
        head.scale.fill_(1)
        self.features = features.to(head.scale.device)
        self.bonus, self.crosses_ends = Bonus(objective, head.scale.device), objective.crosses_ends

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        self.features.track(fresh.next_state)
        self.bonus.objective.watch(self._read(fresh), first)

    def learn(self, replayed: Replayed) -> Metrics:
        rows = real_transitions(replayed, _HEAD_SAMPLES)
        observed = transitions_at(rows, replayed.batch.observation, replayed.batch.action)
        scores, metrics = self.bonus.learn(self._read(observed))
        return metrics | {"bonus/head_loss": self._fit(replayed, rows, scores)}

    def _read(self, observed: Transitions) -> Transitions:
        read = self.features.shrink if self.bonus.objective.reads == "observation" else self.features
        return Transitions(read(observed.state), observed.action, read(observed.next_state))


def real_transitions(replayed: Replayed, count: int) -> Tensor:
    """Draws from a batch's pairs of neighbouring rows, leaving out those that span two episodes."""
    return torch.multinomial(1 + 1e-9 - replayed.batch.first[1:].flatten(), count, replacement=True)


def transitions_at(rows: Tensor, states: Tensor, actions: Tensor) -> Transitions:
    return Transitions(*(part.flatten(0, 1)[rows] for part in (states[:-1], actions[1:], states[1:])))
