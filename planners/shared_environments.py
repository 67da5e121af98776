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

    The explorers carry no state from one action to the next. The deal moves on by one environment every `_TURN`
    rounds, so that all get to act where there are fewer environments than explorers.
    """

    rounds: Tensor

    def __init__(self, explorers: Mapping[str, Planner], model: WorldModel) -> None:
        super().__init__(model.action_size)
        self.explorers, self._explorers = nn.ModuleList(explorers.values()), dict(explorers)
        self.capturable = all(each.capturable for each in explorers.values())
        self.register_buffer("rounds", torch.zeros((), dtype=torch.long, device=model.device))

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        actions = torch.stack([each.act(latent, state, explore, mask, context)[0] for each in self._explorers.values()])
        rows = torch.arange(len(latent), device=latent.device)
        return actions[(rows + self.rounds // _TURN) % len(actions), rows], state

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        self.rounds += 1
        for explorer in self._explorers.values():
            explorer.watch(fresh, first, latent)

    def parts(self) -> Mapping[str, Planner]:
        return self._explorers

    def learn(self, encoded: EncodedBatch) -> Metrics:
        return named_metrics({name: explorer.learn(encoded) for name, explorer in self._explorers.items()})
