"""How a model with residual dynamics learns, and the choice of a model's learner."""

import torch
from torch import Tensor

from worldmodel.core.model_learner import EncodedBatch, LearnerSettings, Metrics, ModelLearner
from worldmodel.core.nn.compute import compiled
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.residual import ResidualDynamics
from worldmodel.core.rssm_learner import RssmLearner
from worldmodel.core.world_model import WorldModel

_ROUNDED, _WEIGHT = 0.25, 30.0


def learner_for(model: WorldModel, settings: LearnerSettings) -> ModelLearner:
    return (ResidualLearner if model.observes_state else RssmLearner)(model, settings)


class ResidualLearner(ModelLearner):
    """It minimises absolute errors, in each value's typical changes.

    Squared ones would spread each rare collision over its neighbours, as a pull at a distance that policies then use.
    The ensemble predicts those changes too.
    """

    def __init__(self, model: WorldModel, settings: LearnerSettings) -> None:
        super().__init__(model, settings)
        assert isinstance(model.dynamics, ResidualDynamics)
        self._dynamics = (model.dynamics,)  # in a tuple, its weights are not counted twice

    def learn_model(self, batch: Batch, start: Tensor | None = None) -> tuple[EncodedBatch, Metrics]:
        normaliser, dynamics = self.model.normaliser, self._dynamics[0]
        normaliser.track(batch.observation)
        seen = normaliser(batch.observation)
        dynamics.square_change.lerp_(_changes(seen, batch.first).square().mean((0, 1)) + 1e-8, normaliser.rate)
        loss, latent, metrics = self._residual_loss(seen, batch.action, batch.terminal, batch.first)
        self.optimiser.minimise(loss)
        return self._encoded(batch, seen, latent), metrics

    @torch.no_grad()
    def encode(self, batch: Batch) -> EncodedBatch:
        seen = self.model.normaliser(batch.observation)
        return self._encoded(batch, seen, self._states(seen, batch.action, batch.first))

    def _encoded(self, batch: Batch, seen: Tensor, latent: Tensor) -> EncodedBatch:
        return EncodedBatch(batch, latent, torch.asinh(_changes(seen, batch.first) / self._dynamics[0].typical_change))

    def _states(self, seen: Tensor, action: Tensor, first: Tensor) -> Tensor:
        """All of time at once, since no state depends on more than the observation before it."""
        dynamics = self._dynamics[0]
        before = torch.nn.functional.pad(seen.roll(1, 0), (dynamics.afterstate_size, 0))
        return dynamics.observe(before, action, seen, first)[0]

    @compiled
    def _residual_loss(
        self, seen: Tensor, action: Tensor, terminal: Tensor, first: Tensor
    ) -> tuple[Tensor, Tensor, Metrics]:
        dynamics, latent, follows = self._dynamics[0], self._states(seen, action, first), 1 - first
        prior = dynamics.prior(latent)[1]
        miss = prior.mean - seen
        parts = {
            "prediction": ((miss / dynamics.typical_change).square() + _ROUNDED**2).sqrt().mean(-1) * follows,
            # Laplace's likelihood, by which the prior's width is the mean absolute miss.
            "spread": (miss.detach().abs() / prior.std + prior.std.log()).mean(-1) * follows,
            "continuation": self._continuation_loss(latent.detach(), terminal),
        }
        loss = _WEIGHT * parts["prediction"] + parts["spread"] + parts["continuation"]
        return loss.mean(), latent.detach(), {f"model/{name}": part.detach().mean() for name, part in parts.items()}


def _changes(seen: Tensor, first: Tensor) -> Tensor:
    return (seen - seen.roll(1, 0)) * (1 - first).unsqueeze(-1)
