"""How far the world model has earned trust, judged on the explored transitions and with no reward."""

from typing import Literal

import torch

from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.core.world_model import WorldModel

TRUSTED_ERROR = 0.06
_STEPS, _ROLLOUTS, _VALUES_AT_ONCE = 8, 1024, 4_000_000


@torch.no_grad()
def rollout_error(model: WorldModel, dataset: LatentDataset) -> float:
    """The share of the observations' variance that the model has lost after 8 real actions, taken in imagination.

    Where episodes are shorter, it is the largest share at any step that they reach.
    """
    count = min(_ROLLOUTS, max(_VALUES_AT_ONCE // model.spaces.observation_size, 64))
    last = len(dataset.latent) - 1
    starts = torch.linspace(0, last, count, dtype=torch.float64, device=model.device).long()
    latent, errors = dataset.states(starts), []
    variance = model.decoder(latent).var(0).mean().clamp(min=1e-12)
    for step in range(1, _STEPS + 1):
        rows = (starts + step).clamp(max=last)
        latent = model.dynamics.imagine_step(latent, dataset.action[rows])
        joined = (dataset.episode[rows] == dataset.episode[starts]) & (starts + step <= last)
        missed = (model.decoder(latent) - model.decoder(dataset.states(rows))).square().mean(1)
        errors.append((missed * joined).sum() / joined.sum().clamp(min=1))
    return float(torch.stack(errors).max() / variance)


def values_for(error: float) -> Literal["imagined", "real"]:
    """A precise model teaches more than its data holds. In any other, a policy learns the model's mistakes."""
    return "imagined" if error < TRUSTED_ERROR else "real"
