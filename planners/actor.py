"""The policy network: a squashed Gaussian for continuous actions, and a categorical for each discrete part."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.servos import ServoAim
from worldmodel.core.nn.distributions import Gaussian, squashed_sample
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.world_model import WorldModel

_MIN_STD = 0.1


class ActionSample(NamedTuple):
    action: Tensor
    entropy: Tensor
    """[..., 2]: the entropy of the continuous values together, and that of the discrete parts together."""
    log_prob: Tensor
    """The log-probability of the discrete parts alone."""
    centre: Tensor
    """The continuous values [..., C] with no noise."""


class Actor(nn.Module):
    """It reads latent states [..., F], and their context if it has one. The network gives the states no gradient."""

    def __init__(
        self, model: WorldModel, units: int, members: int, context_size: int = 0, least_reach: float = 0
    ) -> None:
        super().__init__()
        self.actions = model.actions
        inputs = model.latent_size + context_size
        self.network = MLP(inputs, units, 2, 2 * model.action_size, members, output_gain=0.01)
        self.aim = ServoAim.of(model, least_reach)

    def mode(self, latent: Tensor, context: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        mean = self._outputs(latent, context)[0]
        values = self.actions.nearest(torch.where(self.actions.is_discrete, mean, torch.tanh(mean)), mask)
        return self._aimed(latent, values)

    def sample(
        self, latent: Tensor, noise: Tensor, context: Tensor | None = None, mask: Tensor | None = None
    ) -> ActionSample:
        """From standard normal `noise` [..., A]. Continuous values carry a gradient, and discrete ones do not."""
        actions, (mean, raw) = self.actions, self._outputs(latent, context)
        std = _MIN_STD + (1 - _MIN_STD) * torch.sigmoid(actions.continuous_of(raw) + 1)
        continuous, entropy = squashed_sample(Gaussian(actions.continuous_of(mean), std), actions.continuous_of(noise))
        centre = torch.tanh(actions.continuous_of(mean))
        if not actions.discrete_parts:
            nothing = torch.zeros_like(entropy)
            return ActionSample(self._aimed(latent, continuous), torch.stack([entropy, nothing], -1), nothing, centre)
        log_probs = actions.classes_of(mean, mask).log_softmax(-1)
        gumbel = -(-torch.special.ndtr(noise).clamp(1e-7, 1 - 1e-7).log()).log()
        scores = log_probs.detach() + actions.classes_of(gumbel)
        chosen = log_probs.gather(-1, scores.argmax(-1, keepdim=True)).sum((-2, -1))
        entropies = torch.stack([entropy, -(log_probs.exp() * log_probs).sum((-2, -1))], -1)
        return ActionSample(actions.join(continuous, scores), entropies, chosen, centre)

    def entropy_error(self, entropy: Tensor, target: float) -> Tensor:
        """How far entropies [..., 2] lie below a `target` for one continuous value.

        A value held to the target spreads over e^target / 2 of its range.
        The discrete parts keep that same share of their largest entropy.
        """
        continuous, discrete = entropy.unbind(-1)
        mean, share = continuous / max(self.actions.continuous, 1), discrete / max(self.actions.max_entropy, 1e-9)
        return torch.stack([target - mean, 2 * (math.exp(target) / 2 - share)], -1)

    def _outputs(self, latent: Tensor, context: Tensor | None) -> tuple[Tensor, ...]:
        outputs: Tensor = self.network(with_context(latent.detach(), context))
        return outputs.chunk(2, -1)

    def _aimed(self, latent: Tensor, values: Tensor) -> Tensor:
        return self.aim.forward(latent, values) if self.aim else values
