"""An actor and its critics, trained only on imagined rollouts."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from planners.latent_policy import ActorSettings, ImaginedRollouts, LatentPolicy
from planners.objectives.base import Transitions
from planners.returns import lambda_returns, survival
from planners.reward_streams import RewardStream, named_metrics
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.world_model import WorldModel

_SLOW_CRITIC_RATE = 0.05


class ActorCritic(LatentPolicy):
    """It has a critic for each of its reward streams."""

    def __init__(
        self,
        model: WorldModel,
        streams: Sequence[RewardStream],
        settings: ActorSettings,
        members: int = 1,
        context_size: int = 0,
    ) -> None:
        super().__init__(model, settings, members, context_size, settings.starts)
        self.streams, self._streams = nn.ModuleList(streams), list(streams)
        self.capturable = self.portable = all(stream.capturable for stream in streams)
        inputs = model.latent_size + context_size
        critics = (MLP(inputs, settings.units, 2, 1, members, output_gain=0.01) for _ in streams)
        self.critics = nn.ModuleList(critics).to(model.device)
        self.slow_critics = target_copy(self.critics)
        self.critic_optimiser = self.optimiser_of(self.critics)

    def value(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        return self._total(self._values(self.slow_critics, with_context(latent, context)))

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
        followed = [stream.follow(rollouts.transitions, rollouts.context) for stream in self._streams]
        return {name: value for each in followed for name, value in each.items()} | {
            "actor/return": mean_return.detach(),
            "actor/entropy": self.hold_entropy(rollouts.entropy.flatten(1, 2)),
            "critic/loss": critic_loss.detach(),
        }

    def _actor_loss(self, rollouts: ImaginedRollouts, alive: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """−(Σ weight · λ-return + temperature · entropy − roughness), with the streams' returns and states' weights.

        Continuous actions take their gradient through the dynamics, and discrete ones by REINFORCE.
        """
        imagined, horizon = rollouts.transitions, 1 / (1 - self.settings.discount)
        continues = self._continues(imagined.next_state)
        weight = survival(alive, continues.detach())
        scores = [stream.score(imagined, rollouts.context) for stream in self._streams]
        values = self._values(self.slow_critics, with_context(imagined.next_state, rollouts.context))
        returns = [self._returns(*parts, continues) for parts in zip(self._streams, scores, values, strict=True)]
        total = self._total(returns)
        gain = horizon * total + self.entropy_bonus(rollouts.entropy)
        if self.actor.actions.discrete_parts:
            advantage = total - self.value(imagined.state, rollouts.context)
            gain = gain + rollouts.log_prob * horizon * advantage.detach()
        loss = (self.roughness(rollouts, scores[0]) - (weight * gain).mean((1, 2))).sum()
        return loss, torch.stack(returns).detach(), weight, total.detach().mean((1, 2))

    _compiled_actor_loss = compiled(_actor_loss)

    def _values(self, critics: nn.ModuleList, inputs: Tensor) -> list[Tensor]:
        return [each.value_of(critic(inputs).squeeze(-1)) for each, critic in zip(self._streams, critics, strict=True)]

    def _total(self, values: list[Tensor]) -> Tensor:
        return torch.stack([stream.weighted(each) for stream, each in zip(self._streams, values, strict=True)]).sum(0)

    def _returns(self, stream: RewardStream, score: Tensor, value: Tensor, continues: Tensor) -> Tensor:
        discount = stream.discount or self.settings.discount
        reward = (1 - discount) * score
        if stream.non_episodic:  # the model cannot imagine a reset, so what follows one is worth the average
            reward = reward + discount * (1 - continues) * value.detach().mean((1, 2), keepdim=True)
        return lambda_returns(reward, value, discount * continues, self.settings.td_lambda)

    @compiled
    def _critic_loss(self, inputs: Tensor, returns: Tensor, weight: Tensor) -> Tensor:
        values = torch.stack(self._values(self.critics, inputs))
        return (weight * (values - returns).square()).sum(0).mean((1, 2))
