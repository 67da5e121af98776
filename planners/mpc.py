"""Model-predictive control: MPPI in the latent model, around the task policy."""

from dataclasses import dataclass

import torch
from einops import einsum, rearrange, repeat
from torch import Tensor

from planners.actor_critic import ActorCritic
from planners.base import Planner
from planners.reward_head import RewardHead
from worldmodel.core.config_types import Length, Positive, Size
from worldmodel.core.world_model import WorldModel


@dataclass(frozen=True)
class MpcSettings:
    samples: Length = 32
    horizon: Size = 4
    iterations: Size = 2
    deviation: Positive = 0.4
    """Of the sampled corrections at the first iteration. Each later one halves it."""
    temperature: Positive = 0.5
    """In standard deviations of the samples' returns, so that it suits rewards of any scale."""


class Mpc(Planner):
    """Plans corrections to the policy's actions, and closes each plan with the policy's critic.

    Corrected choices are made one-hot again, so for them the weighted mean of the samples is a vote.
    An untrained policy acts near zero and values everything alike, which leaves plain MPPI.
    The memory is the rest of the last plan, which warm-starts the next.
    """

    def __init__(self, model: WorldModel, reward: RewardHead, policy: ActorCritic, settings: MpcSettings) -> None:
        super().__init__()
        self._model, self._reward, self._policy, self._settings = model, reward, policy, settings

    def initial_state(self, latent: Tensor) -> Tensor:
        return latent.new_zeros(len(latent), self._settings.horizon, self._model.action_size)

    def act(self, latent: Tensor, planner_state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        settings, plan, actions = self._settings, planner_state, self._model.actions
        deviation = settings.deviation * (1 + actions.is_discrete)  # a choice changes only past a difference of 1
        for iteration in range(settings.iterations):
            noise = torch.randn(settings.samples, *plan.shape, device=plan.device)
            corrections = plan + deviation / 2**iteration * noise
            corrections[0], corrections[1] = 0, plan  # the policy itself, and the plan so far
            returns, corrections = self._imagined_returns(latent, corrections)
            plan = einsum(mppi_weights(returns, settings.temperature), corrections, "s n, s n h a -> n h a")
        action = self._policy.act(latent, planner_state, explore)[0] + plan[:, 0]
        return actions.nearest(action), torch.cat([plan[:, 1:], torch.zeros_like(plan[:, :1])], 1)

    def _imagined_returns(self, start: Tensor, corrections: Tensor) -> tuple[Tensor, Tensor]:
        """Returns [S, N] of corrections [S, N, H, A], and the corrections as the action bounds left them."""
        samples, discount = len(corrections), self._policy.settings.discount
        latent = repeat(start, "n f -> (s n) f", s=samples)
        total, weight, applied = latent.new_zeros(len(latent)), latent.new_ones(len(latent)), []
        for correction in rearrange(corrections, "s n h a -> h (s n) a"):
            proposed = self._policy.act(latent, correction, explore=False)[0]
            action = self._model.actions.nearest(proposed + correction)
            next_latent = self._model.rssm.predict(latent, action)
            total += weight * (1 - discount) * self._reward(next_latent)
            weight *= discount * self._model.continues(next_latent)
            applied.append(action - proposed)
            latent = next_latent
        total += weight * self._policy.value(latent)
        return total.view(samples, -1), rearrange(torch.stack(applied), "h (s n) a -> s n h a", s=samples)


def mppi_weights(returns: Tensor, temperature: float) -> Tensor:
    """softmax(G / (temperature · std G)) over the samples, axis 0."""
    centred = returns - returns.mean(0)
    return torch.softmax(centred / (temperature * centred.square().mean(0).sqrt() + 1e-12), 0)
