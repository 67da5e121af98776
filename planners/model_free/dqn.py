"""DQN, which explores by ε, by bootstrapped heads, by noisy weights or by a bonus."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from planners.model_free.base import ModelFreePlanner, Start
from planners.model_free.q_network import QNetwork
from planners.model_free.replay import BalancedBuffer, TransitionBuffer
from planners.objectives.base import Objective, Transitions
from planners.objectives.bonus import Bonus
from planners.objectives.features import Features
from tasks.envs.recorder import StepResult
from worldmodel.core.config_types import Discount, Fraction, Positive, Size, Weight
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.soap import Soap

_MASK_SHARE = 0.5
_MOMENTUM = 0.5
"""Targets move with every update. With the usual 0.9, values overshoot by more than the gaps between actions."""


@dataclass(frozen=True)
class DqnSettings:
    units: Size = 64
    """The width of the Q-network's hidden layers."""
    batch: Size = 128
    """The transitions in each update."""
    capacity: Size = 50_000
    """The latest transitions that the replay holds."""
    actions_per_update: Size = 8
    """The actions taken between two updates."""
    learning_rate: Positive = 2e-3
    """The optimiser's step size."""
    target_rate: Fraction = 0.3
    """How fast a moving average follows the weights. It gives the targets and acts, free of the optimiser's jitter."""
    discount: Discount = 0.99
    """The discount of the task's reward."""
    bonus_discount: Discount = 0.95
    """The discount of the exploration bonus."""
    epsilon: Fraction = 0.1
    """The chance of a uniformly random action."""
    heads: Size = 1
    """With several, each learns from its own half of the transitions, and one acts for a whole episode."""
    prior: Weight = 0.0
    """The scale of a fixed random network that is added to each head."""
    noisy: bool = False
    """Whether the last two layers have learned noise on their weights, as in NoisyNet."""


class Dqn(ModelFreePlanner):
    """The task's reward and the bonus each have a value of their own. Actions are greedy in their weighted sum."""

    start: Tensor

    def __init__(
        self,
        features: Features,
        settings: DqnSettings,
        task_weight: float,
        objective: Objective | None = None,
        bonus_weight: float = 1,
    ) -> None:
        super().__init__()
        state, actions, _ = features.sizes
        self.features, self._settings, self._actions = features, settings, np.eye(actions, dtype=np.float32)
        self.bonus = Bonus(objective, torch.device("cpu")) if objective else None
        self._weights = torch.tensor([task_weight, bonus_weight] if objective else [task_weight], dtype=torch.float32)
        shape = settings.heads, len(self._weights), actions
        self.network = QNetwork(state, settings.units, shape, settings.prior, settings.noisy, features.all_flags)
        self.target, self.acting = target_copy(self.network), target_copy(self.network) if settings.noisy else None
        weights = [weight for weight in self.network.parameters() if weight.requires_grad]
        self.optimiser = Soap(weights, settings.learning_rate, clip=10, members=False, momentum=_MOMENTUM)
        # State, action, next state, reward, terminal, the bonus when it was fresh, and each head's mask.
        # An action's column is lowered by 2 if the next state rules it out, so rows keep one width with or without.
        self._widths = [state, actions, state, 1, 1, 1, settings.heads]
        # A bonus must see each transition as often as it happened.
        size = settings.capacity, sum(self._widths)
        self.buffer = TransitionBuffer(*size) if objective else BalancedBuffer(*size, key_width=state + actions)
        self.register_buffer("start", torch.zeros(1, state))

    def begin(self, seed: int) -> Start:
        start = super().begin(seed)
        self._head, self._first = self.random.randrange(self._settings.heads), True
        if self.acting:  # it keeps one draw of noise for the episode, while each update draws its own
            self.acting.redraw()
        return start

    @torch.no_grad()
    def act(self, observation: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        allowed = np.arange(len(self._actions)) if mask is None else np.flatnonzero(mask)
        if self.random.random() < self._settings.epsilon:
            chosen = allowed[self.random.randrange(len(allowed))]
        else:
            values = (self.acting or self.target)(self.features(_row(observation)))
            chosen = allowed[(self._weights @ values[0, self._head]).numpy()[allowed].argmax()]
        return np.asarray(self._actions[chosen])

    def watch(
        self, observation: np.ndarray, action: np.ndarray, outcome: StepResult, snapshot: Callable[[], np.ndarray]
    ) -> None:
        settings, count = self._settings, int(self.buffer.count)
        self.features.track(_row(outcome.observation))
        shrink = self.features.shrink
        fresh = Transitions(shrink(_row(observation)), _row(action), shrink(_row(outcome.observation)))
        if self._first:
            self.start.copy_(fresh.state)
        masks = [settings.heads == 1 or self.random.random() < _MASK_SHARE for _ in range(settings.heads)]
        rest = [outcome.reward if self._weights[0] else 0, outcome.terminated, self._watch_bonus(fresh), *masks]
        marked = fresh.action if outcome.mask is None else fresh.action - 2 * _row(~outcome.mask)
        self.buffer.add(torch.cat([fresh.state, marked, fresh.next_state, _row(np.array(rest))], 1)[0])
        self._first = False
        if count >= settings.batch and count % settings.actions_per_update == 0:
            self._learn(self.buffer.sample(settings.batch))

    @torch.no_grad()
    def _watch_bonus(self, fresh: Transitions) -> float:
        if not self.bonus:
            return 0
        objective, seen = self.bonus.objective, self._for_bonus(fresh)
        score = float(objective.score(seen)) if objective.episodic and not self._first else 0
        objective.watch(seen, torch.tensor([float(self._first)]))
        return score

    def _for_bonus(self, shrunk: Transitions) -> Transitions:
        assert self.bonus
        return shrunk if self.bonus.objective.reads == "observation" else self._standard(shrunk)

    def _standard(self, shrunk: Transitions) -> Transitions:
        standardise = self.features.standardise
        return Transitions(standardise(shrunk.state), shrunk.action, standardise(shrunk.next_state))

    def _learn(self, rows: Tensor) -> None:
        settings, (*parts, reward, terminal, stored, mask) = self._settings, rows.split(self._widths, 1)
        ruled_out = parts[1] < 0
        shrunk, metrics = Transitions(parts[0], parts[1] + 2 * ruled_out, parts[2]), dict[str, Tensor]()
        state, action, next_state = self._standard(shrunk)
        self.network.redraw()
        self.target.redraw()
        future = self._future(next_state, ruled_out)
        targets = [reward + settings.discount * (1 - terminal) * future[..., 0]]
        if self.bonus:
            given = stored[:, 0] if self.bonus.objective.episodic else None
            scores, metrics = self.bonus.learn(self._for_bonus(shrunk), given)
            after = self._future(self.features.standardise(self.start))[..., 1] * self.bonus.objective.non_episodic
            discount = settings.bonus_discount
            targets.append((1 - discount) * scores[:, None] + discount * torch.lerp(future[..., 1], after, terminal))
        values = (self.network(state) * action[:, None, None]).sum(-1)
        loss = ((values - torch.stack(targets, -1)).square().sum(-1) * mask).mean()
        self.optimiser.minimise(loss)
        self.updates += 1
        ema_update(self.target, self.network, settings.target_rate)
        if self.acting:
            self.acting.load_state_dict(self.target.state_dict())
        self.metrics |= {name: value.item() for name, value in (metrics | {"q/loss": loss}).items()}

    @torch.no_grad()
    def _future(self, state: Tensor, ruled_out: Tensor | None = None) -> Tensor:
        """The target network's values [N, heads, streams] of the allowed action that each head prefers."""
        values: Tensor = self.target(state)
        scores = self._weights @ values
        best = (scores if ruled_out is None else scores.masked_fill(ruled_out[:, None], -torch.inf)).argmax(-1)
        return values.take_along_dim(best[..., None, None], -1).squeeze(-1)


def _row(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.float32)[None])
