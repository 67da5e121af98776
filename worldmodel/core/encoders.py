"""The encoder and the decoder: a perceptron for the vector, and convolutions for each image.

Each convolution's stride is its kernel's size, so it is a plain matrix product over patches. That takes a third of
the arithmetic of overlapping kernels, and shares the layers, precision and optimiser of everything else.
"""

import math
from itertools import pairwise

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from tasks.spaces.observations import ImageSpec, Spaces
from worldmodel.core.nn.activations import layer_norm, silu
from worldmodel.core.nn.layers import MLP, Linear

_FIRST_KERNEL, _SMALLEST_SIDE = 4, 3


class Layout:
    """A standardised observation is some of the vector, an image, more of the vector, and so on. Parts may be empty.

    The last part ends with `derived` values, which the normaliser adds.
    """

    def __init__(self, spaces: Spaces, derived: int) -> None:
        inner = (edge for each in spaces.images for edge in (each.start, each.indices.stop))
        self.sizes = [end - start for start, end in pairwise([0, *inner, spaces.observation_size + derived])]
        self.images, self.values = spaces.images, sum(self.sizes[::2])


class Encoder(nn.Module):
    """Standardised flat observations [..., O] to embeddings [..., E]."""

    def __init__(self, layout: Layout, units: int, layers: int, depth: int, embedding: int) -> None:
        super().__init__()
        self._sizes = layout.sizes
        self.images = nn.ModuleList(made := [ImageEncoder(image, depth) for image in layout.images])
        self.joint = MLP(layout.values + sum(each.size for each in made), units, layers, embedding)

    def forward(self, standard: Tensor) -> Tensor:
        if self.images:
            parts = list(standard.split(self._sizes, -1))
            parts[1::2] = [encoder(pixels) for encoder, pixels in zip(self.images, parts[1::2], strict=True)]
            standard = torch.cat(parts, -1)
        embedding: Tensor = self.joint(standard)
        return embedding


class Decoder(nn.Module):
    """Latent states [..., F] to standardised flat observations [..., O]."""

    def __init__(self, layout: Layout, units: int, layers: int, depth: int, latent: int) -> None:
        super().__init__()
        self._sizes = layout.sizes
        self.vector = MLP(latent, units, layers, layout.values) if layout.values else None
        self.images = nn.ModuleList(ImageDecoder(image, depth, latent) for image in layout.images)

    def forward(self, latent: Tensor) -> Tensor:
        first, *others = self.parts(latent)
        return torch.cat([first, *others], -1) if others else first

    def parts(self, latent: Tensor, every: int = 1) -> list[Tensor]:
        """The layout's parts. Images are decoded for one in `every` rows."""
        vector: Tensor = self.vector(latent) if self.vector else latent[..., :0]
        first, *later = vector.split(self._sizes[::2], -1) if self.images else [vector]
        pairs = ((decoder(latent[::every]), part) for decoder, part in zip(self.images, later, strict=True))
        return [first, *(part for pair in pairs for part in pair)]


def pooled(values: Tensor, sizes: list[int]) -> Tensor:
    """Values [O], with each image's replaced by their mean."""
    if len(sizes) == 1:
        return values
    parts = list(values.split(sizes))
    parts[1::2] = [part.mean().expand_as(part) for part in parts[1::2]]
    return torch.cat(parts)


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
        """Multiplications for one image."""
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
    """Normalised over the whole image, so that an empty patch stays quiet."""
    return silu(layer_norm(x.flatten(1))).view(x.shape)
