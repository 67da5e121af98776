"""A small policy that learns to repeat demonstrated actions."""

import numpy as np
import torch
from torch import Tensor, nn

from tasks.spaces.observations import Spaces
from worldmodel.core.nn.actions import ActionLayout
from worldmodel.core.nn.layers import MLP
from worldmodel.core.nn.soap import Soap

_UNITS, _BATCH, _LEARNING_RATE = 64, 64, 5e-3


class Imitator(nn.Module):
    updates: Tensor

    def __init__(self, inputs: int, spaces: Spaces) -> None:
        super().__init__()
        self.actions, self.network = ActionLayout(spaces.actions), MLP(inputs, _UNITS, 2, spaces.action_size)
        self._nearest = spaces.actions.nearest
        self.optimiser = Soap(self.network.parameters(), _LEARNING_RATE, clip=1)
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def act(self, inputs: Tensor, mask: np.ndarray | None = None) -> np.ndarray:
        return self._nearest(self.network(inputs)[0].numpy(), mask)

    def fit(self, inputs: Tensor, actions: Tensor, most_updates: int) -> None:
        """Until it repeats every demonstration, or the updates are spent."""
        for _ in range(most_updates):
            if (self.actions.nearest(self.network(inputs)) - actions).abs().max() < 0.05:
                return
            rows = torch.randperm(len(inputs))[:_BATCH]
            self.optimiser.minimise((self.network(inputs[rows]) - actions[rows]).square().mean())
            self.updates += 1
