"""The interface of a planner."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from worldmodel.model.learner import Metrics, Replayed


class Planner(nn.Module, ABC):
    """Acts from an explicit state, and may learn. Actions are flat, in [-1, 1]."""

    def initial_memory(self, latent: Tensor) -> Tensor:
        """What the planner carries from one action to the next, [N, ...]. Zeros start an episode."""
        return latent.new_zeros(len(latent), 0)

    @abstractmethod
    def act(self, latent: Tensor, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions [N, A] for latent states [N, F], and the next memory."""

    def learn(self, replayed: Replayed) -> Metrics:
        return {}
