"""An actor-critic whose values come from real transitions, for models that a policy could exploit."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.latent_policy import ActorSettings, ImaginedRollouts, LatentPolicy
from planners.returns import lambda_returns
from planners.reward_head import Constraint, RewardHead
from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.layers import MLP, with_context
from worldmodel.core.world_model import WorldModel

_SLOW_CRITIC_RATE = 0.1
_SHORTENING, _FEWER_STARTS = 3, 2 / 3
"""Rollouts are shorter and fewer than where imagination is trusted, which leaves time for the real transitions."""
_IMAGINED_SHARE = 0.5
"""The weight of imagined returns in the actor's objective. The rest is on the critics' value of its first action."""
_FORGIVEN = 0.5
"""With none, an explorer's stumbles make keeping balance look hopeless. With all, untried actions are overrated."""
_CONSERVATISM = 0.003
"""The weight of a loss that lowers the value of the actor's action, and raises that of the one really taken."""
_IMPATIENCE = 4
"""Imagined rewards count this many times. Else the actor holds a pose that the critics overrate, and earns nothing."""


class RealSteps(NamedTuple):
    """Two real actions in a row, [M, 2, N, ...]: the states that they led to, and what came with those."""

    latent: Tensor
    reward: Tensor
    """[S, M, 2, N]: the reward, and then the constraint's if there is one."""
    terminal: Tensor
    joined: Tensor
    """[M, N], false where the second is from another episode, and so does not count."""


class RealValueActorCritic(LatentPolicy):
    """Two critics learn Q(s, a) by temporal differences on real transitions alone.

    They read the model's afterstate of s and a, not the two themselves. So the model tells them what an action does,
    which a scalar reward is slow to teach, while its errors never enter their targets.
    Given a `reward`, the actor also learns through short imagined rollouts, which the critics close.
    Where the second real action did worse than the actor would have, part of that loss is then forgiven,
    and actions that the data lacks are marked down.
    A `constraint` has an output of its own in each critic.
    `pessimism` moves the targets from the critics' mean to the lower one.
    With `non_episodic`, what follows a termination is worth the average value.
    """

    def __init__(
        self,
        model: WorldModel,
        reward: RewardHead | None,
        settings: ActorSettings,
        members: int = 1,
        context_size: int = 0,
        constraint: Constraint | None = None,
        pessimism: float = 1,
        non_episodic: bool = False,
    ) -> None:
        rollouts = 0 if reward is None else math.ceil(_FEWER_STARTS * settings.starts)
        super().__init__(model, settings, members, context_size, rollouts)
        self._rollouts = rollouts
        self.reward, self._pessimism, self._non_episodic = reward, pessimism, non_episodic
        self._afterstate, self._afterstate_of = model.dynamics.afterstate, model.dynamics.afterstate_of
        self.constraint = constraint
        inputs, outputs = model.dynamics.afterstate_size + context_size, 2 if constraint else 1
        critics = (MLP(inputs, settings.units, 2, outputs, members, output_gain=0.01) for _ in range(2))
        self.critics = nn.ModuleList(critics).to(model.device)
        self.slow_critics = target_copy(self.critics)
        self.critic_optimiser = self.optimiser_of(self.critics)

    def value(self, latent: Tensor, context: Tensor | None = None) -> Tensor:
        action = self.actor.mode(latent, context)
        return self._total(_values(self.slow_critics, self._afterstate(latent, action), context).mean(0))

    def fit_values(self, steps: RealSteps, context: Tensor | None = None) -> Metrics:
        """One update of the critics. Each metric has a value for each member."""
        loss = self._critic_loss(steps, self._action_noise(steps.joined), context)
        self.critic_optimiser.minimise(loss.sum())
        ema_update(self.slow_critics, self.critics, _SLOW_CRITIC_RATE)
        return {"critic/loss": loss.detach()}

    def improve(self, latent: Tensor, terminal: Tensor, context: Tensor | None = None) -> Metrics:
        """One update of the actor from real states [M, N, F]. The first of them also begin rollouts."""
        gain, value, entropy = self._first_action_gain(latent, 1 - terminal, self._action_noise(terminal), context)
        metrics: Metrics = {}
        if self.reward is not None:
            some = slice(self._rollouts)
            horizon = math.ceil(self.settings.horizon / _SHORTENING)
            rollouts = self.imagine(latent[:, some], None if context is None else context[:, some], horizon + 1)
            gain = gain + self._imagined_gain(rollouts, 1 - terminal[:, some])
            metrics = (
                self.constraint.reprice(rollouts.transitions.next_state, rollouts.context) if self.constraint else {}
            )
        self.actor_optimiser.minimise(-gain.sum())
        return metrics | {"actor/return": value, "actor/entropy": self.hold_entropy(entropy)}

    def _total(self, values: Tensor) -> Tensor:
        """[S, ...] to [...]"""
        return values[0] + self.constraint.price * values[1] if self.constraint else values[0]

    def _cautious_value(self, afterstate: Tensor, context: Tensor | None) -> Tensor:
        values = _values(self.slow_critics, afterstate, context)
        return torch.lerp(values.mean(0), values.amin(0), self._pessimism)

    def _action_noise(self, like: Tensor) -> Tensor:
        return torch.randn(*like.shape, self.action_size, device=like.device)

    def _sampled_afterstate(self, latent: Tensor, noise: Tensor, context: Tensor | None) -> Tensor:
        return self._afterstate(latent, self.actor.sample(latent, noise, context).action)

    def _return(self, steps: RealSteps, afterstate: Tensor, context: Tensor | None) -> Tensor:
        """Of the real steps that count, and of the actor from there on, whose first action leads to `afterstate`."""
        value = self._cautious_value(afterstate, context)
        ending = value.mean(-1, keepdim=True) * self._non_episodic
        return two_step_return(steps, value, ending, self.settings.discount)

    @compiled
    def _critic_loss(self, steps: RealSteps, noise: Tensor, context: Tensor | None) -> Tensor:
        first, second = steps.latent.unbind(1)
        with torch.no_grad():
            last = torch.where(steps.joined.unsqueeze(-1), second, first)
            target = self._return(steps, self._sampled_afterstate(last, noise, context), context)
            if self.reward is not None:
                chosen = self._sampled_afterstate(first, noise, context)
                own = self._return(steps._replace(joined=torch.zeros_like(steps.joined)), chosen, context)
                target = target.lerp(own, _FORGIVEN * (self._total(own) > self._total(target)))
        loss = (_values(self.critics, self._afterstate_of(first), context) - target).square()
        if self.reward is not None:
            lead = _values(self.critics, chosen, context) - _values(self.critics, self._afterstate_of(second), context)
            loss = loss + _CONSERVATISM * steps.joined * lead
        return loss.sum((0, 1)).mean(1)

    @compiled
    def _first_action_gain(
        self, latent: Tensor, alive: Tensor, noise: Tensor, context: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Q(s, a) + temperature · entropy for the actor's own a, with the mean of Q and the entropies."""
        action, entropy, log_prob, _ = self.actor.sample(latent, noise, context)
        value = self._total(_values(self.slow_critics, self._afterstate(latent, action), context).mean(0))
        share = 1 - _IMAGINED_SHARE if self.reward is not None else 1
        gain = share * self._with_score_function(value, log_prob, latent, context) + self.entropy_bonus(entropy)
        return (alive * gain).mean(1), value.detach().mean(1), entropy.detach()

    @compiled
    def _imagined_gain(self, rollouts: ImaginedRollouts, alive: Tensor) -> Tensor:
        """The λ-return of the first state. The last step is imagined only for its afterstate."""
        assert self.reward is not None
        (states, _, after), context, discount = rollouts.transitions, rollouts.context, self.settings.discount
        value = self._total(self._cautious_value(self._afterstate_of(after[:, 1:]), context))
        rewards = torch.stack([head(after[:, :-1], context) for head in (self.reward, self.constraint) if head])
        reward, continues = _IMPATIENCE * (1 - discount) * self._total(rewards), self._continues(after[:, :-1])
        returns = lambda_returns(reward, value, discount * continues, self.settings.td_lambda**_SHORTENING)[:, 0]
        first_context = None if context is None else context[:, 0]
        gain = self._with_score_function(returns, rollouts.log_prob[:, 0], states[:, 0], first_context)
        return _IMAGINED_SHARE * (alive * gain).mean(1) - self.roughness(rollouts, rewards[0])

    def _with_score_function(self, value: Tensor, log_prob: Tensor, latent: Tensor, context: Tensor | None) -> Tensor:
        """`value` as a sum of rewards, whose gradient also reaches discrete actions, by REINFORCE."""
        if self.actor.actions.discrete_parts:
            value = value + log_prob * (value - self.value(latent, context)).detach()
        return value / (1 - self.settings.discount)


def two_step_return(steps: RealSteps, value: Tensor, ending: Tensor, discount: float) -> Tensor:
    """(1 − γ)·r[0] + γ·((1 − γ)·r[1] + γ·v), or one step of that where the two are not joined.

    `value` is that of the last state that counts. After a termination, `ending` stands for all that would follow.
    """

    def step_back(t: int, later: Tensor) -> Tensor:
        return torch.lerp(steps.reward[..., t, :], torch.lerp(later, ending, steps.terminal[:, t]), discount)

    return step_back(0, torch.where(steps.joined, step_back(1, value), value))


def _values(critics: nn.ModuleList, afterstate: Tensor, context: Tensor | None) -> Tensor:
    """[critics, S, M, ...]"""
    return torch.stack([critic(with_context(afterstate, context)).movedim(-1, 0) for critic in critics])
