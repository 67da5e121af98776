"""The encoder and the decoder: a perceptron for the vector, and convolutions for each picture."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from tasks.spaces.observations import Spaces
from worldmodel.core.nn.convolution import ImageDecoder, ImageEncoder
from worldmodel.core.nn.layers import MLP


class Encoder(nn.Module):
    """Standardised flat observations [..., O] to embeddings [..., E]."""

    def __init__(self, spaces: Spaces, units: int, depth: int, embedding: int) -> None:
        super().__init__()
        self._sizes = segment_sizes(spaces)
        self.images = nn.ModuleList(ImageEncoder(image, depth) for image in spaces.images)
        self.joint = MLP(sum(self._sizes[::2]) + sum(each.size for each in self.images), units, 1, embedding)  # type: ignore[misc]

    def forward(self, standard: Tensor) -> Tensor:
        if self.images:
            parts = list(standard.split(self._sizes, -1))
            parts[1::2] = [encoder(pixels) for encoder, pixels in zip(self.images, parts[1::2], strict=True)]
            standard = torch.cat(parts, -1)
        embedding: Tensor = self.joint(standard)
        return embedding


class Decoder(nn.Module):
    """Latent states [..., F] to standardised flat observations [..., O]."""

    def __init__(self, spaces: Spaces, units: int, depth: int, latent: int) -> None:
        super().__init__()
        self._sizes = segment_sizes(spaces)
        self.vector = MLP(latent, units, 1, sum(self._sizes[::2])) if spaces.vector_size else None
        self.images = nn.ModuleList(ImageDecoder(image, depth, latent) for image in spaces.images)

    def forward(self, latent: Tensor) -> Tensor:
        vector: Tensor = self.vector(latent) if self.vector else latent[..., :0]
        if not self.images:
            return vector
        first, *later = vector.split(self._sizes[::2], -1)
        pairs = ((decoder(latent), part) for decoder, part in zip(self.images, later, strict=True))
        return torch.cat([first, *(part for pair in pairs for part in pair)], -1)


def segment_sizes(spaces: Spaces) -> list[int]:
    """A standardised observation is some of the vector, a picture, more of the vector, and so on. Parts may be empty.

    The last part ends with the angles' cosines and sines.
    """
    size = spaces.observation_size + 2 * len(spaces.angles)
    edges = [0, *(edge for each in spaces.images for edge in (each.start, each.place.stop)), size]
    return [end - start for start, end in pairwise(edges)]


def pooled(values: Tensor, sizes: list[int]) -> Tensor:
    """Values [O], with each picture's replaced by their mean."""
    if len(sizes) == 1:
        return values
    parts = list(values.split(sizes))
    parts[1::2] = [part.mean().expand_as(part) for part in parts[1::2]]
    return torch.cat(parts)
