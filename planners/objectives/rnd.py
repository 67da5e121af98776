"""Random network distillation (Burda et al. 2019)."""

from dataclasses import dataclass

from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from planners.objectives.bonus import ObjectiveSettings
from worldmodel.core.config_types import Number
from worldmodel.core.nn.layers import MLP

_UNITS, _FEATURES = 64, 32


class Rnd(Objective):
    """The error of a predictor of a fixed random network's output. Dying earns it nothing and costs it nothing."""

    non_episodic = capturable = True

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.target = MLP(sizes.state, _UNITS, 2, _FEATURES, output_gain=2, normalise=False).requires_grad_(False)
        self.predictor = MLP(sizes.state, _UNITS, 2, _FEATURES)

    def learn(self, transitions: Transitions) -> Tensor:
        return self.score(transitions).mean()

    def score(self, transitions: Transitions) -> Tensor:
        error: Tensor = self.predictor(transitions.next_state) - self.target(transitions.next_state)
        return error.square().mean(-1)


@dataclass(frozen=True)
class NoveltySettings(ObjectiveSettings):
    entropy: Number | None = -1.5
    """In place of `actor.entropy`, when it learns from real transitions. Getting up takes actions near their bounds."""


class Novelty(Rnd):
    """The same bonus. An actor that seeks nothing else learns it from real transitions, and not in imagination."""
