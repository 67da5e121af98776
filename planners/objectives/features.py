"""Observations as small vectors on one scale, for objectives and learners that have no world model's encoder."""

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.nn import functional

from planners.objectives.base import Sizes
from tasks.spaces.observations import Spaces
from worldmodel.core.nn.compute import compiled
from worldmodel.core.normaliser import Normaliser

_SIDE, _SETTLING_ROUNDS = 16, 500


class Features(nn.Module):
    """The vector, then each image in grey at 16 × 16. Their scale is fixed after 500 rounds, so counts hold."""

    vector_indices: Tensor
    is_flag: Tensor
    is_goal: Tensor

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._images, pixels = spaces.images, len(spaces.images) * _SIDE**2
        self.sizes = Sizes(spaces.vector_size + pixels, spaces.action_size, pixels)
        flags = functional.pad(torch.as_tensor(spaces.is_flag[~spaces.is_pixel]), (0, pixels))
        self.register_buffer("vector_indices", torch.as_tensor(~spaces.is_pixel).nonzero()[:, 0], persistent=False)
        self.register_buffer("is_flag", flags, persistent=False)
        self.register_buffer("is_goal", torch.as_tensor(spaces.is_goal), persistent=False)
        self._has_goal = bool(spaces.goal)
        self.normaliser = Normaliser(Spaces(Box(0, 1, (self.sizes.state,)), spaces.action))
        self.normaliser.least[spaces.vector_size :] = 16
        self.all_flags = spaces.binary

    def forward(self, observation: Tensor) -> Tensor:
        return self.standardise(self.shrink(observation))

    def shrink(self, observation: Tensor) -> Tensor:
        """Flat observations [N, O] to [N, sizes.state], still in their own units."""
        observation = observation.masked_fill(self.is_goal, 0) if self._has_goal else observation
        if not self._images:
            return observation
        grey = _compiled_small_grey if len(observation) > 1 else _small_grey  # one frame would not repay compiling
        small = [grey(observation[:, each.indices].unflatten(1, each[1:])) for each in self._images]
        return torch.cat([observation[:, self.vector_indices], *small], 1)

    def standardise(self, shrunk: Tensor) -> Tensor:
        return shrunk if self.all_flags else torch.where(self.is_flag, shrunk, self.normaliser(shrunk))

    def track(self, observation: Tensor) -> None:
        if not self.all_flags and self.normaliser.count < _SETTLING_ROUNDS:
            self.normaliser.track(self.shrink(observation))


def _small_grey(images: Tensor) -> Tensor:
    """[N, channels before, H, W, channels after] to [N, 256]"""
    return functional.adaptive_avg_pool2d(images.float().mean((1, 4)), _SIDE).flatten(1)


_compiled_small_grey = compiled(_small_grey)
