"""Several explorers in one run, which share its environments and its world model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from planners.base import Planner
from planners.objectives.base import Transitions
from planners.reward_streams import named_metrics
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.world_model import WorldModel

_TURN = 500


class SharedEnvironments(Planner):
    """The environments are dealt out to the explorers, and each learns from all that any of them found.

    The deal moves on by one environment every `_TURN` rounds, so that all get to act where there are fewer
    environments than explorers. The state is each explorer's own, one after another.
    """

    rounds: Tensor

    def __init__(self, explorers: Mapping[str, Planner], model: WorldModel) -> None:
        super().__init__(model.action_size)
        self.explorers, self._explorers = nn.ModuleList(explorers.values()), dict(explorers)
        self.capturable = all(each.capturable for each in explorers.values())
        self._state_rows = [each.initial_state(torch.empty(0)).shape[1] for each in explorers.values()]
        self.register_buffer("rounds", torch.zeros((), dtype=torch.long, device=model.device))

    def initial_state(self, latent: Tensor) -> Tensor:
        return torch.cat([each.initial_state(latent) for each in self._explorers.values()], 1)

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        pairs = zip(self._explorers.values(), state.split(self._state_rows, 1), strict=True)
        actions, states = zip(*(each.act(latent, own, explore, mask, context) for each, own in pairs), strict=True)
        rows = torch.arange(len(latent), device=latent.device)
        return torch.stack(actions)[(rows + self.rounds // _TURN) % len(actions), rows], torch.cat(states, 1)

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        self.rounds += 1
        for explorer in self._explorers.values():
            explorer.watch(fresh, first, latent)

    def parts(self) -> Mapping[str, Planner]:
        return self._explorers

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return named_metrics({name: explorer.learn(encoded) for name, explorer in self._explorers.items()})
