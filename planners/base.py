"""The interface of a planner, and the agent that joins one to a world model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from planners.objectives.base import Transitions
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.world_model import WorldModel


class Planner(nn.Module, ABC):
    """Chooses flat actions from a world model's latent states, and may learn."""

    capturable = True
    """Whether `learn` keeps to the rules of a CUDA graph."""
    portable = False
    """Whether `learn` may run in another process, which shares this planner's tensors and sees no other change."""

    def __init__(self, action_size: int) -> None:
        super().__init__()
        self.action_size = action_size

    def initial_state(self, latent: Tensor) -> Tensor:
        """What the planner carries from one action to the next, [N, rows, A]. Zeros start an episode."""
        return latent.new_zeros(len(latent), 0, self.action_size)

    @abstractmethod
    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Actions [N, A] for latent states [N, F], and the planner's next state.

        `mask` [N, A] is False for each class of a discrete action that may not be chosen.
        `context` [N, G] is for a planner that was trained with one.
        """

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        """See each environment's newest transition of flat observations, once.

        `first` [N] marks an episode's first transition, and `latent` [N, F] is the state that the agent acted from.
        """

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return {}

    def parts(self) -> Mapping[str, "Planner"]:
        """The planners whose `learn` calls make up this one's, by name. They share no state, and may learn at once."""
        return {"": self}


class PlannerWrapper(Planner):
    """Changes a planner's actions. That learns as it would alone. The state is its own `rows`, then the other's."""

    def __init__(self, planner: Planner, rows: int) -> None:
        super().__init__(planner.action_size)
        self.planner, self.capturable, self.portable, self._rows = planner, planner.capturable, planner.portable, rows

    def initial_state(self, latent: Tensor) -> Tensor:
        own = latent.new_zeros(len(latent), self._rows, self.action_size)
        return torch.cat([own, self.planner.initial_state(latent)], 1)

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        self.planner.watch(fresh, first, latent)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return self.planner.learn(encoded)

    def parts(self) -> Mapping[str, Planner]:
        return self.planner.parts()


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
        self,
        state: AgentState,
        observation: Tensor,
        first: Tensor,
        explore: bool,
        mask: Tensor | None = None,
        context: Tensor | None = None,
    ) -> AgentState:
        """The state after seeing `observation` [N, O], with the action chosen. `first` [N] marks new episodes."""
        latent = self.model.perceive(state.latent, state.action, observation, first)
        carried = state.planner_state * (1 - first).view(-1, 1, 1)
        return AgentState(latent, *self.planner.act(latent, carried, explore, mask, context))
