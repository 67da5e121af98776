"""Dynamics for observations that hold the whole state. Nothing is encoded, and a network predicts their change.

A state is the last action, the observation that was predicted from it, and the observation itself, concatenated.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldmodel.core.dynamics import Dynamics
from worldmodel.core.nn.distributions import Gaussian
from worldmodel.core.nn.layers import MLP

_LEAST_MISS, _LEAST_NOISE = 0.01, 0.1
"""In typical changes."""


class ResidualDynamics(Dynamics):
    """What does not move stays exactly where it is, which a latent state only approximates."""

    square_change: Tensor
    """Each standardised value's mean squared change in one action. The learner keeps it."""

    def __init__(self, observation: int, action: int, units: int, layers: int) -> None:
        super().__init__()
        self.afterstate_size, self.noise_size = action + observation, observation
        self.latent_size, self._action_size = action + 2 * observation, action
        self.change = MLP(observation + action, units, layers, observation, output_gain=0.1)
        self.miss = MLP(self.afterstate_size, max(units // 4, 16), 1, observation)
        self.register_buffer("square_change", torch.ones(observation))

    @property
    def typical_change(self) -> Tensor:
        return self.square_change.sqrt()

    def observe(
        self, latent: Tensor, action: Tensor, embedding: Tensor, first: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Gaussian]:
        """The embedding is the standardised observation, and it is taken as exact."""
        unprompted = functional.pad(embedding, (self._action_size, 0))
        afterstate = torch.where(first.unsqueeze(-1) > 0, unprompted, self.afterstate(latent, action))
        return torch.cat([afterstate, embedding], -1), Gaussian(embedding, torch.zeros_like(embedding))

    def imagine_step(self, latent: Tensor, action: Tensor, noise: Tensor | None = None) -> Tensor:
        afterstate = self.afterstate(latent, action)
        seen = self._predicted(afterstate) if noise is None else self._prior(afterstate).sample(noise)
        return torch.cat([afterstate, seen], -1)

    def prior(self, latent: Tensor) -> tuple[Tensor, Gaussian]:
        prior = self._prior(afterstate := self.afterstate_of(latent))
        return torch.cat([afterstate, prior.mean], -1), prior

    def expected_noise(self, latent: Tensor) -> Tensor:
        return _LEAST_NOISE + self._miss(self.afterstate_of(latent)).mean(-1)

    def afterstate(self, latent: Tensor, action: Tensor) -> Tensor:
        seen = self.stochastic_of(latent)
        return torch.cat([action, seen + self.typical_change * self.change(torch.cat([seen, action], -1))], -1)

    def _predicted(self, afterstate: Tensor) -> Tensor:
        return torch.split(afterstate, [self._action_size, self.noise_size], -1)[1]

    def _miss(self, afterstate: Tensor) -> Tensor:
        return functional.softplus(self.miss(afterstate) - 1) + _LEAST_MISS

    def _prior(self, afterstate: Tensor) -> Gaussian:
        return Gaussian(self._predicted(afterstate), self.typical_change * self._miss(afterstate.detach()))


class LastValues(nn.Module):
    """The decoder of such states."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def forward(self, latent: Tensor) -> Tensor:
        return latent[..., -self._count :]
