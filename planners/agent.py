"""A world model's perception joined to a planner: observations in, actions out."""

from typing import NamedTuple

import torch
from torch import Tensor

from planners.base import Planner
from worldmodel.model.world import WorldModel


class AgentState(NamedTuple):
    """All that is carried between actions, for N environments."""

    latent: Tensor
    action: Tensor
    memory: Tensor


class Agent(NamedTuple):
    model: WorldModel
    planner: Planner

    def initial(self, count: int) -> AgentState:
        latent = torch.zeros(count, self.model.latent_size, device=self.model.device)
        return AgentState(latent, latent.new_zeros(count, self.model.action_size), self.planner.initial_memory(latent))

    @torch.no_grad()
    def step(self, state: AgentState, observation: Tensor, first: Tensor, explore: bool) -> AgentState:
        """The state after seeing `observation` [N, O], with the action chosen. `first` [N] marks new episodes."""
        latent = self.model.perceive(state.latent, state.action, observation, first)
        memory = state.memory * (1 - first).view(-1, *[1] * (state.memory.ndim - 1))
        return AgentState(latent, *self.planner.act(latent, memory, explore))
