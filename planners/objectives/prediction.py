"""Bonuses from one forward model: its error, and the fall in its error."""

import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.layers import MLP

UNITS = 64
_OLDER_RATE = 0.02


def forward_error(model: MLP, state: Tensor, action: Tensor, next_state: Tensor) -> Tensor:
    error: Tensor = state + model(torch.cat([state, action], -1)) - next_state
    return error.square().mean(-1)


class PredictionError(Objective):
    """A forward model's squared error. It never falls on noise, so any noisy TV traps it."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.model = MLP(sizes.state + sizes.action, UNITS, 2, sizes.state)

    def learn(self, transitions: Transitions) -> Tensor:
        return forward_error(self.model, *transitions).mean()

    def score(self, transitions: Transitions) -> Tensor:
        return forward_error(self.model, *transitions)


class LearningProgress(PredictionError):
    """An older model's error less the current one's. It keeps its sign, so that noise averages to nothing.

    The older model is a moving average, which smooths the bonus. It only ever follows a better model,
    so forgetting and learning again earns nothing.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.older = target_copy(self.model)

    def learn(self, transitions: Transitions) -> Tensor:
        loss = super().learn(transitions)
        if loss < forward_error(self.older, *transitions).mean():
            ema_update(self.older, self.model, _OLDER_RATE)
        return loss

    def score(self, transitions: Transitions) -> Tensor:
        return forward_error(self.older, *transitions) - forward_error(self.model, *transitions)
