"""An actor and its critics, trained only on imagined rollouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.actor import Actor
from planners.base import Planner
from planners.objectives.base import Transitions
from planners.returns import lambda_returns, survival
from planners.reward_streams import RewardStream, named_metrics
from worldmodel.core.config_types import Discount, Fraction, Number, Positive, Size
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.nn.scan import scan
from worldmodel.core.nn.soap import OptimiserName, Soap
from worldmodel.core.world_model import WorldModel

_SLOW_CRITIC_RATE = 0.05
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
    optimiser: OptimiserName = "soap"
    """The optimiser of the actor and the critics."""
    learning_rate: Positive = 2e-3
    """The learning rate of the actor and the critics."""

    def product_size(self, members: int = 1) -> int:
        return members * self.starts * self.units**2


class ImaginedRollouts(NamedTuple):
    """[M, H, N, ...]"""

    transitions: Transitions
    entropy: Tensor
    log_prob: Tensor
    context: Tensor | None


class ActorCritic(Planner):
    """M independent policies, trained as one batch, in a `model` that takes no gradient.

    Values are scaled by 1 − γ, so that they have the rewards' scale at any discount.
    With a `context_size`, the actor, the critics and the rewards also read a context, which a rollout keeps.
    """

    log_temperature: Tensor

    def __init__(
        self,
        model: WorldModel,
        streams: Sequence[RewardStream],
        settings: ActorSettings,
        members: int = 1,
        context_size: int = 0,
    ) -> None:
        super().__init__(model.action_size)
        self.settings, self.members = settings, members
        # Bound methods, so that the model's weights are not counted among the planner's.
        self._predict, self._continues = model.dynamics.imagine_step, model.continues
        self._noise_size = model.dynamics.noise_size
        self.streams, self._streams = nn.ModuleList(streams), list(streams)
        self.capturable = self.portable = all(stream.capturable for stream in streams)
        self.actor = Actor(model, settings.units, members, context_size).to(model.device)
        inputs = model.latent_size + context_size
        critics = (MLP(inputs, settings.units, 2, 1, members, output_gain=0.01) for _ in streams)
        self.critics = nn.ModuleList(critics).to(model.device)
        self.slow_critics = target_copy(self.critics)
        self.actor_optimiser, self.critic_optimiser = (
            Soap(each.parameters(), settings.learning_rate, clip=1, kind=settings.optimiser)
            for each in (self.actor, self.critics)
        )
        self.register_buffer("log_temperature", torch.full((members, 2), math.log(1e-2), device=model.device))

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        inputs = with_context(latent, context)
        if not explore:
            return self.actor.mode(inputs, mask), state
        noise = torch.randn(len(latent), self.action_size, device=latent.device)
        return self.actor.sample(inputs, noise, mask).action, state

    def value(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        inputs, critics = with_context(latent, context), zip(self._streams, self.slow_critics, strict=True)
        return torch.stack([stream.weight * critic(inputs).squeeze(-1) for stream, critic in critics]).sum(0)

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        for stream in self._streams:
            stream.watch(fresh, first, latent)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        metrics = named_metrics({stream.name: stream.learn(encoded) for stream in self._streams})
        latent, terminal = encoded.latent.flatten(0, 1), encoded.batch.terminal.flatten()
        chosen = torch.randint(len(latent), (self.members, self.settings.starts), device=latent.device)
        return metrics | {name: value.mean() for name, value in self.improve(latent[chosen], terminal[chosen]).items()}

    def improve(self, starts: Tensor, terminal: Tensor, context: Tensor | None = None) -> Metrics:
        """One update of the actor and critics from states [M, N, F]. Each metric has a value for each member."""
        rollouts = self.imagine(starts, context)
        actor_loss = self._compiled_actor_loss if all(each.compilable for each in self._streams) else self._actor_loss
        loss, returns, weight, mean_return = actor_loss(rollouts, 1 - terminal)
        self.actor_optimiser.minimise(loss)
        inputs = with_context(rollouts.transitions.state.detach(), rollouts.context)
        critic_loss = self._critic_loss(inputs, returns.detach(), weight.detach())
        self.critic_optimiser.minimise(critic_loss.sum())
        ema_update(self.slow_critics, self.critics, _SLOW_CRITIC_RATE)
        entropy = rollouts.entropy.detach().mean((1, 2))
        if self.settings.entropy is not None:
            error = self.actor.entropy_error(entropy, self.settings.entropy).clamp(-1, 1)
            self.log_temperature.add_(_TEMPERATURE_RATE * error).clamp_(*_LOG_TEMPERATURES)
        return {
            "actor/return": mean_return.detach(),
            "actor/entropy": entropy.sum(-1),
            "critic/loss": critic_loss.detach(),
        }

    def imagine(self, starts: Tensor, context: Tensor | None = None) -> ImaginedRollouts:
        shape = (self.settings.horizon, *starts.shape[:-1])
        action_noise = torch.randn(*shape, self.action_size, device=starts.device)
        state_noise = torch.randn(*shape, self._noise_size, device=starts.device)
        contexts = [] if context is None else [context.expand(len(action_noise), *context.shape)]
        steps = scan(self._imagine_step, starts.detach(), action_noise, state_noise, *contexts)
        next_latent, latent, action, entropy, log_prob = (each.transpose(0, 1).contiguous() for each in steps)
        return ImaginedRollouts(
            Transitions(latent, action, next_latent), entropy, log_prob, None if context is None else context[:, None]
        )

    def _imagine_step(
        self, latent: Tensor, action_noise: Tensor, state_noise: Tensor, context: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        # The actor's input carries no gradient; the state and action that enter the dynamics do.
        action, entropy, log_prob = self.actor.sample(with_context(latent.detach(), context), action_noise)
        action = action if self.actor.actions.continuous else action.detach()
        return self._predict(latent, action, state_noise), latent, action, entropy, log_prob

    def _actor_loss(self, rollouts: ImaginedRollouts, alive: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """−(Σ weight · λ-return + temperature · entropy), with each stream's returns and the states' weights.

        Continuous actions take their gradient through the dynamics, and discrete ones by REINFORCE.
        """
        imagined, horizon = rollouts.transitions, 1 / (1 - self.settings.discount)
        continues = self._continues(imagined.next_state)
        weight = survival(alive, continues.detach())
        pairs = zip(self._streams, self.slow_critics, strict=True)
        returns = [self._returns(stream, critic, rollouts, continues) for stream, critic in pairs]
        total = torch.stack([stream.weight * each for stream, each in zip(self._streams, returns, strict=True)]).sum(0)
        gain = horizon * total
        if self.settings.entropy is not None:
            gain = gain + (self.log_temperature.exp()[:, None, None] * rollouts.entropy).sum(-1)
        if self.actor.actions.discrete_parts:
            advantage = total - self.value(imagined.state, rollouts.context)
            gain = gain + rollouts.log_prob * horizon * advantage.detach()
        return -(weight * gain).mean((1, 2)).sum(), torch.stack(returns).detach(), weight, total.detach().mean((1, 2))

    _compiled_actor_loss = compiled(_actor_loss)

    def _returns(
        self, stream: RewardStream, critic: nn.Module, rollouts: ImaginedRollouts, continues: Tensor
    ) -> Tensor:
        imagined, discount = rollouts.transitions, stream.discount or self.settings.discount
        value = critic(with_context(imagined.next_state, rollouts.context)).squeeze(-1)
        reward = (1 - discount) * stream.score(imagined, rollouts.context)
        if stream.non_episodic:  # the model cannot imagine a reset, so what follows one is worth the average
            reward = reward + discount * (1 - continues) * value.detach().mean((1, 2), keepdim=True)
        return lambda_returns(reward, value, discount * continues, self.settings.td_lambda)

    @compiled
    def _critic_loss(self, inputs: Tensor, returns: Tensor, weight: Tensor) -> Tensor:
        values = torch.stack([critic(inputs).squeeze(-1) for critic in self.critics])
        return (weight * (values - returns).square()).sum(0).mean((1, 2))
