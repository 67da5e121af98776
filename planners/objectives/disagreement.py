"""Plan2Explore's intrinsic reward: how far an ensemble's predictions of what follows lie apart."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from planners.objectives.bonus import ObjectiveSettings
from worldmodel.core.config_types import Weight
from worldmodel.core.ensemble import Ensemble, resampled, spread
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.world_model import WorldModel

_MEMBERS, _UNITS = 5, 64
_AVERAGE_RATE, _SMALL_ERROR = 0.1, 0.01


@dataclass(frozen=True)
class DisagreementSettings(ObjectiveSettings):
    measure: Literal["std", "variance"] = "std"
    """How the spread of the ensemble's predictions is measured."""
    noise_power: Weight | None = None
    """The spread is divided by this power of the noise that the model expects. By default it is 1, or 0.5 where all
    actions are discrete. With 0 the reward is the plain spread."""


class Disagreement(Objective):
    """The disagreement of the world model's own ensemble, over the noise that the model expects in that step.

    Violent motion is hard to predict however much of it has been seen. The spread alone would seek ever more of it.
    But the model expects noise at a frontier too, so where all actions are discrete, as in a maze, its root is used.
    """

    reads, capturable = "latent", True

    def __init__(self, model: WorldModel, settings: DisagreementSettings) -> None:
        super().__init__(Sizes(model.latent_size, model.action_size))
        # Methods, so that the weights stay the model's.
        self._predict, self._noise = model.ensemble.forward, model.dynamics.expected_noise
        self._measure, self._power = settings.measure, settings.noise_power
        if self._power is None:
            self._power = 1 if model.actions.continuous else 0.5

    def score(self, transitions: Transitions) -> Tensor:
        predictions = self._predict(transitions.state, transitions.action)
        apart = spread(predictions) if self._measure == "std" else predictions.var(0).mean(-1)
        return apart / self._noise(transitions.next_state) ** self._power if self._power else apart


class FeatureDisagreement(Objective):
    """The disagreement of an ensemble on observations, for a learner that has no world model.

    On noise, members never settle: each batch pulls them apart anew, and each input is new. So a feature counts for
    less, going in and coming out, the larger its error stays, and moving averages of the members are compared.
    """

    errors: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.ensemble = Ensemble(_MEMBERS, sizes.state, sizes.action, _UNITS, sizes.state)
        self.averages = target_copy(self.ensemble)
        self.register_buffer("errors", torch.zeros(sizes.state))

    def learn(self, transitions: Transitions) -> Tensor:
        chosen = resampled(torch.Size([_MEMBERS, len(transitions.state)]), transitions.state.device)
        trust = self._trust()
        errors: Tensor = (
            self.ensemble(transitions.state * trust, transitions.action) - transitions.next_state
        ).square()
        self.errors.lerp_(errors.detach().mean((0, 1)), _AVERAGE_RATE)
        ema_update(self.averages, self.ensemble, _AVERAGE_RATE)
        return ((errors * trust.square()).mean(-1) * chosen).mean()

    def score(self, transitions: Transitions) -> Tensor:
        trust = self._trust()
        return spread(self.averages(transitions.state * trust, transitions.action) * trust).square()

    def _trust(self) -> Tensor:
        return (1 + self.errors / _SMALL_ERROR).rsqrt()
