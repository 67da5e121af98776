"""Random actions: as the baseline, and mixed into an explorer's."""

import math

import torch
from torch import Tensor

from planners.base import Planner, PlannerWrapper
from worldmodel.core.nn.actions import ActionLayout
from worldmodel.core.world_model import WorldModel


class RandomPolicy(Planner):
    def __init__(self, model: WorldModel) -> None:
        super().__init__(model.action_size)
        self._uniform = model.actions.uniform

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._uniform(len(latent), mask), state


class StickyRandomActions(PlannerWrapper):
    """Holds some components of a planner's actions at random values, for stretches of time.

    A stretch lasts 1 action on average in the first environment, and `longest_hold` in the last. In half of the
    stretches, some or all components are held. Without that, actions follow from states, so the model cannot tell
    which of the two caused what; and it never sees a body come to rest, which is where task policies get stuck.
    The state is which components are held, and at what, followed by the planner's own.
    """

    def __init__(self, planner: Planner, actions: ActionLayout, longest_hold: int) -> None:
        super().__init__(planner, rows=2)
        self.actions, self._longest_hold = actions, longest_hold

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        held, own = state[:, :2], state[:, 2:]
        action, own = self.planner.act(latent, own, explore, mask, context)
        if explore and self._longest_hold:
            holds = torch.logspace(0, math.log2(self._longest_hold), len(latent), base=2, device=latent.device)
            share = 1.2 * (2 * torch.rand_like(holds) - 1).unsqueeze(1)
            # A third of the values lie at the bounds, where task policies spend much of their time.
            values = self.actions.nearest(1.5 * (2 * torch.rand_like(action) - 1), mask)
            drawn = torch.stack([self.actions.random_subset(share).float(), values], 1)
            held = torch.where((torch.rand_like(holds) * holds < 1).view(-1, 1, 1), drawn, held)
            mixed = torch.where(held[:, 0] > 0, held[:, 1], action)
            # Where a held class has since been masked, the planner's choice stands.
            barred = None if mask is None else (mixed * ~mask * self.actions.is_discrete).any(1, keepdim=True)
            action = mixed if barred is None else torch.where(barred, action, mixed)
        return action, torch.cat([held, own], 1)
