"""A reward, learned by a head on latent states that it cannot change."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn.copies import frozen_view
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.nn.soap import Soap
from worldmodel.core.world_model import WorldModel

_LEARNING_RATE = 3e-3
_ALLOWED_RATE, _PRICE_RATE, _PRICES = 0.005, 0.004, (math.log(2), math.log(30))
"""The price moves slowly, since a high one would drown the reward before the policy has found its way."""


class Head(nn.Module):
    """One network for each of M members. A state's h holds the action that led into it, so heads see that too."""

    def __init__(self, model: WorldModel, units: int, members: int, context_size: int, outputs: int = 1) -> None:
        super().__init__()
        self.head = MLP(model.latent_size + context_size, units, 2, outputs, members, output_gain=0).to(model.device)
        self._frozen = frozen_view(self.head).forward
        self.optimiser = Soap(self.head.parameters(), _LEARNING_RATE, clip=1)

    def _step(self, losses: Tensor) -> Tensor:
        self.optimiser.minimise((loss := losses.mean(1)).sum())
        return loss.detach()


class RewardHead(Head):
    """With `endings`, it learns the rewards for going on and for terminating apart, and the model chooses between them.

    Otherwise a policy could stay where the head pays for an ending that the model does not expect, and be paid again.
    """

    offset: Tensor
    scale: Tensor

    def __init__(
        self, model: WorldModel, units: int, members: int = 1, context_size: int = 0, endings: bool = False
    ) -> None:
        super().__init__(model, units, members, context_size, 1 + endings)
        self._continues, self._endings = model.continues, endings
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

    def fit(
        self, latent: Tensor, rewards: Tensor, context: Tensor | None = None, terminal: Tensor | None = None
    ) -> Tensor:
        """One step on states [M, N, F] and the rewards [M, N] for arriving in them. Returns each member's loss."""
        predicted = self._joined(self.head(with_context(latent, context)), latent, terminal)
        return self._step((predicted - self.to_unit_scale(rewards)).square())

    def forward(self, latent: Tensor, context: Tensor | None = None, terminal: Tensor | None = None) -> Tensor:
        """Rewards [M, ...] at unit scale for arriving in states [M, ..., F]. The head takes no gradient from them."""
        return self._joined(self._frozen(with_context(latent, context)), latent, terminal)

    def predict(self, latent: Tensor, context: Tensor | None = None, terminal: Tensor | None = None) -> Tensor:
        """Rewards [M, N] for arriving in states [M, N, F], in the user's own units."""
        return self.forward(latent, context, terminal) * self.scale + self.offset

    def _joined(self, outputs: Tensor, latent: Tensor, terminal: Tensor | None) -> Tensor:
        if not self._endings:
            return outputs.squeeze(-1)
        going, ending = outputs.unbind(-1)
        return torch.lerp(going, ending, 1 - self._continues(latent) if terminal is None else terminal)


class Constraint(Head):
    """The chance that a state is one to avoid, and the price on that: a Lagrange multiplier, for one member."""

    log_price: Tensor

    def __init__(self, model: WorldModel, units: int, context_size: int = 0) -> None:
        super().__init__(model, units, 1, context_size)
        self.register_buffer("log_price", torch.full((1,), _PRICES[0], device=model.device))

    def fit(self, latent: Tensor, violated: Tensor, context: Tensor | None = None) -> Tensor:
        logits = self.head(with_context(latent, context)).squeeze(-1)
        return self._step(functional.binary_cross_entropy_with_logits(logits, violated, reduction="none"))

    def forward(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        """Minus the chance, so that it counts as a reward does."""
        return -torch.sigmoid(self._frozen(with_context(latent, context)).squeeze(-1))

    @property
    def price(self) -> Tensor:
        return self.log_price.exp()

    @torch.no_grad()
    def reprice(self, imagined: Tensor, context: Tensor | None) -> Metrics:
        """Move the price by the violations in rollouts [1, H, N, F].

        Only the later half counts, since some starts are too late to turn back.
        """
        rate = -self.forward(imagined[:, imagined.shape[1] // 2 :], context).mean((1, 2))
        self.log_price.add_(_PRICE_RATE * (rate / _ALLOWED_RATE - 1).clamp(max=1)).clamp_(*_PRICES)
        return {"constraint/rate": rate, "constraint/price": self.price}
