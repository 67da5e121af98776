"""How far the world model has earned trust, judged on the explored transitions and with no reward."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from worldmodel.adaptation.dataset import LatentDataset
from worldmodel.core.world_model import WorldModel

_PRECISE, _MOSTLY_PRECISE, _IN_CONTROL = 0.06, 0.045, 1.7
_STEPS, _ROLLOUTS, _MISSES, _VALUES_AT_ONCE = 8, 2048, 16_384, 8_000_000
_CONSTANT = 0.01
"""An observed value with less than this share of the mean variance is left out of `control`."""


class Trust(NamedTuple):
    rollout_error: float
    """The share of the observations' variance that is lost over 8 real actions, or fewer where episodes are short."""
    control: float
    """What another action would change in one step, over the model's error, for the value where that is least."""
    typical_error: float
    """As `rollout_error`, for the median rollout. Rare collisions, as of an arm with an object, hardly move it."""

    @property
    def precise(self) -> bool:
        return self.rollout_error < _PRECISE

    @property
    def values(self) -> Literal["imagined", "real"]:
        """Imagination teaches more than the data holds, if the model seldom errs or a policy can undo each error.

        Where actions move some value less than errors do, such as a body's height, a policy learns to use the errors.
        """
        return (
            "imagined" if self.precise or self.typical_error < _MOSTLY_PRECISE or self.control > _IN_CONTROL else "real"
        )


@torch.no_grad()
def real_misses(model: WorldModel, dataset: LatentDataset) -> Tensor:
    """The noise [K, Z] that would have made the model imagine real states. Its own would be wider than the world's."""
    return model.dynamics.noise_of(dataset.states(dataset.spread_rows(_MISSES)))


@torch.no_grad()
def trust_in(model: WorldModel, dataset: LatentDataset) -> Trust:
    """The figures are ratios of mean squares, of decoded observations."""
    count = min(_ROLLOUTS, max(_VALUES_AT_ONCE // model.spaces.observation_size, 64))
    last, decode, imagine = len(dataset.latent) - 1, model.decoder, model.dynamics.imagine_step
    starts = dataset.spread_rows(count)
    latent = first = dataset.states(starts)
    errors, medians = [], []
    for step in range(1, _STEPS + 1):
        rows = (starts + step).clamp(max=last)
        latent = imagine(latent, dataset.action[rows])
        joined = ((dataset.episode[rows] == dataset.episode[starts]) & (starts + step <= last)).float()
        squares = (decode(latent) - decode(dataset.states(rows))).square()
        errors.append(joined @ squares / joined.sum().clamp(min=1))
        medians.append(squares.mean(1)[joined > 0].nanmedian().nan_to_num())
    variance, actions = decode(first).var(0) + 1e-12, dataset.action[(starts + 1).clamp(max=last)]
    effect = (decode(imagine(first, actions)) - decode(imagine(first, actions.roll(count // 3, 0)))).square().mean(0)
    control = (effect / errors[0].clamp(min=1e-12))[variance >= _CONSTANT * variance.mean()].min()
    mean, median = (float(each.max() / variance.mean()) for each in (torch.stack(errors).mean(1), torch.stack(medians)))
    return Trust(mean, float(control), median)
