"""Observations on one scale, whatever their units."""

import numpy as np
import torch
from torch import Tensor, nn

from tasks.spaces.observations import Spaces
from worldmodel.core.encoders import pooled, segment_sizes

_SLOWEST_RATE = 2e-3
_LEAST, _LEAST_OF_FLAGS, _LEAST_OF_PIXELS = 1e-4, 0.25, 1.0


class Normaliser(nn.Module):
    """x ↦ 2 asinh((x − μ) / 2σ): nearly linear for typical values, logarithmic for outliers.

    An image's pixels each have their own μ, which removes a fixed background, and share one σ.
    An angle that can wind on gains its cosine and sine, so that what is learned in one turn holds in all.
    A desired goal reads as 0.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor
    least: Tensor
    angles: Tensor
    is_goal: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._size, self._sizes = spaces.observation_size, segment_sizes(spaces)
        self.register_buffer("angles", torch.tensor(spaces.angles, dtype=torch.int64), persistent=False)
        self.register_buffer("is_goal", torch.as_tensor(spaces.is_goal), persistent=False)
        self._has_goal = bool(spaces.goal)
        least = _LEAST + _LEAST_OF_FLAGS * spaces.is_flag + _LEAST_OF_PIXELS * spaces.is_pixel
        least = np.append(least, np.full(2 * len(spaces.angles), _LEAST))
        self.register_buffer("least", torch.tensor(least, dtype=torch.float32), persistent=False)
        self.register_buffer("mean", torch.zeros_like(self.least))
        self.register_buffer("variance", torch.ones_like(self.least))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, observation: Tensor) -> Tensor:
        return 2 * torch.asinh((self._extended(observation) - self.mean) / (2 * self._std()))

    def invert(self, standard: Tensor) -> Tensor:
        return (self.mean + 2 * self._std() * torch.sinh(standard / 2))[..., : self._size]

    @property
    def rate(self) -> Tensor:
        """The weight of the newest batch: that of a plain average at first, then of a moving one."""
        return self.count.reciprocal().clamp(min=_SLOWEST_RATE)

    def track(self, observation: Tensor) -> None:
        """Move μ and σ towards this batch's."""
        self.count += 1
        rows, rate = self._extended(observation).flatten(0, -2), self.rate
        self.mean.lerp_(rows.mean(0), rate)
        self.variance.lerp_(pooled((rows - self.mean).square().mean(0), self._sizes), rate)

    def _extended(self, observation: Tensor) -> Tensor:
        observation = observation.masked_fill(self.is_goal, 0) if self._has_goal else observation
        if not len(self.angles):
            return observation
        angles = observation[..., self.angles]
        return torch.cat([observation, angles.cos(), angles.sin()], -1)

    def _std(self) -> Tensor:
        return self.variance.sqrt() + self.least
