"""Plan2Explore's intrinsic reward: how far an ensemble's predictions of what follows lie apart."""

import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from worldmodel.model.ensemble import Ensemble, resampled
from worldmodel.model.world import WorldModel

_MEMBERS, _UNITS = 5, 64


class Disagreement(Objective):
    """Of the world model's own ensemble, over the noise that the model expects in that step.

    Violent motion is hard to predict however much of it has been seen. The spread alone would seek ever more of it.
    """

    reads = "latent"

    def __init__(self, model: WorldModel) -> None:
        super().__init__(Sizes(model.latent_size, model.action_size))
        # Methods, so that the weights stay the model's.
        self._spread, self._noise = model.ensemble.disagreement, model.rssm.expected_noise

    def score(self, transitions: Transitions) -> Tensor:
        return self._spread(transitions.state, transitions.action) / self._noise(transitions.next_state)


class FeatureDisagreement(Objective):
    """Of an ensemble on observations, for a learner that has no world model."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.ensemble = Ensemble(_MEMBERS, sizes.state, sizes.action, _UNITS, sizes.state)

    def learn(self, transitions: Transitions) -> Tensor:
        chosen = resampled(torch.Size([_MEMBERS, len(transitions.state)]), transitions.state.device)
        return self.ensemble.loss(*transitions, chosen)

    def score(self, transitions: Transitions) -> Tensor:
        return self.ensemble.disagreement(transitions.state, transitions.action)
