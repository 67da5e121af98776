"""Plan2Explore's intrinsic reward."""

import torch
from torch import Tensor

from planners.objectives.base import Objective, Transitions
from worldmodel.model.learner import Metrics, Replayed
from worldmodel.model.world import WorldModel

_SCALE_RATE = 0.02


class Disagreement(Objective):
    """The ensemble's spread over its running mean on replayed transitions."""

    scale: Tensor

    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self._spread = model.ensemble.disagreement  # a method, so that the weights stay the model's
        self.register_buffer("scale", torch.ones((), device=model.device))

    @torch.no_grad()
    def learn(self, replayed: Replayed) -> Metrics:
        # One time step of the batch is sample enough for a running mean.
        spread = self._spread(replayed.latent[-2], replayed.batch.action[-1]).mean()
        self.scale.lerp_(spread, _SCALE_RATE)
        return {"ensemble/disagreement": spread}

    def score(self, transitions: Transitions) -> Tensor:
        return self._spread(transitions.latent, transitions.action) / self.scale
