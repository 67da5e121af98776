"""An actor and its critics, trained only on imagined rollouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.actor import ActionSample, Actor
from planners.base import Planner
from planners.objectives.base import Transitions
from planners.returns import lambda_returns, survival
from planners.reward_streams import RewardStream
from worldmodel.core.config_types import Discount, Fraction, Number, Positive, Size
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.layers import MLP
from worldmodel.core.nn.soap import Soap
from worldmodel.core.world_model import WorldModel

_SLOW_CRITIC_RATE = 0.05
_TEMPERATURE_RATE = 0.03
_LOG_TEMPERATURES = math.log(1e-5), math.log(1.0)


@dataclass(frozen=True)
class ActorSettings:
    units: Size = 128
    starts: Size = 64
    """Imagined rollouts in each update, for each reward."""
    horizon: Size = 10
    discount: Discount = 0.98
    td_lambda: Fraction = 0.9
    """λ."""
    entropy: Number = -0.6
    """The entropy that the actor is held to, for each amount. A uniform one has 0.69."""
    learning_rate: Positive = 2e-3

    def product_size(self, members: int = 1) -> int:
        return members * self.starts * self.units**2


class ImaginedRollouts(NamedTuple):
    """[M, H, N, ...]"""

    transitions: Transitions
    entropy: Tensor
    log_prob: Tensor


class ActorCritic(Planner):
    """M independent policies, trained as one batch, in a `model` that takes no gradient.

    Values are scaled by 1 − γ, so that they have the rewards' scale at any discount.
    """

    log_temperature: Tensor

    def __init__(
        self, model: WorldModel, streams: Sequence[RewardStream], settings: ActorSettings, members: int = 1
    ) -> None:
        super().__init__()
        self.settings, self.members = settings, members
        # Bound methods, so that the model's weights are not counted among the planner's.
        self._predict, self._continues = model.rssm.predict, model.continues
        self._action_size, self._noise_size = model.action_size, model.rssm.stochastic
        self.streams, self._streams = nn.ModuleList(streams), list(streams)
        self.on_device = all(stream.on_device for stream in streams)
        self.actor = Actor(model, settings.units, members).to(model.device)
        critics = (MLP(model.latent_size, settings.units, 2, 1, members, output_gain=0.01) for _ in streams)
        self.critics = nn.ModuleList(critics).to(model.device)
        self.slow_critics = target_copy(self.critics)
        self.actor_optimiser = Soap(self.actor.parameters(), settings.learning_rate, clip=1)
        self.critic_optimiser = Soap(self.critics.parameters(), settings.learning_rate, clip=1)
        self.register_buffer("log_temperature", torch.full((members, 2), math.log(1e-2), device=model.device))

    def act(self, latent: Tensor, planner_state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        if not explore:
            return self.actor.mode(latent), planner_state
        return self.actor.sample(
            latent, torch.randn(len(latent), self._action_size, device=latent.device)
        ).action, planner_state

    def value(self, latent: Tensor) -> Tensor:
        critics = zip(self._streams, self.slow_critics, strict=True)
        return torch.stack([stream.weight * critic(latent).squeeze(-1) for stream, critic in critics]).sum(0)

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        for stream in self._streams:
            stream.watch(fresh, first)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        metrics: Metrics = {}
        for stream in self._streams:
            metrics |= stream.learn(encoded)
        latent, terminal = encoded.latent.flatten(0, 1), encoded.batch.terminal.flatten()
        chosen = torch.randint(len(latent), (self.members, self.settings.starts), device=latent.device)
        return metrics | {name: value.mean() for name, value in self.improve(latent[chosen], terminal[chosen]).items()}

    def improve(self, starts: Tensor, terminal: Tensor) -> Metrics:
        """One update of the actor and critics from states [M, N, F]. Metrics are per member."""
        rollouts = self.imagine(starts)
        loss, returns, weight, mean_return = self._actor_loss(rollouts, 1 - terminal)
        self.actor_optimiser.minimise(loss)

        critic_loss = self._critic_loss(rollouts.transitions.state.detach(), returns.detach(), weight.detach())
        self.critic_optimiser.minimise(critic_loss.sum())
        ema_update(self.slow_critics, self.critics, _SLOW_CRITIC_RATE)

        entropy = rollouts.entropy.detach().mean((1, 2))
        entropy_error = self.actor.entropy_error(entropy, self.settings.entropy).clamp(-1, 1)
        self.log_temperature.add_(_TEMPERATURE_RATE * entropy_error).clamp_(*_LOG_TEMPERATURES)
        return {
            "actor/return": mean_return.detach(),
            "actor/entropy": entropy.sum(-1),
            "critic/loss": critic_loss.detach(),
        }

    def imagine(self, starts: Tensor) -> ImaginedRollouts:
        shape = (self.settings.horizon, *starts.shape[:-1])
        action_noise = torch.randn(*shape, self._action_size, device=starts.device)
        state_noise = torch.randn(*shape, self._noise_size, device=starts.device)
        # With a gradient like every later state, so that one compiled step serves all. Choices need none.
        latent, steps = starts.detach().requires_grad_(self.actor.actions.continuous > 0), []
        for noises in zip(action_noise, state_noise, strict=True):
            sample, next_latent = self._imagine_step(latent, *noises)
            steps.append((latent, sample.action, next_latent, sample.entropy, sample.log_prob))
            latent = next_latent
        *transitions, entropy, log_prob = (torch.stack(values, 1) for values in zip(*steps, strict=True))
        return ImaginedRollouts(Transitions(*transitions), entropy, log_prob)

    @compiled
    def _imagine_step(self, latent: Tensor, action_noise: Tensor, state_noise: Tensor) -> tuple[ActionSample, Tensor]:
        # The actor's input carries no gradient; the state and action that enter the dynamics do.
        sample = self.actor.sample(latent.detach(), action_noise)
        action = sample.action if self.actor.actions.continuous else sample.action.detach()
        return sample._replace(action=action), self._predict(latent, action, state_noise)

    @compiled
    def _actor_loss(self, rollouts: ImaginedRollouts, alive: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """−(Σ weight · λ-return + temperature · entropy), with each stream's returns and the states' weights.

        Amounts take their gradient through the dynamics, and choices by REINFORCE.
        """
        imagined, horizon = rollouts.transitions, 1 / (1 - self.settings.discount)
        continues = self._continues(imagined.next_state)
        weight = survival(alive, continues.detach())
        pairs = zip(self._streams, self.slow_critics, strict=True)
        returns = [self._returns(stream, critic, imagined, continues) for stream, critic in pairs]
        total = torch.stack([stream.weight * each for stream, each in zip(self._streams, returns, strict=True)]).sum(0)
        gain = horizon * total + (self.log_temperature.exp()[:, None, None] * rollouts.entropy).sum(-1)
        if self.actor.actions.discrete_parts:
            gain = gain + rollouts.log_prob * horizon * (total - self.value(imagined.state)).detach()
        return -(weight * gain).mean((1, 2)).sum(), torch.stack(returns).detach(), weight, total.detach().mean((1, 2))

    def _returns(self, stream: RewardStream, critic: nn.Module, imagined: Transitions, continues: Tensor) -> Tensor:
        discount, value = stream.discount or self.settings.discount, critic(imagined.next_state).squeeze(-1)
        reward = (1 - discount) * stream.score(imagined)
        if stream.non_episodic:  # the model cannot imagine a reset, so what follows one is worth the average
            reward = reward + discount * (1 - continues) * value.detach().mean((1, 2), keepdim=True)
        return lambda_returns(reward, value, discount * continues, self.settings.td_lambda)

    @compiled
    def _critic_loss(self, latent: Tensor, returns: Tensor, weight: Tensor) -> Tensor:
        values = torch.stack([critic(latent).squeeze(-1) for critic in self.critics])
        return (weight * (values - returns).square()).sum(0).mean((1, 2))
