"""An actor and its critics, trained only on imagined rollouts, by gradients through the dynamics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.base import Planner
from planners.objectives.base import Objective, Transitions
from planners.returns import lambda_returns, survival
from worldmodel.model.learner import Metrics, Replayed
from worldmodel.model.world import WorldModel
from worldmodel.nn.acceleration import fused
from worldmodel.nn.copies import follow, slow_copy
from worldmodel.nn.distributions import Gaussian, squashed_sample
from worldmodel.nn.layers import MLP
from worldmodel.nn.optimiser import Soap
from worldmodel.quantities import Discount, Number, Positive, Share, Size

_MIN_DEVIATION = 0.1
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
    return_mix: Share = 0.9
    """λ."""
    entropy: Number = -0.6
    """The entropy per action dimension that the actor is held to. Uniform actions have 0.69."""
    learning_rate: Positive = 2e-3

    def product_size(self, members: int = 1) -> int:
        return members * self.starts * self.units**2


class Stream(NamedTuple):
    """One source of reward. Each has a critic of its own."""

    objective: Objective
    weight: float = 1.0


class ActorCritic(Planner):
    """M independent policies, trained as one batch, in a `model` that takes no gradient.

    Values are scaled by 1 − γ, so that they have the rewards' scale at any discount.
    """

    log_temperature: Tensor

    def __init__(self, model: WorldModel, streams: Sequence[Stream], settings: ActorSettings, members: int = 1) -> None:
        super().__init__()
        self.settings, self.members = settings, members
        # Bound methods, so that the model's weights are not counted among the planner's.
        self._predict, self._continues = model.rssm.predict, model.continues
        self._action_size, self._noise_size = model.action_size, model.rssm.stochastic

        def network(outputs: int) -> MLP:
            return MLP(model.latent_size, settings.units, 2, outputs, members, output_gain=0.01).to(model.device)

        self.objectives = nn.ModuleList(stream.objective for stream in streams)
        self._streams = list(streams)
        self.actor = network(2 * model.action_size)
        self.critics = nn.ModuleList(network(1) for _ in streams)
        self.slow_critics = slow_copy(self.critics)
        self.actor_optimiser = Soap(self.actor.parameters(), settings.learning_rate, clip=1)
        self.critic_optimiser = Soap(self.critics.parameters(), settings.learning_rate, clip=1)
        self.register_buffer("log_temperature", torch.full((members,), math.log(1e-2), device=model.device))

    def act(self, latent: Tensor, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        policy = self._policy(latent)
        return torch.tanh(policy.sample(torch.randn_like(policy.mean)) if explore else policy.mean), memory

    def value(self, latent: Tensor) -> Tensor:
        critics = zip(self._streams, self.slow_critics, strict=True)
        return torch.stack([stream.weight * critic(latent).squeeze(-1) for stream, critic in critics]).sum(0)

    def learn(self, replayed: Replayed) -> Metrics:
        metrics: Metrics = {}
        for stream in self._streams:
            metrics |= stream.objective.learn(replayed)
        latent, terminal = replayed.latent.flatten(0, 1), replayed.batch.terminal.flatten()
        chosen = torch.randint(len(latent), (self.members, self.settings.starts), device=latent.device)
        return metrics | {name: value.mean() for name, value in self.improve(latent[chosen], terminal[chosen]).items()}

    def improve(self, starts: Tensor, terminal: Tensor) -> Metrics:
        """One update of the actor and critics from states [M, N, F]. Metrics are per member."""
        imagined, entropy = self.imagine(starts)
        loss, returns, weight, metrics = self._actor_loss(imagined, entropy, 1 - terminal)
        self.actor_optimiser.minimise(loss)

        critic_loss = self._critic_loss(imagined.latent.detach(), returns.detach(), weight.detach())
        self.critic_optimiser.minimise(critic_loss.sum())
        follow(self.slow_critics, self.critics, _SLOW_CRITIC_RATE)

        metrics = {name: value.detach() for name, value in (metrics | {"critic/loss": critic_loss}).items()}
        shortfall = (self.settings.entropy - metrics["actor/entropy"]).clamp(-1, 1)
        self.log_temperature.add_(_TEMPERATURE_RATE * shortfall).clamp_(*_LOG_TEMPERATURES)
        return metrics

    def imagine(self, starts: Tensor) -> tuple[Transitions, Tensor]:
        """Rollouts [M, H, N, ...] of the actor in the model, and its entropy along them."""
        shape = (self.settings.horizon, *starts.shape[:-1])
        action_noise = torch.randn(*shape, self._action_size, device=starts.device)
        state_noise = torch.randn(*shape, self._noise_size, device=starts.device)
        # With a gradient like every later state, so that one compiled step serves all.
        latent, steps = starts.detach().requires_grad_(), []
        for noises in zip(action_noise, state_noise, strict=True):
            action, entropy, next_latent = self._imagine_step(latent, *noises)
            steps.append((latent, action, next_latent, entropy))
            latent = next_latent
        *transitions, entropies = (torch.stack(values, 1) for values in zip(*steps, strict=True))
        return Transitions(*transitions), entropies

    def _policy(self, latent: Tensor) -> Gaussian:
        mean, raw = self.actor(latent).chunk(2, -1)
        return Gaussian(mean, _MIN_DEVIATION + (1 - _MIN_DEVIATION) * torch.sigmoid(raw + 1))

    @fused
    def _imagine_step(self, latent: Tensor, action_noise: Tensor, state_noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The actor's input carries no gradient; the state and action that enter the dynamics do.
        action, entropy = squashed_sample(self._policy(latent.detach()), action_noise)
        return action, entropy, self._predict(latent, action, state_noise)

    @fused
    def _actor_loss(
        self, imagined: Transitions, entropy: Tensor, alive: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Metrics]:
        """−(Σ weight · λ-return + temperature · entropy), with each stream's returns and the states' weights."""
        discount, mix = self.settings.discount, self.settings.return_mix
        continues = self._continues(imagined.next_latent)
        weight = survival(alive, continues.detach())
        returns = []
        for stream, critic in zip(self._streams, self.slow_critics, strict=True):
            reward, value = stream.objective.score(imagined), critic(imagined.next_latent).squeeze(-1)
            returns.append(lambda_returns((1 - discount) * reward, value, discount * continues, mix))
        total = torch.stack([stream.weight * each for stream, each in zip(self._streams, returns, strict=True)]).sum(0)
        bonus = self.log_temperature.exp().view(-1, 1, 1) * self._action_size * entropy
        loss = -(weight * (total / (1 - discount) + bonus)).mean((1, 2)).sum()
        metrics = {"actor/return": total.detach().mean((1, 2)), "actor/entropy": entropy.detach().mean((1, 2))}
        return loss, torch.stack(returns).detach(), weight, metrics

    @fused
    def _critic_loss(self, latent: Tensor, returns: Tensor, weight: Tensor) -> Tensor:
        values = torch.stack([critic(latent).squeeze(-1) for critic in self.critics])
        return (weight * (values - returns).square()).sum(0).mean((1, 2))
