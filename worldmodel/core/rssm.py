"""The recurrent state-space model. A latent state is h and z, concatenated."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from worldmodel.core.dynamics import Dynamics
from worldmodel.core.nn.activations import sigmoid, tanh
from worldmodel.core.nn.distributions import Gaussian
from worldmodel.core.nn.layers import MLP, Linear

_MIN_STD = 0.03


CellName = Literal["deep", "gru"]


class RSSM(Dynamics):
    def __init__(
        self, recurrent: int, stochastic: int, embedding: int, action: int, units: int, layers: int, cell: CellName
    ) -> None:
        super().__init__()
        self.afterstate_size, self.noise_size, self.latent_size = recurrent, stochastic, recurrent + stochastic
        self.hidden_gates = Linear(recurrent, 3 * recurrent, precise=False) if cell == "gru" else None
        inputs, gates = (stochastic + action, 3) if self.hidden_gates else (self.latent_size + action, 2)
        self.cell = MLP(inputs, units, layers, gates * recurrent)
        self.cell.output.precise = False  # the widest product, and only gates read it
        self.prior_head = Linear(recurrent, 2 * stochastic)
        self.posterior_head = Linear(recurrent + embedding, 2 * stochastic)

    def observe(
        self, latent: Tensor, action: Tensor, embedding: Tensor, first: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Gaussian]:
        """z[t] ~ q(z[t] | h[t], e[t])."""
        keep = 1 - first.unsqueeze(-1)
        h = self.afterstate(latent * keep, action * keep)
        posterior = _gaussian(self.posterior_head(torch.cat([h, embedding], -1)))
        return _state(h, posterior, noise), posterior

    def imagine_step(self, latent: Tensor, action: Tensor, noise: Tensor | None = None) -> Tensor:
        """z[t] ~ p(z[t] | h[t])."""
        h = self.afterstate(latent, action)
        return _state(h, _gaussian(self.prior_head(h)), noise)

    def prior(self, latent: Tensor) -> tuple[Tensor, Gaussian]:
        h = self.afterstate_of(latent)
        prior = _gaussian(self.prior_head(h))
        return _state(h, prior, None), prior

    def expected_noise(self, latent: Tensor) -> Tensor:
        """The prior's mean standard deviation."""
        return _gaussian(self.prior_head(self.afterstate_of(latent))).std.mean(-1)

    def afterstate(self, latent: Tensor, action: Tensor) -> Tensor:
        """h[t+1] = f(h[t], z[t], a[t]): a GRU, or a gated update whose candidate comes from a deep network."""
        if self.hidden_gates:
            h, z = latent.split([self.afterstate_size, self.noise_size], -1)
            x, u = self.cell(torch.cat([z, action], -1)).chunk(3, -1), self.hidden_gates(h).chunk(3, -1)
            candidate, gate = x[0] + sigmoid(x[1] + u[1]) * u[0], x[2] + u[2]
        else:
            candidate, gate = self.cell(torch.cat([latent, action], -1)).chunk(2, -1)
        return torch.lerp(self.afterstate_of(latent), tanh(candidate), sigmoid(gate))


def _state(h: Tensor, z: Gaussian, noise: Tensor | None) -> Tensor:
    return torch.cat([h, z.mean if noise is None else z.sample(noise)], -1)


def _gaussian(outputs: Tensor) -> Gaussian:
    mean, raw = outputs.chunk(2, -1)
    return Gaussian(mean, functional.softplus(raw - 1) + _MIN_STD)
