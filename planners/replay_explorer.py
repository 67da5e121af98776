"""An explorer that learns from the real transitions of the replay, and imagines nothing."""

import torch
from torch import Tensor

from planners.base import Planner
from planners.latent_policy import ActorSettings
from planners.objectives.base import Transitions
from planners.objectives.bonus import Bonus
from planners.objectives.features import Features
from planners.real_values import RealSteps, RealValueActorCritic
from worldmodel.core.model_learner import EncodedBatch, Metrics
from worldmodel.core.world_model import WorldModel

_PESSIMISM = 0.3
"""An explorer may be hopeful, since it goes on to find out."""


class ReplayExplorer(Planner):
    """Rare states lie behind contacts that the model predicts badly, so in imagination they seem easy to reach.

    A policy that is judged by real transitions has to find the moves that do reach them.
    """

    portable = True

    def __init__(self, model: WorldModel, bonus: Bonus, features: Features, settings: ActorSettings) -> None:
        super().__init__(model.action_size)
        self.bonus, self.features = bonus, features
        self.policy = RealValueActorCritic(
            model, None, settings, pessimism=_PESSIMISM, non_episodic=bonus.objective.non_episodic
        )

    def act(
        self, latent: Tensor, state: Tensor, explore: bool, mask: Tensor | None = None, context: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.policy.act(latent, state, explore, mask, context)

    def watch(self, fresh: Transitions, first: Tensor, latent: Tensor) -> None:
        self.features.track(fresh.next_state)

    def learn(self, encoded: EncodedBatch) -> Metrics:
        batch, size = encoded.batch, encoded.latent.shape[1]
        seen = self.features(batch.observation.flatten(0, 1))
        scores, metrics = self.bonus.learn(Transitions(seen[:-size], batch.action[1:].flatten(0, 1), seen[size:]))
        # Nothing leads into a sequence's first row, and nothing follows its last.
        joined = torch.cat([batch.first[2:] == 0, torch.zeros_like(batch.first[:1], dtype=torch.bool)])
        rows = encoded.latent[1:], self.bonus.weight * scores.view(-1, size), batch.terminal[1:]
        steps = RealSteps(*(_with_successors(each) for each in rows), joined=joined.view(1, -1))  # type: ignore[misc]
        learned = self.policy.fit_values(steps)
        learned |= self.policy.improve(steps.latent[:, 0, ::2], steps.terminal[:, 0, ::2])
        return metrics | {name: value.mean() for name, value in learned.items()}


def _with_successors(rows: Tensor) -> Tensor:
    """[T, B, ...] to [1, 2, T · B, ...]"""
    return torch.stack([rows, rows.roll(-1, 0)]).flatten(1, 2).unsqueeze(0)
