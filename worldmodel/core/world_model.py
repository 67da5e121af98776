"""The world model, and what can be asked of it once it is trained."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from tasks.episodes import Episode
from tasks.errors import UserError
from tasks.spaces.observations import Spaces
from worldmodel.core.config_types import Count, Length, Size
from worldmodel.core.dynamics import Dynamics
from worldmodel.core.encoders import Decoder, Encoder
from worldmodel.core.ensemble import Ensemble
from worldmodel.core.nn.actions import ActionLayout
from worldmodel.core.nn.layers import MLP
from worldmodel.core.normaliser import Normaliser
from worldmodel.core.residual import LastValues, ResidualDynamics
from worldmodel.core.rssm import RSSM, CellName

_STATE_OF_AN_IMAGE = 16


@dataclass(frozen=True)
class ModelSettings:
    state: Literal["auto", "latent", "observed"] = "auto"
    """`latent` is an RSSM's. `observed` is the observation itself, which must then hold all that the future depends on.
    `auto` takes that for a model file of an arm with position servos."""
    units: Size = 128
    """The width of hidden layers."""
    layers: Size = 2
    """Hidden layers in the recurrent cell."""
    cell: CellName = "deep"
    """The recurrent cell: a gated update whose candidate comes from a deep network, or a GRU."""
    recurrent: Size = 128
    """The size of the deterministic state, h."""
    stochastic: Size | None = None
    """The size of the stochastic state, z. By default it is the observation's, kept between 8 and 48.
    An image with waves counts as 16 values."""
    coder_layers: Size = 2
    """Hidden layers in the encoder's and the decoder's perceptrons."""
    angle_features: bool = True
    """Whether the model also sees the cosine and sine of each hinge that can turn without end."""
    image_waves: Count = 6
    """The model also sees and predicts each image's coarsest cosine waves, of this many frequencies. 0 is none."""
    cnn_depth: Size = 16
    """Channels after the first convolution. The next two each double them."""
    ensemble_members: Length = 5
    """One-step predictors in the ensemble."""
    ensemble_units: Size = 64
    """The width of their hidden layers."""

    def observes_state(self, spaces: Spaces) -> bool:
        if self.state == "observed" and spaces.images:
            raise UserError("model.state cannot be observed where there are images. Leave it out.")
        return self.state == "observed" or (self.state == "auto" and bool(spaces.servos))


class WorldModel(nn.Module):
    """It has no reward head, and no reward is among its inputs. Observations and actions are flat."""

    encoder: nn.Module
    dynamics: Dynamics
    decoder: nn.Module

    def __init__(self, spaces: Spaces, settings: ModelSettings) -> None:
        super().__init__()
        if not settings.angle_features:
            spaces = copy.copy(spaces)
            spaces.angles = []
        self.spaces, self.actions = spaces, ActionLayout(spaces.actions)
        self.normaliser = Normaliser(spaces, settings.image_waves)
        units, action_size = settings.units, spaces.action_size
        self.observes_state = settings.observes_state(spaces)
        if self.observes_state:
            embedding = len(self.normaliser.mean)
            self.encoder, self.decoder = nn.Identity(), LastValues(embedding)
            self.dynamics = ResidualDynamics(embedding, action_size, units, settings.layers + 1)
        else:
            pixels = _STATE_OF_AN_IMAGE * len(spaces.images) if settings.image_waves else spaces.pixel_size
            stochastic = settings.stochastic or min(max(spaces.vector_size + pixels, 8), 48)
            coder = self.normaliser.layout, units, settings.coder_layers, settings.cnn_depth
            self.encoder = Encoder(*coder, embedding := 2 * stochastic)
            self.dynamics = RSSM(
                settings.recurrent, stochastic, embedding, action_size, units, settings.layers, settings.cell
            )
            self.decoder = Decoder(*coder, self.dynamics.latent_size)
        self.latent_size, self.action_size, self.embedding_size = self.dynamics.latent_size, action_size, embedding
        self.continuation = MLP(self.latent_size, max(units // 4, 16), 1, 1, output_gain=0)
        nn.init.constant_(self.continuation.output.bias, 3)
        self.ensemble = Ensemble(
            settings.ensemble_members, self.latent_size, action_size, settings.ensemble_units, embedding
        )

    @property
    def device(self) -> torch.device:
        return self.normaliser.mean.device

    def embed(self, observation: Tensor) -> Tensor:
        embedding: Tensor = self.encoder(self.normaliser(observation))
        return embedding

    def continues(self, latent: Tensor) -> Tensor:
        """The probability that the episode has not terminated in this state."""
        return torch.sigmoid(self.continuation(latent).squeeze(-1))

    def perceive(self, latent: Tensor, action: Tensor, observation: Tensor, first: Tensor) -> Tensor:
        """The most likely latent state after `action` led from `latent` to `observation`."""
        return self.dynamics.observe(latent, action, self.embed(observation), first)[0]

    def start(self, observation: Tensor) -> Tensor:
        """The latent states [N, F] of episodes' first observations [N, O]."""
        rows = len(observation)
        latent, action = observation.new_zeros(rows, self.latent_size), observation.new_zeros(rows, self.action_size)
        return self.perceive(latent, action, observation, observation.new_ones(rows))

    def encode(self, episode: Episode) -> Tensor:
        """An episode's latent states, [T + 1, F]."""
        return self.encode_many([episode])[0]

    @torch.no_grad()
    def encode_many(self, episodes: Sequence[Episode]) -> list[Tensor]:
        observations = pad_sequence([torch.as_tensor(episode.flat_observations) for episode in episodes])
        actions = pad_sequence([self._tensor(episode.unit_actions) for episode in episodes])
        latents, first = [self.start(self._tensor(observations[0]))], actions.new_zeros(len(episodes))
        for action, observation in zip(actions, observations[1:], strict=True):
            latents.append(self.perceive(latents[-1], action, self._tensor(observation), first))
        padded = torch.stack(latents, 1)
        return [states[: len(episode) + 1] for states, episode in zip(padded, episodes, strict=True)]

    def imagine(self, latent: Tensor, actions: Tensor | np.ndarray) -> Tensor:
        """The most likely states [H, ..., F] that `actions` [H, ..., A] lead to from `latent` [..., F]."""
        latents = [latent]
        for action in self._tensor(actions):
            latents.append(self.dynamics.imagine_step(latents[-1], action))
        return torch.stack(latents[1:])

    def decode(self, latent: Tensor) -> Tensor:
        """Flat observations [..., O], in the environment's units."""
        return self.normaliser.invert(self.decoder(latent))

    @torch.no_grad()
    def predict(self, observations: Sequence[Any], actions: Sequence[Any]) -> list[Any]:
        """What would be observed, all in the environment's own form.

        `observations` are the K that have been seen, and `actions` the K − 1 between them and then H more.
        Gives the H observations that those lead to.
        """
        if not 0 < len(observations) <= len(actions):
            raise UserError("predict needs at least one observation, and at least as many actions as observations.")
        flat, taken = np.stack([self.spaces.flatten(each) for each in observations]), self.unit_actions(actions)
        seen = self._tensor(flat).split(1)
        latent = self.start(seen[0])
        for action, observation in zip(taken.split(1), seen[1:], strict=False):
            latent = self.perceive(latent, action, observation, latent.new_zeros(1))
        predicted = self.decode(self.imagine(latent[0], taken[len(seen) - 1 :])).cpu().numpy()
        return [self.spaces.nearest(each, flat[-1]) for each in predicted]

    def unit_actions(self, actions: Sequence[Any]) -> Tensor:
        """The environment's own actions as the flat ones [H, A] that `imagine` and `disagreement` take."""
        return self._tensor(np.stack([self.spaces.actions.to_unit(each) for each in actions]))

    def disagreement(self, latent: Tensor, action: Tensor | np.ndarray) -> Tensor:
        """The ensemble's spread [...] over what follows `action` [..., A] from `latent` [..., F]."""
        return self.ensemble.disagreement(latent, self._tensor(action))

    def _tensor(self, values: Tensor | np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)
