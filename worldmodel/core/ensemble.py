"""One-step predictors of the next embedding, whose disagreement marks what is not yet known."""

import torch
from torch import Tensor, nn

from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.layers import MLP

_RESAMPLE_SHARE = 0.8


class Ensemble(nn.Module):
    def __init__(self, members: int, latent: int, action: int, units: int, embedding: int) -> None:
        super().__init__()
        self.members = members
        # No norm and no squashing: far from the data, members are free to drift apart.
        self.predictors = MLP(latent + action, units, 2, embedding, members, output_gain=1.0, normalise=False)

    def forward(self, latent: Tensor, action: Tensor) -> Tensor:
        """[M, ..., E] from a state and the action taken *from* it."""
        predictions: Tensor = self.predictors(torch.cat([latent, action], -1), shared=True)
        return predictions

    def disagreement(self, latent: Tensor, action: Tensor) -> Tensor:
        return spread(self(latent, action))

    @compiled
    def loss(self, latent: Tensor, action: Tensor, next_embedding: Tensor, weight: Tensor) -> Tensor:
        """Squared error, with each member's own `weight` [M, ...] on each transition."""
        error: Tensor = (self(latent, action) - next_embedding).square().mean(-1)
        return (error * weight).mean()


def resampled(shape: torch.Size, device: torch.device) -> Tensor:
    """A mask of the items that each member learns from, which are a random 80% of its own."""
    return torch.rand(shape, device=device) < _RESAMPLE_SHARE


def spread(predictions: Tensor) -> Tensor:
    """The standard deviation over members, averaged over features: [M, ..., E] to [...]."""
    variance = (predictions - predictions.mean(0)).square().mean(0)
    return (variance + 1e-12).sqrt().mean(-1)
