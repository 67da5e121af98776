"""The model's predictions against the truth, when it is given only the actions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tasks.episodes import Episode
from worldmodel.core.world_model import WorldModel

_CONTEXT, _HORIZON, _STARTS = 5, 40, 4


class OpenLoop(NamedTuple):
    truth: np.ndarray
    """The true observations [H, O] of one example."""
    predicted: np.ndarray
    error: np.ndarray
    """[H], the root mean square over all examples, in standard deviations of the observation."""
    unchanged_error: np.ndarray
    """[H], the same error for a model that predicts no change."""


@torch.no_grad()
def open_loop(model: WorldModel, episodes: Sequence[Episode]) -> OpenLoop:
    horizon = min(_HORIZON, max(map(len, episodes)) - min(_CONTEXT, max(map(len, episodes)) // 2))
    examples = []
    for episode in (each for each in episodes if len(each) >= horizon):
        latent, seen = model.encode(episode), torch.tensor(episode.flat_observations).float()
        last = len(episode) - horizon
        for start in sorted(set(np.linspace(min(_CONTEXT, last), last, _STARTS, dtype=int))):
            predicted = model.decode(model.imagine(latent[start], episode.unit_actions[start : start + horizon]))
            examples.append((seen[start + 1 : start + horizon + 1], predicted, seen[start].expand_as(predicted)))
    truth, predicted, unchanged = map(torch.stack, zip(*examples, strict=True))
    errors = (
        (model.normaliser(each) - model.normaliser(truth)).square().mean((0, 2)).sqrt()
        for each in (predicted, unchanged)
    )
    return OpenLoop(truth[0].numpy(), predicted[0].numpy(), *(error.numpy() for error in errors))
