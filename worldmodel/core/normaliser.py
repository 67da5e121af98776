"""Observations on one scale, whatever their units."""

import numpy as np
import torch
from torch import Tensor, nn

from tasks.spaces.observations import Spaces
from worldmodel.core.encoders import Layout, pooled
from worldmodel.core.nn.activations import asinh
from worldmodel.core.waves import Waves

_SLOWEST_RATE = 2e-3
_LEAST, _LEAST_OF_FLAGS, _LEAST_OF_PIXELS = 1e-4, 0.25, 1.0


class Normaliser(nn.Module):
    """x ↦ 2 asinh((x − μ) / 2σ): nearly linear for typical values, logarithmic for outliers.

    An image's pixels each have their own μ, which removes a fixed background, and share one σ.
    An angle that can wind on gains its cosine and sine, so that what is learned in one turn holds in all.
    An image gains the amplitudes of its coarsest `waves`.
    A desired goal reads as 0.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor
    least: Tensor
    angles: Tensor
    is_goal: Tensor

    def __init__(self, spaces: Spaces, waves: int = 0) -> None:
        super().__init__()
        self.waves = nn.ModuleList(made := [Waves(image, waves) for image in spaces.images if waves])
        derived = [_LEAST] * 2 * len(spaces.angles) + [_LEAST_OF_PIXELS] * sum(each.size for each in made)
        self._size, self.layout = spaces.observation_size, Layout(spaces, len(derived))
        self.register_buffer("angles", torch.tensor(spaces.angles, dtype=torch.int64), persistent=False)
        self.register_buffer("is_goal", torch.as_tensor(spaces.is_goal), persistent=False)
        self._has_goal = bool(spaces.goal)
        least = _LEAST + _LEAST_OF_FLAGS * spaces.is_flag + _LEAST_OF_PIXELS * spaces.is_pixel
        least = np.append(least, derived)
        self.register_buffer("least", torch.tensor(least, dtype=torch.float32), persistent=False)
        self.register_buffer("mean", torch.zeros_like(self.least))
        self.register_buffer("variance", torch.ones_like(self.least))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, observation: Tensor) -> Tensor:
        parts = self._parts(observation)
        sizes = [part.shape[-1] for part in parts]
        scaled = zip(parts, self.mean.split(sizes), (2 * self._std()).split(sizes), strict=True)
        return torch.cat([2 * asinh((part - mean) / width) for part, mean, width in scaled], -1)

    def invert(self, standard: Tensor) -> Tensor:
        return (self.mean + 2 * self._std() * torch.sinh(standard / 2))[..., : self._size]

    @property
    def rate(self) -> Tensor:
        """The weight of the newest batch: that of a plain average at first, then of a moving one."""
        return self.count.reciprocal().clamp(min=_SLOWEST_RATE)

    def track(self, observation: Tensor) -> None:
        """Move μ and σ towards this batch's."""
        self.count += 1
        rows, rate = torch.cat(self._parts(observation), -1).flatten(0, -2), self.rate
        self.mean.lerp_(rows.mean(0), rate)
        self.variance.lerp_(pooled((rows - self.mean).square().mean(0), self.layout.sizes), rate)

    def _parts(self, observation: Tensor) -> list[Tensor]:
        """The observation and what is derived from it. Joining them any sooner would double the time for images."""
        observation = (observation.masked_fill(self.is_goal, 0) if self._has_goal else observation).float()
        angles = [observation[..., self.angles]] if len(self.angles) else []
        turns = [part for each in angles for part in (each.cos(), each.sin())]
        return [observation, *turns, *(waves(observation) for waves in self.waves)]

    def _std(self) -> Tensor:
        return self.variance.sqrt() + self.least
