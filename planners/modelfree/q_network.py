"""Action values from a trunk and its heads, with fixed priors or with noisy weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldmodel.nn.layers import Linear

_INITIAL_NOISE = 0.5


class NoisyLinear(Linear):
    """w = μ + σ ⊙ f(ε_in) f(ε_out)ᵀ, with f(x) = sign(x) √|x| and a learned σ (Fortunato et al. 2018)."""

    noise_in: Tensor
    noise_out: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_deviation = nn.Parameter(torch.full((inputs, outputs), _INITIAL_NOISE / inputs**0.5))
        self.bias_deviation = nn.Parameter(torch.full((outputs,), _INITIAL_NOISE / inputs**0.5))
        self.register_buffer("noise_in", torch.zeros(inputs), persistent=False)
        self.register_buffer("noise_out", torch.zeros(outputs), persistent=False)

    def redraw(self) -> None:
        for noise in (self.noise_in, self.noise_out):
            noise.normal_()
            noise.copy_(noise.sign() * noise.abs().sqrt())

    def forward(self, x: Tensor, shared: bool = False) -> Tensor:
        return super().forward(x) + ((x * self.noise_in) @ self.weight_deviation + self.bias_deviation) * self.noise_out


class QNetwork(nn.Module):
    """Features [N, F] to values [N, heads, streams, A]."""

    def __init__(self, inputs: int, units: int, shape: tuple[int, int, int], prior: float, noisy: bool) -> None:
        super().__init__()
        self._shape, self._prior_scale = shape, prior
        outputs, layer = shape[0] * shape[1] * shape[2], NoisyLinear if noisy else Linear
        self.layers = nn.ModuleList([Linear(inputs, units, gain=1), layer(units, units), layer(units, outputs)])
        self.prior = None
        if prior:
            # So that a one-hot state, like a standardised one, gives values of about unit size.
            first, last = Linear(inputs, units, gain=inputs**0.5), Linear(units, outputs, gain=1)
            self.prior = nn.Sequential(first, nn.Tanh(), last).requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        first, second, heads = self.layers
        values: Tensor = heads(functional.relu(second(functional.relu(first(features)))))
        if self.prior:
            values = values + self._prior_scale * self.prior(features)
        return values.view(-1, *self._shape)

    def redraw(self) -> None:
        for layer in self.layers:
            if isinstance(layer, NoisyLinear):
                layer.redraw()
