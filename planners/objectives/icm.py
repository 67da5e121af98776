"""The intrinsic curiosity module (Pathak et al. 2017)."""

import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from planners.objectives.prediction import UNITS, forward_error
from worldmodel.core.nn.layers import MLP

_FEATURES, _FORWARD_SHARE = 16, 0.2


class Icm(Objective):
    """½‖φ̂(s′) − φ(s′)‖², in features φ that learn only what tells which action was taken."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.features = MLP(sizes.state, UNITS, 1, _FEATURES)
        self.inverse = MLP(2 * _FEATURES, UNITS, 1, sizes.action)
        self.dynamics = MLP(_FEATURES + sizes.action, UNITS, 2, _FEATURES)

    def learn(self, transitions: Transitions) -> Tensor:
        before, action, after = self._embed(transitions)
        inverse: Tensor = (self.inverse(torch.cat([before, after], -1)) - action).square().mean()
        forward = forward_error(self.dynamics, before.detach(), action, after.detach()).mean()
        return (1 - _FORWARD_SHARE) * inverse + _FORWARD_SHARE * forward

    def score(self, transitions: Transitions) -> Tensor:
        return forward_error(self.dynamics, *self._embed(transitions)) * _FEATURES / 2

    def _embed(self, transitions: Transitions) -> Transitions:
        return Transitions(self.features(transitions.state), transitions.action, self.features(transitions.next_state))
