"""The recurrent state-space model. A latent state is h and z, concatenated."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.distributions import Gaussian
from worldmodel.core.nn.layers import MLP, Linear

_MIN_STD = 0.03


class RSSM(nn.Module):
    def __init__(self, recurrent: int, stochastic: int, embedding: int, action: int, units: int, layers: int) -> None:
        super().__init__()
        self.recurrent, self.stochastic = recurrent, stochastic
        self.cell = MLP(recurrent + stochastic + action, units, layers, 2 * recurrent)
        self.cell.output.precise = False  # the widest product, and only gates read it
        self.prior_head = Linear(recurrent, 2 * stochastic)
        self.posterior_head = Linear(recurrent + embedding, 2 * stochastic)

    def recur(self, latent: Tensor, action: Tensor) -> Tensor:
        """h[t+1] = f(h[t], z[t], a[t]): a gated update whose candidate comes from a deep network."""
        candidate, gate = self.cell(torch.cat([latent, action], -1)).chunk(2, -1)
        return torch.lerp(latent[..., : self.recurrent], torch.tanh(candidate), torch.sigmoid(gate))

    def prior(self, h: Tensor) -> Gaussian:
        """p(z[t] | h[t])."""
        return _gaussian(self.prior_head(h))

    def expected_noise(self, latent: Tensor) -> Tensor:
        """The mean deviation of the prior that this state's z was drawn from."""
        return self.prior(latent[..., : self.recurrent]).std.mean(-1)

    def posterior(self, h: Tensor, embedding: Tensor) -> Gaussian:
        """q(z[t] | h[t], e[t])."""
        return _gaussian(self.posterior_head(torch.cat([h, embedding], -1)))

    def predict(self, latent: Tensor, action: Tensor, noise: Tensor | None = None) -> Tensor:
        """The next latent state, unobserved. Without `noise`, the most likely one."""
        h = self.recur(latent, action)
        prior = self.prior(h)
        return torch.cat([h, prior.mean if noise is None else prior.sample(noise)], -1)

    @compiled
    def observe(
        self, latent: Tensor, action: Tensor, embedding: Tensor, first: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Gaussian]:
        """The next latent state given its embedding, and z's posterior. `first` forgets the past."""
        keep = 1 - first.unsqueeze(-1)
        h = self.recur(latent * keep, action * keep)
        posterior = self.posterior(h, embedding)
        return torch.cat([h, posterior.mean if noise is None else posterior.sample(noise)], -1), posterior


def _gaussian(outputs: Tensor) -> Gaussian:
    mean, raw = outputs.chunk(2, -1)
    return Gaussian(mean, functional.softplus(raw - 1) + _MIN_STD)
