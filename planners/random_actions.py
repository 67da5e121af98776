"""The baseline: uniformly random actions."""

import math

import torch
from torch import Tensor

from planners.base import Planner
from planners.objectives.base import Transitions
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.nn.actions import ActionLayout
from worldmodel.core.world_model import WorldModel


class RandomPolicy(Planner):
    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self._draw = model.actions.uniform

    def act(self, latent: Tensor, planner_state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        return self._draw(len(latent)), planner_state


_LONGEST_HOLD = 32


class StickyRandomActions(Planner):
    """Time passes in stretches, of 1 action on average in the first environment and of 32 in the last.

    In half of them, some or all components are held at random values. Without that, actions follow from states,
    so the model cannot tell which of the two caused what; and it never sees a body come to rest, which is
    where task policies get stuck. The memory is which components are held, and at what.
    """

    def __init__(self, planner: Planner, actions: ActionLayout) -> None:
        super().__init__()
        self.planner, self.actions, self.on_device = planner, actions, planner.on_device

    def initial_state(self, latent: Tensor) -> Tensor:
        return latent.new_zeros(len(latent), 2, self.actions.size)

    def act(self, latent: Tensor, planner_state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        action = self.planner.act(latent, planner_state, explore)[0]
        holds = torch.logspace(0, math.log2(_LONGEST_HOLD), len(latent), base=2, device=latent.device)
        share = 1.2 * (2 * torch.rand_like(holds) - 1).unsqueeze(1)
        # A third of the values lie at the bounds, where task policies spend much of their time.
        values = self.actions.nearest(1.5 * (2 * torch.rand_like(action) - 1))
        drawn = torch.stack([self.actions.chance(share).float(), values], 1)
        planner_state = torch.where((torch.rand_like(holds) * holds < 1).view(-1, 1, 1), drawn, planner_state)
        return torch.where(planner_state[:, 0] > 0, planner_state[:, 1], action), planner_state

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        self.planner.watch(fresh, first)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return self.planner.learn(encoded)
