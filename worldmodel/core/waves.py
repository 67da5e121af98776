"""An image's coarsest cosine waves, which the model sees and predicts as it does values of a state.

When a small part moves by its own width, its pixels have nothing in common with those before, so their error cannot
say how far off a prediction is. The amplitudes of long waves change smoothly with its position.
"""

import math

import torch
from torch import Tensor, nn

from tasks.spaces.observations import ImageSpec


class Waves(nn.Module):
    """Flat observations [..., O] to amplitudes [..., size] in one of their images.

    They are each channel's orthonormal discrete cosine transform, where the two frequencies sum to under `count`.
    """

    down: Tensor
    across: Tensor
    kept: Tensor

    def __init__(self, image: ImageSpec, count: int) -> None:
        super().__init__()
        self.image = image
        down, across = _cosines(image.height, count), _cosines(image.width, count)
        order = torch.arange(len(down))[:, None] + torch.arange(len(across))
        kept = (order < count)[None, :, :, None].expand(image.before, -1, -1, image.after).flatten().nonzero()[:, 0]
        self.register_buffer("down", down, persistent=False)
        self.register_buffer("across", across, persistent=False)
        self.register_buffer("kept", kept, persistent=False)
        self.size = len(kept)

    def forward(self, observation: Tensor) -> Tensor:
        _, _, height, width, after = self.image
        columns = self.down @ observation[..., self.image.indices].reshape(-1, height, width * after)
        rows = columns.reshape(-1, width, after).mT.flatten(0, 1)
        amplitudes: Tensor = (rows @ self.across.T).unflatten(0, (-1, after)).mT
        each = self.image.channels * len(self.down) * len(self.across)
        return amplitudes.reshape(*observation.shape[:-1], each)[..., self.kept]


def _cosines(side: int, count: int) -> Tensor:
    """[frequencies, side]"""
    waves = torch.cos(math.pi * torch.arange(min(count, side))[:, None] * (torch.arange(side) + 0.5) / side)
    return waves / waves.square().sum(1, keepdim=True).sqrt()
