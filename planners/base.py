"""The interface of a planner that acts from a world model's state."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from planners.objectives.base import Transitions
from worldmodel.model.learner import Metrics, Replayed


class Planner(nn.Module, ABC):
    """Acts from an explicit state, and may learn. Actions are flat."""

    on_device = True
    """Whether `learn` keeps to the rules of a captured graph, and all its state can be averaged between ranks."""

    def initial_memory(self, latent: Tensor) -> Tensor:
        """What the planner carries from one action to the next, [N, ...]. Zeros start an episode."""
        return latent.new_zeros(len(latent), 0)

    @abstractmethod
    def act(self, latent: Tensor, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions [N, A] for latent states [N, F], and the next memory."""

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        """See each environment's newest transition of flat observations, once. `first` [N] marks an episode's first."""

    def learn(self, replayed: Replayed) -> Metrics:
        return {}
