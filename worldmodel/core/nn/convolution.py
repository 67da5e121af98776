"""Convolutions between a picture and a vector.

Each one's stride is its kernel's size, so it is a plain matrix product over patches. That takes a third of
the arithmetic of overlapping kernels, and shares the layers, precision and optimiser of everything else.
"""

import math

from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from tasks.spaces.observations import ImageSpec
from worldmodel.core.nn.layers import Linear

_FIRST_KERNEL, _SMALLEST_SIDE = 4, 3


class _Pyramid(nn.Module):
    def __init__(self, image: ImageSpec, depth: int) -> None:
        super().__init__()
        self.image, self.kernels = image, [_FIRST_KERNEL]
        while max(image.height, image.width) > _SMALLEST_SIDE * math.prod(self.kernels):
            self.kernels.append(2)
        self.stride = math.prod(self.kernels)
        self.top = math.ceil(image.height / self.stride), math.ceil(image.width / self.stride)
        self.depths = [image.channels, *(depth * min(2**level, 4) for level in range(len(self.kernels)))]
        self.size = math.prod(self.top) * self.depths[-1]
        self.shapes = [(k * k * self.depths[level], self.depths[level + 1]) for level, k in enumerate(self.kernels)]

    def products(self) -> int:
        """Multiplications for one picture."""
        cells = [math.prod(self.top) * math.prod(self.kernels[level + 1 :]) ** 2 for level in range(len(self.kernels))]
        return sum(count * math.prod(shape) for count, shape in zip(cells, self.shapes, strict=True))


class ImageEncoder(_Pyramid):
    """Flat pixels [..., P] to features [..., size]."""

    def __init__(self, image: ImageSpec, depth: int) -> None:
        super().__init__(image, depth)
        self.layers = nn.ModuleList(Linear(patch, outputs, precise=False) for patch, outputs in self.shapes)

    def forward(self, pixels: Tensor) -> Tensor:
        _, before, height, width, after = self.image
        x = pixels.reshape(-1, before, height, width, after).permute(0, 2, 3, 1, 4).flatten(3)
        x = functional.pad(x, (0, 0, 0, -width % self.stride, 0, -height % self.stride))
        for kernel, layer in zip(self.kernels, self.layers, strict=True):
            x = _activate(layer(rearrange(x, "n (h i) (w j) c -> n h w (i j c)", i=kernel, j=kernel)))
        return x.reshape(*pixels.shape[:-1], self.size)


class ImageDecoder(_Pyramid):
    """Latent states [..., F] to flat pixels [..., P]."""

    def __init__(self, image: ImageSpec, depth: int, latent: int) -> None:
        super().__init__(image, depth)
        self.spread = Linear(latent, self.size, precise=False)
        self.layers = nn.ModuleList(Linear(inputs, patch, precise=False) for patch, inputs in self.shapes[::-1])

    def forward(self, latent: Tensor) -> Tensor:
        _, before, height, width, after = self.image
        x = self.spread(latent).reshape(-1, *self.top, self.depths[-1])
        for kernel, layer in zip(self.kernels[::-1], self.layers, strict=True):
            x = rearrange(layer(_activate(x)), "n h w (i j c) -> n (h i) (w j) c", i=kernel, j=kernel)
        pixels: Tensor = x[:, :height, :width].unflatten(3, (before, after)).permute(0, 3, 1, 2, 4)
        return pixels.reshape(*latent.shape[:-1], -1)


def _activate(x: Tensor) -> Tensor:
    """Normalised over the whole picture, so that an empty patch stays quiet."""
    return functional.silu(functional.layer_norm(x, x.shape[1:]))
