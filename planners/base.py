"""The interface of a planner that acts from a world model's state."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.objectives.base import Transitions
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.world_model import WorldModel


class Planner(nn.Module, ABC):
    """Acts from an explicit state, and may learn. Actions are flat."""

    on_device = True
    """Whether `learn` keeps to the rules of a captured graph, and all its state can be averaged between ranks."""

    def initial_state(self, latent: Tensor) -> Tensor:
        """What the planner carries from one action to the next, [N, ...]. Zeros start an episode."""
        return latent.new_zeros(len(latent), 0)

    @abstractmethod
    def act(self, latent: Tensor, planner_state: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        """Actions [N, A] for latent states [N, F], and the next memory."""

    def watch(self, fresh: Transitions, first: Tensor) -> None:
        """See each environment's newest transition of flat observations, once. `first` [N] marks an episode's first."""

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return {}


class AgentState(NamedTuple):
    """All that is carried between actions, for N environments."""

    latent: Tensor
    action: Tensor
    planner_state: Tensor


class Agent(NamedTuple):
    model: WorldModel
    planner: Planner

    def initial(self, count: int) -> AgentState:
        latent = torch.zeros(count, self.model.latent_size, device=self.model.device)
        return AgentState(latent, latent.new_zeros(count, self.model.action_size), self.planner.initial_state(latent))

    @torch.no_grad()
    def step(
        self, state: AgentState, observation: Tensor, first: Tensor, explore: bool, mask: Tensor | None = None
    ) -> AgentState:
        """The state after seeing `observation` [N, O], with the action chosen. `first` [N] marks new episodes.

        `mask` [N, A] is False for each class of a discrete action that may not be chosen.
        """
        latent = self.model.perceive(state.latent, state.action, observation, first)
        planner_state = state.planner_state * (1 - first).view(-1, *[1] * (state.planner_state.ndim - 1))
        return AgentState(latent, *self.planner.act(latent, planner_state, explore))
