"""How a model with an RSSM learns."""

from itertools import cycle

import torch
from torch import Tensor

from worldmodel.core.encoders import Decoder, pooled
from worldmodel.core.model_learner import EncodedBatch, LearnerSettings, Metrics, ModelLearner
from worldmodel.core.nn.compute import compiled
from worldmodel.core.nn.distributions import Gaussian, kl_divergence
from worldmodel.core.nn.scan import scan
from worldmodel.core.replay_buffer import Batch
from worldmodel.core.world_model import WorldModel

_TYPICAL_FEATURES, _IMAGE_FEATURES = 24, 32
_RECONSTRUCTED_EVERY, _PREDICTED_EVERY = 7, 3
"""Pixels are decoded in some rows only, since neighbouring frames are alike. Primes seldom divide the batch."""
_ERROR_RATE = 0.02


class RssmLearner(ModelLearner):
    error: Tensor
    """Each feature's recent squared error in one-step prediction."""
    share: Tensor
    """What each feature counts for. An image counts for a fixed number of values, whatever its size."""

    def __init__(self, model: WorldModel, settings: LearnerSettings) -> None:
        super().__init__(model, settings)
        assert isinstance(model.decoder, Decoder)
        self._decode_parts, self.carried = model.decoder.parts, settings.carried
        self.register_buffer("error", torch.ones_like(model.normaliser.mean))
        spaces, share = model.spaces, torch.ones_like(self.error)
        for image in spaces.images:
            share[image.indices] = _IMAGE_FEATURES / len(share[image.indices])
        self._sizes = model.normaliser.layout.sizes
        self._features = model.normaliser.layout.values + _IMAGE_FEATURES * len(spaces.images)
        self.register_buffer("share", share / self._features, persistent=False)

    def learn_model(self, batch: Batch, start: Tensor | None = None) -> tuple[EncodedBatch, Metrics]:
        """One step on reconstruction, prediction, continuation and KL."""
        model = self.model
        model.normaliser.track(batch.observation[-1:] if model.spaces.images else batch.observation)
        target, embedding = _embed(model, batch.observation)
        latent, posterior = self._observe(batch, embedding, start)
        loss, error, metrics = self._loss(target, batch.terminal, batch.first, latent, posterior)
        self.optimiser.minimise(loss)
        self.error.lerp_(pooled(error, self._sizes), _ERROR_RATE)
        return EncodedBatch(batch, latent.detach(), embedding.detach()), metrics

    @torch.no_grad()
    def encode(self, batch: Batch) -> EncodedBatch:
        embedding = self.model.embed(batch.observation)
        return EncodedBatch(batch, self._observe(batch, embedding)[0], embedding)

    def _observe(self, batch: Batch, embedding: Tensor, start: Tensor | None = None) -> tuple[Tensor, Gaussian]:
        noise = torch.randn(*batch.first.shape, self.model.dynamics.noise_size, device=embedding.device)
        start = embedding.new_zeros(embedding.shape[1], self.model.latent_size) if start is None else start.clone()
        latent, mean, std = scan(self._observe_step, start, batch.action, embedding, batch.first, noise)
        return latent, Gaussian(mean, std)

    def _observe_step(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        latent, posterior = self.model.dynamics.observe(*inputs)
        return latent, *posterior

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
        decoded, targets = self._decode_parts(latent.flatten(0, 1), every), target.flatten(0, 1).split(self._sizes, -1)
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
