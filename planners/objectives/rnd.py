"""Random network distillation (Burda et al. 2019)."""

from dataclasses import dataclass

from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from planners.objectives.bonus import ObjectiveSettings
from worldmodel.core.config_types import Positive
from worldmodel.core.nn.layers import MLP

_UNITS, _FEATURES = 64, 32


@dataclass(frozen=True)
class RndSettings(ObjectiveSettings):
    clip: Positive | None = None
    """Normalised observations are clipped to this size. Without a limit, ever faster motion stays new for ever."""


class Rnd(Objective):
    """The error of a predictor of a fixed random network's output. Dying earns it nothing and costs it nothing."""

    non_episodic = capturable = True

    def __init__(self, sizes: Sizes, settings: RndSettings | None = None) -> None:
        super().__init__(sizes)
        self._clip = settings.clip if settings else None
        self.target = MLP(sizes.state, _UNITS, 2, _FEATURES, output_gain=2, normalise=False).requires_grad_(False)
        self.predictor = MLP(sizes.state, _UNITS, 2, _FEATURES)

    def learn(self, transitions: Transitions) -> Tensor:
        return self.score(transitions).mean()

    def score(self, transitions: Transitions) -> Tensor:
        state = transitions.next_state.clamp(-self._clip, self._clip) if self._clip else transitions.next_state
        error: Tensor = self.predictor(state) - self.target(state)
        return error.square().mean(-1)
