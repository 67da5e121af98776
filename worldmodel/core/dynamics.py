"""What the world model, and through it every planner, asks of a latent dynamics model."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from worldmodel.core.nn.distributions import Gaussian


class Dynamics(nn.Module, ABC):
    """A latent state is one vector [..., F]: an afterstate, and then z.

    Noise is standard normal, [..., noise_size]. Without it, z is its mode.
    """

    latent_size: int
    noise_size: int
    afterstate_size: int

    @abstractmethod
    def observe(
        self, latent: Tensor, action: Tensor, embedding: Tensor, first: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Gaussian]:
        """The next latent state given its embedding, and the posterior that it came from. `first` forgets the past."""

    @abstractmethod
    def imagine_step(self, latent: Tensor, action: Tensor, noise: Tensor | None = None) -> Tensor:
        """The next latent state, unobserved."""

    @abstractmethod
    def afterstate(self, latent: Tensor, action: Tensor) -> Tensor:
        """The part of the next latent state that this state and action settle, whatever is observed next."""

    def afterstate_of(self, latent: Tensor) -> Tensor:
        """That part of a state: the afterstate of the action that led into it."""
        return torch.split(latent, [self.afterstate_size, self.noise_size], -1)[0]  # a slice's gradient is slower

    def stochastic_of(self, latent: Tensor) -> Tensor:
        """The rest of it, z."""
        return torch.split(latent, [self.afterstate_size, self.noise_size], -1)[1]

    @abstractmethod
    def prior(self, latent: Tensor) -> tuple[Tensor, Gaussian]:
        """What was predicted of this state before it was observed: the most likely state, and the prior."""

    def noise_of(self, latent: Tensor) -> Tensor:
        """The noise with which `imagine_step` would have arrived in this state."""
        prior = self.prior(latent)[1]
        return (self.stochastic_of(latent) - prior.mean) / prior.std

    @abstractmethod
    def expected_noise(self, latent: Tensor) -> Tensor:
        """How uncertain the step into this state was, [...]."""
