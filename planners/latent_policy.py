"""What both actor-critics share: the actor, the entropy that it is held to, and its imagined rollouts."""

import math
from abc import abstractmethod
from collections.abc import Callable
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
_LASTING_MISS = 0.3
"""This share of one miss is added to every step of a rollout. The model's real errors last too, and do not cancel."""
_TEMPERATURE_RATE, _NEVER, _GOING_ON = 0.03, 1e30, 0.75
_LOG_TEMPERATURES = math.log(1e-5), math.log(1.0)


@dataclass(frozen=True)
class ActorSettings:
    units: Size = 128
    """The width of the actor's, the critics' and the reward heads' hidden layers."""
    starts: Size = 64
    """Imagined rollouts in each update, for each reward."""
    horizon: Size = 10
    """Actions in each imagined rollout."""
    carried: Fraction = 0.0
    """The share of the rollouts that may go on from where earlier ones ended, and so reach the policy's own states."""
    discount: Discount = 0.98
    """The discount for each action, γ."""
    td_lambda: Fraction = 0.9
    """The λ of the λ-returns."""
    entropy: Number | None = -0.6
    """The entropy that each continuous action is held to. A uniform one has 0.69. With null there is no bonus."""
    noise: Fraction | None = 1.0
    """The share of the model's own noise that is imagined. With null a fifth, or all where states are countable."""
    smooth: Weight = 0.0
    """A cost on the mean square of the change of action, in [-1, 1]. It does not depend on the reward's scale."""
    rest: Weight = 0.0
    """More of that cost where the reward is near its best, if in the model one held action can keep earning it."""
    servo_reach: Fraction = 0.1
    """An arm's servos are aimed from where their joints are, as far as gives all of their force, or at least this share
    of half their range. With 0 the actor chooses their targets outright."""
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


class CarriedRollouts(nn.Module):
    """Where the last update's first rollouts ended, with their contexts."""

    ends: Tensor
    survived: Tensor

    def __init__(self, members: int, count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("ends", torch.zeros(members, count, size))
        self.register_buffer("survived", torch.zeros(members, count, 1))

    def mixed_into(self, starts: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        joined, count = with_context(starts, context), self.ends.shape[1]
        goes_on = torch.rand_like(self.survived) < _GOING_ON * self.survived
        joined = torch.cat([torch.where(goes_on, self.ends, joined[:, :count]), joined[:, count:]], 1)
        starts, rest = (each.contiguous() for each in joined.tensor_split([starts.shape[-1]], -1))
        return starts, None if context is None else rest

    @torch.no_grad()
    def keep(self, latents: Tensor, context: Tensor | None, continues: Callable[[Tensor], Tensor]) -> None:
        """From rollouts [M, H, N, F]."""
        count = self.ends.shape[1]
        self.ends.copy_(with_context(latents[:, -1], context)[:, :count])
        self.survived.copy_(continues(latents[:, :, :count]).amin(1).unsqueeze(-1))


class LatentPolicy(Planner):
    """M independent policies, trained as one batch, in a `model` that takes no gradient.

    Values are scaled by 1 − γ, so that they have the rewards' scale at any discount.
    With a `context_size`, the actor, the critics and the rewards also read a context, which a rollout keeps.
    """

    log_temperature: Tensor
    rests_above: Tensor
    """[M], the reward at unit scale above which `rest` applies. Whoever trains the policy sets it."""
    misses: Tensor | None = None
    """[K, Z], further noise that imagined steps draw from. Whoever trains the policy may set it."""
    critics: nn.ModuleList
    critic_optimiser: Soap

    def __init__(
        self, model: WorldModel, settings: ActorSettings, members: int, context_size: int, rollouts: int
    ) -> None:
        super().__init__(model.action_size)
        count, size = int(settings.carried * rollouts), model.latent_size + context_size
        self.carried = CarriedRollouts(members, count, size).to(model.device) if count else None
        self.settings, self.members = settings, members
        # Bound methods, so that the model's weights are not counted among the planner's.
        self._predict, self._continues = model.dynamics.imagine_step, model.continues
        self._noise_size = model.dynamics.noise_size
        self._noise = noise_share(settings, model)
        self.actor = Actor(model, settings.units, members, context_size, settings.servo_reach).to(model.device)
        self.actor_optimiser = self.optimiser_of(self.actor)
        self.register_buffer("log_temperature", torch.full((members, 2), math.log(1e-2), device=model.device))
        self.register_buffer("rests_above", torch.full((members,), _NEVER, device=model.device), persistent=False)

    @abstractmethod
    def value(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        """What following the actor from states [M, ..., F] is worth, [M, ...]."""

    def optimiser_of(self, network: nn.Module) -> Soap:
        return Soap(network.parameters(), self.settings.learning_rate, clip=1, kind=self.settings.optimiser)

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not explore:
            return self.actor.mode(latent, context, mask), state
        noise = torch.randn(len(latent), self.action_size, device=latent.device)
        return self.actor.sample(latent, noise, context, mask).action, state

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
        if self.carried:
            starts, context = self.carried.mixed_into(starts, context)
        shape = (horizon or self.settings.horizon, *starts.shape[:-1])
        action_noise = torch.randn(*shape, self.action_size, device=starts.device)
        state_noise = self._noise * torch.randn(*shape, self._noise_size, device=starts.device)
        if self.misses is not None:
            drawn = self.misses[torch.randint(len(self.misses), (1 + shape[0], *shape[1:]), device=starts.device)]
            state_noise += drawn[1:] + _LASTING_MISS * drawn[0]
        contexts = [] if context is None else [context.expand(len(action_noise), *context.shape)]
        steps = scan(self._imagine_step, starts.detach(), action_noise, state_noise, *contexts)
        next_latent, latent, action, *rest = (each.transpose(0, 1).contiguous() for each in steps)
        entropy, log_prob, centre = rest
        if self.carried:
            self.carried.keep(next_latent.detach(), context, self._continues)
        over_time = None if context is None else context[:, None]
        return ImaginedRollouts(Transitions(latent, action, next_latent), entropy, log_prob, centre, over_time)

    def roughness(self, rollouts: ImaginedRollouts, reward: Tensor) -> Tensor | float:
        """The cost [M] of the rollouts' changes of action, where the first steps earned `reward` [M, H', N]."""
        settings, steps = self.settings, rollouts.centre.shape[1] - 1
        if not ((settings.smooth or settings.rest) and self.actor.actions.continuous and steps):
            return 0
        weight = settings.smooth + settings.rest * (reward[:, :steps] > self.rests_above[:, None, None])
        return (weight * rollouts.centre.diff(dim=1).square().mean(-1)).mean((1, 2)) / (1 - settings.discount)

    def _imagine_step(
        self, latent: Tensor, action_noise: Tensor, state_noise: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        action, *rest = self.actor.sample(latent, action_noise, context)
        action = action if self.actor.actions.continuous else action.detach()
        return self._predict(latent, action, state_noise), latent, action, *rest
