"""How the world model and its ensemble learn from replayed sequences."""

from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldmodel.core.config_types import Fraction, Length, Positive, Size, Weight
from worldmodel.core.encoders import Decoder, pooled
from worldmodel.core.ensemble import resampled
from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.copies import ema_update, target_copy
from worldmodel.core.nn.distributions import Gaussian, kl_divergence
from worldmodel.core.nn.scan import scan
from worldmodel.core.nn.soap import OptimiserName, Soap
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.world_model import WorldModel

Metrics = dict[str, Tensor]
_TYPICAL_FEATURES, _IMAGE_FEATURES = 24, 32
_RECONSTRUCTED_EVERY, _PREDICTED_EVERY = 7, 3
"""Pixels are decoded in some rows only, since neighbouring frames are alike. Primes seldom divide the batch."""
_ERROR_RATE, _LAST_RATE = 0.02, 0.05


@dataclass(frozen=True)
class LearnerSettings:
    batch: Size = 64
    """Sequences in each update. With images the default is half of the preset's."""
    length: Length = 8
    """Observations in each sequence. With images the default is twice the preset's."""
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


class ModelLearner(nn.Module):
    error: Tensor
    """Each feature's recent squared error in one-step prediction."""
    share: Tensor
    """What each feature counts for. An image counts for a fixed number of values, whatever its size."""

    def __init__(self, model: WorldModel, settings: LearnerSettings) -> None:
        super().__init__()
        self.model, self.average, self.settings = model, target_copy(model), settings
        own = [weight for name, weight in model.named_parameters() if not name.startswith("ensemble.")]
        self.register_buffer("error", torch.ones_like(model.normaliser.mean))
        spaces, share = model.spaces, torch.ones_like(self.error)
        for image in spaces.images:
            share[image.indices] = _IMAGE_FEATURES / len(share[image.indices])
        self._sizes = model.normaliser.layout.sizes
        self._features = model.normaliser.layout.values + _IMAGE_FEATURES * len(spaces.images)
        self.register_buffer("share", share / self._features, persistent=False)
        self.optimiser = Soap(
            own, settings.learning_rate, clip=100, kind=settings.optimiser, weight_decay=settings.weight_decay
        )
        self.ensemble_optimiser = Soap(
            model.ensemble.parameters(), settings.ensemble_learning_rate, clip=1, kind=settings.optimiser
        )

    def learn_model(self, batch: Batch) -> tuple[EncodedBatch, Metrics]:
        """One step on reconstruction, prediction, continuation and KL. `batch.reward` is not read."""
        model = self.model
        model.normaliser.track(batch.observation[-1:] if model.spaces.images else batch.observation)
        target, embedding = _embed(model, batch.observation)
        latent, posterior = self._observe(batch, embedding)
        loss, error, metrics = self._loss(target, batch.terminal, batch.first, latent, posterior)
        self.optimiser.minimise(loss)
        self.error.lerp_(pooled(error, self._sizes), _ERROR_RATE)
        return EncodedBatch(batch, latent.detach(), embedding.detach()), metrics

    @torch.no_grad()
    def encode(self, batch: Batch) -> EncodedBatch:
        embedding = self.model.embed(batch.observation)
        return EncodedBatch(batch, self._observe(batch, embedding)[0], embedding)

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

    def learn_offline(self, batch: Batch) -> Metrics:
        """One update of the model and its ensemble, where no explorer learns beside them."""
        encoded, metrics = self.learn_model(batch)
        metrics |= self.learn_ensemble(encoded)
        self.update_average()
        return metrics

    def _observe(self, batch: Batch, embedding: Tensor) -> tuple[Tensor, Gaussian]:
        noise = torch.randn(*batch.first.shape, self.model.dynamics.noise_size, device=embedding.device)
        start = embedding.new_zeros(embedding.shape[1], self.model.latent_size)
        latent, mean, std = scan(self._observe_step, start, batch.action, embedding, batch.first, noise)
        return latent, Gaussian(mean, std)

    def _observe_step(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        latent, posterior = self.model.dynamics.observe(*inputs)
        return latent, *posterior

    def _continuation_loss(self, latent: Tensor, terminal: Tensor) -> Tensor:
        logit = self.model.continuation(latent).squeeze(-1)
        return functional.binary_cross_entropy_with_logits(logit, 1 - terminal, reduction="none")

    @compiled
    def _loss(
        self, target: Tensor, terminal: Tensor, first: Tensor, latent: Tensor, posterior: Gaussian
    ) -> tuple[Tensor, Tensor, Metrics]:
        model, settings = self.model, self.settings
        (predicted, prior), follows, weight = model.dynamics.prior(latent), 1 - first, self.share
        if settings.inverse_error_weights:
            weight = weight * inverse_error_weights(self.error, self.share)

        miss = self._mean_squares(predicted, target, follows, _PREDICTED_EVERY)
        reconstruction = weight @ self._mean_squares(latent, target, torch.ones_like(first), _RECONSTRUCTED_EVERY)
        prediction = weight @ miss
        dynamics = kl_divergence(posterior.detach(), prior) * follows
        representation = kl_divergence(posterior, prior.detach()) * follows
        continuation = self._continuation_loss(latent, terminal)

        errors = settings.reconstruction_weight * reconstruction + settings.prediction_weight * prediction
        features = self._features
        pull = settings.representation_weight * (kl_scale(features) if settings.kl_scaling else 1)
        kl = dynamics + pull * representation
        if settings.free_nats:
            kl = kl * (dynamics > settings.free_nats)
        loss = max(features, _TYPICAL_FEATURES) * errors + kl + continuation
        parts = {
            "reconstruction": reconstruction,
            "prediction": prediction,
            "kl": dynamics,
            "continuation": continuation,
        }
        error = miss.detach() * follows.numel() / follows.sum().clamp(min=1)
        return loss.mean(), error, {f"model/{name}": part.detach().mean() for name, part in parts.items()}

    def _mean_squares(self, latent: Tensor, target: Tensor, counts: Tensor, every: int) -> Tensor:
        """Each feature's squared error [O] in decoding `latent`, as a mean over rows that each have their `counts`."""
        decoder = self.model.decoder
        assert isinstance(decoder, Decoder)
        decoded, targets = decoder.parts(latent.flatten(0, 1), every), target.flatten(0, 1).split(self._sizes, -1)
        errors = [
            ((part - truth[::step]).square() * counts.reshape(-1, 1)[::step]).mean(0)
            for part, truth, step in zip(decoded, targets, cycle([1, every]))
        ]
        return torch.cat(errors)


def inverse_error_weights(error: Tensor, share: Tensor) -> Tensor:
    """Weights in inverse proportion to the features' errors, which leave the mean of the errors as it is.

    Otherwise noisy sensors take all of the model's effort, and slow, exact features such as a body's tilt get none.
    """
    mean = (share * error).sum()
    weight = 1 / (error + 1e-3 + 0.02 * mean)
    return weight * mean / (share * weight * error).sum()


def kl_scale(features: int) -> float:
    """How much of the KL's pull on the posterior applies: all from 24 features, down to a twentieth.

    Small systems can be predicted, and must be controlled, far more finely than the full pull allows.
    Raising the errors' weight instead would starve the prior, and rollouts would drift.
    """
    return min(max((features / _TYPICAL_FEATURES) ** 2, 0.05), 1)


@compiled
def _embed(model: WorldModel, observation: Tensor) -> tuple[Tensor, Tensor]:
    """The standardised observation, and its embedding."""
    standard = model.normaliser(observation)
    return standard, model.encoder(standard)
