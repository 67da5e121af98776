"""The baseline: uniformly random actions."""

import torch
from torch import Tensor

from planners.base import Planner


class Uniform(Planner):
    def __init__(self, action_size: int) -> None:
        super().__init__()
        self._action_size = action_size

    def act(self, latent: Tensor, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        return torch.rand(len(latent), self._action_size, device=latent.device) * 2 - 1, memory
