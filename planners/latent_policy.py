"""What both actor-critics share: the actor, the entropy that it is held to, and its imagined rollouts."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.actor import Actor
from planners.base import Planner
from planners.objectives.base import Transitions
from worldmodel.core.config_types import Discount, Fraction, Number, Positive, Size, Weight
from worldmodel.core.nn.layers import with_context
from worldmodel.core.nn.scan import scan
from worldmodel.core.nn.soap import OptimiserName, Soap
from worldmodel.core.world_model import WorldModel

_SMOOTH_WORLD_NOISE = 0.2
"""The model's noise is mostly its own blur. A policy learns to let that shake it out of poses, and then gets stuck."""
_TEMPERATURE_RATE = 0.03
_LOG_TEMPERATURES = math.log(1e-5), math.log(1.0)


@dataclass(frozen=True)
class ActorSettings:
    units: Size = 128
    """The width of the actor's, the critics' and the reward heads' hidden layers."""
    starts: Size = 64
    """Imagined rollouts in each update, for each reward."""
    horizon: Size = 10
    """Actions in each imagined rollout."""
    discount: Discount = 0.98
    """The discount for each action, γ."""
    td_lambda: Fraction = 0.9
    """The λ of the λ-returns."""
    entropy: Number | None = -0.6
    """The entropy that each continuous action is held to. A uniform one has 0.69. With null there is no bonus."""
    noise: Fraction | None = 1.0
    """The share of the model's own noise that is imagined. With null a fifth, or all where states are countable."""
    smooth: Weight = 0.0
    """The cost of a change of action: on its mean square in [-1, 1], against a reward of about unit range."""
    optimiser: OptimiserName = "soap"
    """The optimiser of the actor and the critics."""
    learning_rate: Positive = 2e-3
    """The learning rate of the actor and the critics."""

    def product_size(self, members: int = 1) -> int:
        return members * self.starts * self.units**2


def noise_share(settings: ActorSettings, model: WorldModel) -> float:
    usual = 1 if model.spaces.countable else _SMOOTH_WORLD_NOISE
    return usual if settings.noise is None else settings.noise


class ImaginedRollouts(NamedTuple):
    """[M, H, N, ...]"""

    transitions: Transitions
    entropy: Tensor
    log_prob: Tensor
    centre: Tensor
    context: Tensor | None


class LatentPolicy(Planner):
    """M independent policies, trained as one batch, in a `model` that takes no gradient.

    Values are scaled by 1 − γ, so that they have the rewards' scale at any discount.
    With a `context_size`, the actor, the critics and the rewards also read a context, which a rollout keeps.
    """

    log_temperature: Tensor
    critics: nn.ModuleList
    critic_optimiser: Soap

    def __init__(self, model: WorldModel, settings: ActorSettings, members: int, context_size: int) -> None:
        super().__init__(model.action_size)
        self.settings, self.members = settings, members
        # Bound methods, so that the model's weights are not counted among the planner's.
        self._predict, self._continues = model.dynamics.imagine_step, model.continues
        self._noise_size = model.dynamics.noise_size
        self._noise = noise_share(settings, model)
        self.actor = Actor(model, settings.units, members, context_size).to(model.device)
        self.actor_optimiser = self.optimiser_of(self.actor)
        self.register_buffer("log_temperature", torch.full((members, 2), math.log(1e-2), device=model.device))

    @abstractmethod
    def value(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        """What following the actor from states [M, ..., F] is worth, [M, ...]."""

    def optimiser_of(self, network: nn.Module) -> Soap:
        return Soap(network.parameters(), self.settings.learning_rate, clip=1, kind=self.settings.optimiser)

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs = with_context(latent, context)
        if not explore:
            return self.actor.mode(inputs, mask), state
        noise = torch.randn(len(latent), self.action_size, device=latent.device)
        return self.actor.sample(inputs, noise, mask).action, state

    def entropy_bonus(self, entropy: Tensor) -> Tensor | float:
        """[M, ...] for entropies [M, ..., 2]."""
        if self.settings.entropy is None:
            return 0
        return (self.log_temperature.exp().view(self.members, *[1] * (entropy.ndim - 2), 2) * entropy).sum(-1)

    def hold_entropy(self, entropy: Tensor) -> Tensor:
        """Move the temperatures so that entropies [M, N, 2] near their target. Returns each member's mean entropy."""
        entropy = entropy.detach().mean(1)
        if self.settings.entropy is not None:
            error = self.actor.entropy_error(entropy, self.settings.entropy).clamp(-1, 1)
            self.log_temperature.add_(_TEMPERATURE_RATE * error).clamp_(*_LOG_TEMPERATURES)
        return entropy.sum(-1)

    def imagine(self, starts: Tensor, context: Tensor | None = None, horizon: int | None = None) -> ImaginedRollouts:
        shape = (horizon or self.settings.horizon, *starts.shape[:-1])
        action_noise = torch.randn(*shape, self.action_size, device=starts.device)
        state_noise = self._noise * torch.randn(*shape, self._noise_size, device=starts.device)
        contexts = [] if context is None else [context.expand(len(action_noise), *context.shape)]
        steps = scan(self._imagine_step, starts.detach(), action_noise, state_noise, *contexts)
        next_latent, latent, action, *rest = (each.transpose(0, 1).contiguous() for each in steps)
        entropy, log_prob, centre = rest
        over_time = None if context is None else context[:, None]
        return ImaginedRollouts(Transitions(latent, action, next_latent), entropy, log_prob, centre, over_time)

    def roughness(self, rollouts: ImaginedRollouts) -> Tensor | float:
        """The cost [M] of an average step's change of action."""
        if not (self.settings.smooth and self.actor.actions.continuous and rollouts.centre.shape[1] > 1):
            return 0
        return self.settings.smooth * rollouts.centre.diff(dim=1).square().mean((1, 2, 3))

    def _imagine_step(
        self, latent: Tensor, action_noise: Tensor, state_noise: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        # The actor's input carries no gradient; the state and action that enter the dynamics do.
        action, *rest = self.actor.sample(with_context(latent.detach(), context), action_noise)
        action = action if self.actor.actions.continuous else action.detach()
        return self._predict(latent, action, state_noise), latent, action, *rest
