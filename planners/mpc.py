"""Model-predictive control: MPPI in the latent model, around the task policy."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import einsum, rearrange
from torch import Tensor

from planners.base import Planner
from planners.latent_policy import LatentPolicy
from worldmodel.core.config_types import Length, Positive, Size
from worldmodel.core.world_model import WorldModel


@dataclass(frozen=True)
class MpcSettings:
    samples: Length = 32
    """Plans that are imagined in each iteration."""
    horizon: Size = 4
    """Actions in each plan."""
    iterations: Size = 2
    """Rounds of sampling for each action."""
    deviation: Positive = 0.4
    """The standard deviation of the sampled corrections in the first iteration. Each later one halves it."""
    temperature: Positive = 0.5
    """The softmax's temperature, in standard deviations of the plans' returns, so that it suits any reward."""


class Mpc(Planner):
    """Plans corrections to the policy's actions, and closes each plan with the policy's critic.

    Corrected discrete actions are made one-hot again, so for them the weighted mean of the samples is a vote.
    An untrained policy acts near zero and values everything alike, which leaves plain MPPI.
    The state is the rest of the last plan, which warm-starts the next.
    """

    def __init__(
        self,
        model: WorldModel,
        reward: Callable[[Tensor, Tensor | None], Tensor],
        policy: LatentPolicy,
        settings: MpcSettings,
    ) -> None:
        super().__init__(model.action_size)
        self._model, self._reward, self._policy, self._settings = model, reward, policy, settings

    def initial_state(self, latent: Tensor) -> Tensor:
        return latent.new_zeros(len(latent), self._settings.horizon, self._model.action_size)

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        settings, plan, actions = self._settings, state, self._model.actions
        std = settings.deviation * (1 + actions.is_discrete)  # a class changes only past a difference of 1
        for iteration in range(settings.iterations):
            corrections = plan + std / 2**iteration * torch.randn(settings.samples, *plan.shape, device=plan.device)
            corrections[0], corrections[1] = 0, plan  # the policy itself, and the plan so far
            returns, corrections = self._imagined_returns(latent, corrections, mask, context)
            plan = einsum(mppi_weights(returns, settings.temperature), corrections, "s n, s n h a -> n h a")
        action = self._policy.act(latent, state, explore, mask, context)[0] + plan[:, 0]
        return actions.nearest(action, mask), torch.cat([plan[:, 1:], torch.zeros_like(plan[:, :1])], 1)

    def _imagined_returns(
        self, start: Tensor, corrections: Tensor, mask: Tensor | None, context: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns [S, N] of corrections [S, N, H, A], and the corrections as the action bounds left them."""
        samples, discount = len(corrections), self._policy.settings.discount
        latent = start.repeat(samples, 1)
        mask, context = (None if each is None else each.repeat(samples, 1) for each in (mask, context))
        total, weight, applied = latent.new_zeros(len(latent)), latent.new_ones(len(latent)), []
        for correction in rearrange(corrections, "s n h a -> h (s n) a"):
            proposed = self._policy.act(latent, correction, False, mask, context)[0]
            action = self._model.actions.nearest(proposed + correction, mask)
            latent, mask = self._model.dynamics.imagine_step(latent, action), None  # later masks are not known
            total += weight * (1 - discount) * self._reward(latent, context)
            weight *= discount * self._model.continues(latent)
            applied.append(action - proposed)
        total += weight * self._policy.value(latent, context)
        return total.view(samples, -1), rearrange(torch.stack(applied), "h (s n) a -> s n h a", s=samples)


def mppi_weights(returns: Tensor, temperature: float) -> Tensor:
    """softmax(G / (temperature · std G)) over the samples, axis 0."""
    centred = returns - returns.mean(0)
    return torch.softmax(centred / (temperature * centred.square().mean(0).sqrt() + 1e-12), 0)
