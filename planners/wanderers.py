"""Long imagined episodes of an actor, a few steps in each update, which find the poses where it gets stuck."""

import torch
from torch import Tensor, nn

from worldmodel.core.world_model import WorldModel

_COUNT, _RENEWAL = 32, 0.05
_NOISE = 0.3
"""A share of the model's own, which would shake a stuck body loose."""


class Wanderers(nn.Module):
    """Explored data seldom shows a body at rest, so real critics may expect it to move on, and the actor wait for ever.

    The model knows better. Its returns are only a `ceiling` on values, so its hopeful mistakes do no harm.
    """

    latent: Tensor
    going: Tensor
    afterstate: Tensor
    ceiling: Tensor

    def __init__(self, model: WorldModel, members: int) -> None:
        super().__init__()
        sizes = {"latent": [model.latent_size], "afterstate": [model.dynamics.afterstate_size]}
        for name in ("latent", "going", "afterstate", "ceiling"):
            self.register_buffer(name, torch.zeros(members, _COUNT, *sizes.get(name, []), device=model.device))

    def joined_to(self, real: Tensor, alive: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The wanderers' states, and then `real` [M, N, F]; whether each is alive; and each one's noise, as a column.

        Now and then, and when its episode ends, a wanderer starts anew from one of the real states.
        """
        kept = torch.rand_like(self.going) < (1 - _RENEWAL) * self.going
        anew = torch.randint(real.shape[1], (_COUNT,), device=real.device)
        latent = torch.cat([torch.where(kept[..., None], self.latent, real[:, anew]), real], 1)
        noise = torch.cat([real.new_full((_COUNT, 1), _NOISE), real.new_ones(real.shape[1], 1)])
        return latent, torch.cat([alive[:, anew].maximum(kept), alive], 1), noise

    def note(self, afterstate: Tensor, returns: Tensor, last: Tensor, going: Tensor) -> None:
        """Each rollout's first afterstate and its return, its last state, and the chance that it has not terminated."""
        kept = self.afterstate, self.ceiling, self.latent, self.going
        for buffer, values in zip(kept, (afterstate, returns, last, going), strict=True):
            buffer.copy_(values[:, :_COUNT].detach())
