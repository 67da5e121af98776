"""Observations on one scale, whatever their units."""

import torch
from torch import Tensor, nn

_SLOWEST_RATE = 2e-3


class Standardiser(nn.Module):
    """x ↦ 2 asinh((x − μ) / 2σ): nearly linear for typical values, logarithmic for outliers."""

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, observation: Tensor) -> Tensor:
        return 2 * torch.asinh((observation - self.mean) / (2 * self._deviation()))

    def invert(self, standard: Tensor) -> Tensor:
        return self.mean + 2 * self._deviation() * torch.sinh(standard / 2)

    def track(self, observation: Tensor) -> None:
        """Move μ and σ towards this batch's: a plain average at first, then a moving one."""
        self.count += 1
        rate = self.count.reciprocal().clamp(min=_SLOWEST_RATE)
        rows = observation.flatten(0, -2)
        self.mean.lerp_(rows.mean(0), rate)
        self.variance.lerp_((rows - self.mean).square().mean(0), rate)

    def _deviation(self) -> Tensor:
        return self.variance.sqrt() + 1e-4
