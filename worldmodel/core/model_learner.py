"""How the world model and its ensemble learn from replayed sequences."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldmodel.core.config_types import Fraction, Length, Positive, Size, Weight
from worldmodel.core.ensemble import resampled
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.soap import OptimiserName, Soap
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.world_model import WorldModel

Metrics = dict[str, Tensor]
_LAST_RATE = 0.05


@dataclass(frozen=True)
class LearnerSettings:
    batch: Size = 64
    """Sequences in each update. With images the default is half of the preset's."""
    length: Length = 8
    """Observations in each sequence. With images the default is twice the preset's."""
    carried: Fraction = 0.7
    """The chance that a sequence goes on from the end of one in the last batch, with the state that it had there."""
    optimiser: OptimiserName = "soap"
    """The optimiser of the world model and the ensemble."""
    learning_rate: Positive = 4e-3
    """The world model's learning rate."""
    annealed_share: Fraction = 0.3
    """Over this last share of the budget, that rate falls to a twentieth, so that the model ends precise."""
    weight_decay: Weight = 0.1
    """The world model's decoupled weight decay, which keeps it able to learn as the data changes."""
    ensemble_learning_rate: Positive = 2e-3
    """The ensemble's learning rate."""
    reconstruction_weight: Weight = 3.0
    """The weight on the error of decoding the posterior."""
    prediction_weight: Weight = 10.0
    """The weight on the error of decoding the prior's mean, which is the one-step prediction."""
    inverse_error_weights: bool = True
    """Whether each feature's error is weighted by the inverse of its recent size."""
    representation_weight: Weight = 0.3
    """The weight on the part of the KL that moves the posterior. The part that moves the prior has weight 1."""
    kl_scaling: bool = True
    """Whether that weight is lowered further for observations of under 24 values."""
    free_nats: Weight = 0.0
    """A KL below this has no gradient."""
    average_rate: Fraction = 0.02
    """How fast the averaged model, which adaptation uses, follows the trained one."""


class EncodedBatch(NamedTuple):
    """A batch with the model's reading of it, [T, B, ...], free of gradients."""

    batch: Batch
    latent: Tensor
    embedding: Tensor

    @classmethod
    def zeros(cls, model: WorldModel, length: int, batch: int) -> "EncodedBatch":
        def of(*size: int) -> Tensor:
            return torch.zeros(length, batch, *size, device=model.device)

        observation = of(model.spaces.observation_size)
        rows = Batch(
            observation if model.spaces.vector_size else observation.byte(), of(model.action_size), of(), of(), of()
        )
        return cls(rows, of(model.latent_size), of(model.embedding_size))

    def tensors(self) -> list[Tensor]:
        return [*self.batch, self.latent, self.embedding]


class ModelLearner(nn.Module, ABC):
    """The optimisers, the ensemble's training and the averaged model. Each kind of dynamics has its own loss."""

    carried = 0.0
    """The chance with which its sequences should be carried on."""

    def __init__(self, model: WorldModel, settings: LearnerSettings) -> None:
        super().__init__()
        self.model, self.average, self.settings = model, target_copy(model), settings
        own = [weight for name, weight in model.named_parameters() if not name.startswith("ensemble.")]
        self.optimiser = Soap(
            own, settings.learning_rate, clip=100, kind=settings.optimiser, weight_decay=settings.weight_decay
        )
        self.ensemble_optimiser = Soap(
            model.ensemble.parameters(), settings.ensemble_learning_rate, clip=1, kind=settings.optimiser
        )

    @abstractmethod
    def learn_model(self, batch: Batch, start: Tensor | None = None) -> tuple[EncodedBatch, Metrics]:
        """One step of all but the ensemble. Carried sequences go on from `start` [B, F]. `batch.reward` is not read."""

    @abstractmethod
    def encode(self, batch: Batch) -> EncodedBatch:
        """As `learn_model` reads a batch of new sequences, with no step."""

    def learn_ensemble(self, encoded: EncodedBatch) -> Metrics:
        """Each member predicts e[t+1] from s[t] and a[t], on its own share of the batch's sequences."""
        batch, latent, embedding = encoded
        ensemble = self.model.ensemble
        chosen = resampled(torch.Size([ensemble.members, 1, latent.shape[1]]), latent.device)
        # The action taken from row t's state is stored in row t + 1, which it led into.
        loss = ensemble.loss(latent[:-1], batch.action[1:], embedding[1:], chosen * (1 - batch.first[1:]))
        self.ensemble_optimiser.minimise(loss)
        return {"ensemble/loss": loss.detach()}

    def learning_rate(self, progress: float) -> float:
        """The model's, once this share of the budget is spent."""
        left, share = 1 - progress, self.settings.annealed_share
        factor = max(left / share, _LAST_RATE) if left < share else 1
        return factor * self.settings.learning_rate

    def update_average(self) -> None:
        ema_update(self.average, self.model, self.settings.average_rate)

    def learn(self, batch: Batch, start: Tensor | None = None) -> tuple[EncodedBatch, Metrics]:
        encoded, metrics = self.learn_model(batch, start)  # reconstruction, prediction, continuation, KL
        metrics |= self.learn_ensemble(encoded)  # one-step predictors of the next embedding
        self.update_average()
        return encoded, metrics

    def _continuation_loss(self, latent: Tensor, terminal: Tensor) -> Tensor:
        logit = self.model.continuation(latent).squeeze(-1)
        return functional.binary_cross_entropy_with_logits(logit, 1 - terminal, reduction="none")
