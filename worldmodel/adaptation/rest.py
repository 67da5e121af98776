"""Whether a reward can be had at rest, and from which value on a policy should come to rest.

A cost on changing the action that is high enough to stop an arm from shaking would also stop a walker from walking.
"""

import torch
from torch import Tensor

from planners.reward_head import RewardHead
from worldmodel.core.world_model import WorldModel

STARTS = 8
_SAMPLES, _ROUNDS, _SETTLING, _COUNTED = 32, 3, 25, 10
_NEAR_THE_BEST = 0.15
"""As a share of the way down from the best reward to the mean."""


@torch.no_grad()
def resting_level(
    model: WorldModel, head: RewardHead, starts: Tensor, context: Tensor | None, best: Tensor, mean: Tensor
) -> Tensor:
    """[M] at unit scale, as `best` and `mean` [M] are. `starts` [M, N, F] are among the best explored states.

    It is infinite unless, from most of them, some one action can be held for good and still earn that much.
    """
    level, random = torch.lerp(best, mean, _NEAR_THE_BEST), torch.Generator().manual_seed(0)
    held = starts.new_zeros(*starts.shape[:-1], 1, model.action_size)
    context = None if context is None else context.unsqueeze(2)
    for turn in range(_ROUNDS):
        noise = torch.randn(_SAMPLES, model.action_size, generator=random).to(starts.device)
        noise[0] = 0
        actions = model.actions.nearest(held + 0.5 * 0.4**turn * noise)
        latents = model.imagine(
            starts.unsqueeze(2).expand(-1, -1, _SAMPLES, -1), actions.expand(_SETTLING + _COUNTED, *actions.shape)
        )
        earned = torch.stack([head(each, context) for each in latents[_SETTLING:]]).mean(0)
        earned, chosen = earned.masked_fill(model.continues(latents).amin(0) < 0.5, -torch.inf).max(2)
        held = actions.take_along_dim(chosen[..., None, None], 2)
    return torch.where(earned.median(1).values >= level, level, torch.inf)
