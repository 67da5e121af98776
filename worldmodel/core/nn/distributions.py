"""Distributions as plain functions of tensors. Noise is an argument, so sampling is differentiable and pure."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Gaussian(NamedTuple):
    """Independent along the last axis."""

    mean: Tensor
    std: Tensor

    def sample(self, noise: Tensor) -> Tensor:
        return self.mean + self.std * noise

    def detach(self) -> "Gaussian":
        return Gaussian(self.mean.detach(), self.std.detach())


def kl_divergence(p: Gaussian, q: Gaussian) -> Tensor:
    """KL(p ‖ q) = Σ log(σq/σp) + (σp² + (μp − μq)²)/(2σq²) − ½, over the last axis."""
    spread = p.std.square() + (p.mean - q.mean).square()
    return ((q.std / p.std).log() + spread / (2 * q.std.square()) - 0.5).sum(-1)


def squashed_sample(gaussian: Gaussian, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(u) for a sample u, and a one-sample estimate of a's entropy.

    For each dimension it is the Gaussian's entropy, ½ log(2πeσ²), plus log tanh′(u). It is at most log 2,
    that of a uniform action, and falls without limit as the action saturates.
    """
    u = gaussian.sample(noise)
    log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))
    entropy = gaussian.std.log() + 0.5 * math.log(2 * math.pi * math.e) + log_slope
    return torch.tanh(u), entropy.sum(-1)
