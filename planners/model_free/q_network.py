"""Action values from a trunk and its heads, with fixed priors or with noisy weights."""

import torch
from torch import Tensor, nn

_INITIAL_NOISE = 0.5


class NoisyLinear(nn.Linear):
    """w = μ + σ ⊙ f(ε_out) f(ε_in)ᵀ, with f(x) = sign(x) √|x| and a learned σ (Fortunato et al. 2018)."""

    noise_in: Tensor
    noise_out: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight_deviation = nn.Parameter(torch.full((outputs, inputs), _INITIAL_NOISE / inputs**0.5))
        self.bias_deviation = nn.Parameter(torch.full((outputs,), _INITIAL_NOISE / inputs**0.5))
        self.register_buffer("noise_in", torch.zeros(inputs), persistent=False)
        self.register_buffer("noise_out", torch.zeros(outputs), persistent=False)

    def redraw(self) -> None:
        for noise in (self.noise_in, self.noise_out):
            noise.normal_()
            noise.copy_(noise.sign() * noise.abs().sqrt())

    def forward(self, input: Tensor) -> Tensor:
        noise = nn.functional.linear(input * self.noise_in, self.weight_deviation, self.bias_deviation)
        return super().forward(input) + noise * self.noise_out


class QNetwork(nn.Module):
    """Features [N, F] to values [N, heads, streams, A].

    `sparse` features, such as a one-hot state, get weights of unit size, which keeps the states' values apart.
    """

    def __init__(
        self, inputs: int, units: int, shape: tuple[int, int, int], prior: float, noisy: bool, sparse: bool
    ) -> None:
        super().__init__()
        self._shape, self._prior_scale = shape, prior
        outputs, layer = shape[0] * shape[1] * shape[2], NoisyLinear if noisy else nn.Linear
        self.first = _with_gain(nn.Linear(inputs, units), inputs**0.5 if sparse else 1)
        self.second, self.heads = _with_gain(layer(units, units), 0.6), _with_gain(layer(units, outputs), 0.6)
        self.prior = None
        if prior:
            first, last = _with_gain(nn.Linear(inputs, units), inputs**0.5), _with_gain(nn.Linear(units, outputs), 1)
            self.prior = nn.Sequential(first, nn.Tanh(), last).requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        values: Tensor = self.heads(self.second(self.first(features).relu()).relu())
        if prior := self.prior:
            values = values.add(prior(features), alpha=self._prior_scale)
        return values.view(-1, *self._shape)

    def redraw(self) -> None:
        for layer in (self.second, self.heads):
            if isinstance(layer, NoisyLinear):
                layer.redraw()


def _with_gain(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.normal_(layer.weight, std=gain / layer.in_features**0.5)
    nn.init.zeros_(layer.bias)
    return layer
