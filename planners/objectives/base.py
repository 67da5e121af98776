"""The interface of an objective."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor, nn

from worldmodel.model.learner import Metrics, Replayed


class Transitions(NamedTuple):
    """Real or imagined, [M, ..., F or A]."""

    latent: Tensor
    action: Tensor
    next_latent: Tensor


class Objective(nn.Module, ABC):
    """Learns from replayed batches, and scores transitions.

    Both run inside the compiled and captured update, so neither may read a tensor's value on the host.
    """

    def learn(self, replayed: Replayed) -> Metrics:
        return {}

    @abstractmethod
    def score(self, transitions: Transitions) -> Tensor:
        """Rewards [M, ...] of about unit scale, differentiable in the states and the actions."""
