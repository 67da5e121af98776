"""The policy network: a squashed Gaussian for amounts, and a categorical distribution for each choice."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.model.world import WorldModel
from worldmodel.nn.distributions import Gaussian, squashed_sample
from worldmodel.nn.layers import MLP

_MIN_DEVIATION = 0.1


class Draw(NamedTuple):
    action: Tensor
    entropy: Tensor
    """[..., 2]: that of the amounts together, and that of the choices together."""
    log_chance: Tensor
    """Of the choices that were made."""


class Actor(nn.Module):
    def __init__(self, model: WorldModel, units: int, members: int) -> None:
        super().__init__()
        self.actions = model.actions
        self.network = MLP(model.latent_size, units, 2, 2 * model.action_size, members, output_gain=0.01)

    def likeliest(self, latent: Tensor) -> Tensor:
        return self.actions.nearest(self._squashed(self.network(latent).chunk(2, -1)[0]))

    def sample(self, latent: Tensor, noise: Tensor) -> Draw:
        """From standard normal `noise` [..., A]. Amounts carry a gradient, and choices do not."""
        actions, (mean, raw) = self.actions, self.network(latent).chunk(2, -1)
        deviation = _MIN_DEVIATION + (1 - _MIN_DEVIATION) * torch.sigmoid(actions.amounts_of(raw) + 1)
        amounts, entropy = squashed_sample(Gaussian(actions.amounts_of(mean), deviation), actions.amounts_of(noise))
        if not actions.choices:
            nothing = torch.zeros_like(entropy)
            return Draw(amounts, torch.stack([entropy, nothing], -1), nothing)
        log_chances = actions.options_of(mean).log_softmax(-1)
        gumbel = -(-torch.special.ndtr(noise).clamp(1e-7, 1 - 1e-7).log()).log()
        scores = log_chances.detach() + actions.options_of(gumbel)
        chosen = log_chances.gather(-1, scores.argmax(-1, keepdim=True)).sum((-2, -1))
        entropies = torch.stack([entropy, -(log_chances.exp() * log_chances).sum((-2, -1))], -1)
        return Draw(actions.join(amounts, scores), entropies, chosen)

    def shortfall(self, entropy: Tensor, target: float) -> Tensor:
        """How far entropies [..., 2] lie below a `target` for one amount.

        Amounts held to it spread over e^target / 2 of their range. Choices keep that share of their most entropy.
        """
        amounts, choices = entropy.unbind(-1)
        share = choices / max(self.actions.most_entropy, 1e-9)
        return torch.stack([target - amounts / max(self.actions.amounts, 1), 2 * (math.exp(target) / 2 - share)], -1)

    def _squashed(self, mean: Tensor) -> Tensor:
        return torch.where(self.actions.is_choice, mean, torch.tanh(mean))
