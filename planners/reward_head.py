"""A reward, learned by a head on latent states that it cannot change."""

import torch
from torch import Tensor, nn

from worldmodel.core.nn.copies import frozen_view
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.nn.soap import Soap
from worldmodel.core.world_model import WorldModel

_LEARNING_RATE = 3e-3


class RewardHead(nn.Module):
    """One head for each of M rewards. A state's h holds the action that led into it, so heads see that too."""

    offset: Tensor
    scale: Tensor

    def __init__(self, model: WorldModel, units: int, members: int = 1, context_size: int = 0) -> None:
        super().__init__()
        self.head = MLP(model.latent_size + context_size, units, 2, 1, members, output_gain=0).to(model.device)
        self._frozen = frozen_view(self.head).forward
        self.optimiser = Soap(self.head.parameters(), _LEARNING_RATE, clip=1)
        self.register_buffer("offset", torch.zeros(members, 1, device=model.device))
        self.register_buffer("scale", torch.full((members, 1), 1e-30, device=model.device))

    def calibrate(self, rewards: Tensor, offset: Tensor) -> None:
        """Bring rewards [M, N] to unit scale, around `offset` [M, 1]. Terminating is worth `offset` for ever."""
        centred = rewards.double() - offset
        # Between the typical size, which inflates rare rewards, and the largest, which outliers set.
        scale = (centred.square().mean(1).sqrt() * centred.abs().amax(1) * 2).sqrt().unsqueeze(1)
        self.offset.copy_(offset)
        self.scale.copy_(torch.where(scale > 1e-30, scale, 1))

    def to_unit_scale(self, rewards: Tensor) -> Tensor:
        return ((rewards - self.offset) / self.scale).float()

    def fit(self, latent: Tensor, rewards: Tensor, context: Tensor | None = None) -> Tensor:
        """One step on states [M, N, F] and the rewards [M, N] for arriving in them. Returns each member's loss."""
        error: Tensor = self.head(with_context(latent, context)).squeeze(-1) - self.to_unit_scale(rewards)
        loss = error.square().mean(1)
        self.optimiser.minimise(loss.sum())
        return loss.detach()

    def forward(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        """Rewards [M, ...] at unit scale for arriving in states [M, ..., F]. The head takes no gradient from them."""
        return self._frozen(with_context(latent, context)).squeeze(-1)

    def predict(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        """Rewards [M, N] for arriving in states [M, N, F], in the user's own units."""
        return self.forward(latent, context) * self.scale + self.offset
