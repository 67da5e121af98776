"""The policy network: a squashed Gaussian for amounts, and a categorical distribution for each choice."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodel.core.nn.distributions import Gaussian, squashed_sample
from worldmodel.core.nn.layers import MLP
from worldmodel.core.world_model import WorldModel

_MIN_STD = 0.1


class ActionSample(NamedTuple):
    action: Tensor
    entropy: Tensor
    """[..., 2]: that of the amounts together, and that of the choices together."""
    log_prob: Tensor
    """Of the choices that were made."""


class Actor(nn.Module):
    def __init__(self, model: WorldModel, units: int, members: int) -> None:
        super().__init__()
        self.actions = model.actions
        self.network = MLP(model.latent_size, units, 2, 2 * model.action_size, members, output_gain=0.01)

    def mode(self, latent: Tensor) -> Tensor:
        return self.actions.nearest(self._squashed(self.network(latent).chunk(2, -1)[0]))

    def sample(self, latent: Tensor, noise: Tensor) -> ActionSample:
        """From standard normal `noise` [..., A]. Amounts carry a gradient, and choices do not."""
        actions, (mean, raw) = self.actions, self.network(latent).chunk(2, -1)
        std = _MIN_STD + (1 - _MIN_STD) * torch.sigmoid(actions.continuous_of(raw) + 1)
        continuous, entropy = squashed_sample(Gaussian(actions.continuous_of(mean), std), actions.continuous_of(noise))
        if not actions.discrete_parts:
            nothing = torch.zeros_like(entropy)
            return ActionSample(continuous, torch.stack([entropy, nothing], -1), nothing)
        log_probs = actions.classes_of(mean).log_softmax(-1)
        gumbel = -(-torch.special.ndtr(noise).clamp(1e-7, 1 - 1e-7).log()).log()
        scores = log_probs.detach() + actions.classes_of(gumbel)
        chosen = log_probs.gather(-1, scores.argmax(-1, keepdim=True)).sum((-2, -1))
        entropies = torch.stack([entropy, -(log_probs.exp() * log_probs).sum((-2, -1))], -1)
        return ActionSample(actions.join(continuous, scores), entropies, chosen)

    def entropy_error(self, entropy: Tensor, target: float) -> Tensor:
        """How far entropies [..., 2] lie below a `target` for one amount.

        Amounts held to it spread over e^target / 2 of their range. Choices keep that share of their most entropy.
        """
        continuous, choices = entropy.unbind(-1)
        share = choices / max(self.actions.max_entropy, 1e-9)
        return torch.stack(
            [target - continuous / max(self.actions.continuous, 1), 2 * (math.exp(target) / 2 - share)], -1
        )

    def _squashed(self, mean: Tensor) -> Tensor:
        return torch.where(self.actions.is_discrete, mean, torch.tanh(mean))
