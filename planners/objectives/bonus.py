"""An objective at work: its settings, its optimiser, and the scale of its scores."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from planners.objectives.base import Objective, Transitions
from tasks.errors import UserError
from worldmodel.core.config_types import Discount, Positive
from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn.soap import Soap

_LEARNING_RATE, _SCALE_RATE, _RECENT = 1e-3, 0.02, 4096


@dataclass(frozen=True)
class ObjectiveSettings:
    weight: Positive = 1.0
    """Its weight beside the explorer's other objectives. Each is first divided by its own running mean."""
    discount: Discount | None = None
    """The discount of its critic. By default it is `actor.discount`."""


class Bonus(nn.Module):
    """Scores over their running mean size on replayed transitions."""

    scale: Tensor
    updates: Tensor

    def __init__(
        self, objective: Objective, device: torch.device, settings: ObjectiveSettings | None = None, weight: float = 1
    ) -> None:
        super().__init__()
        self.objective, self.settings = objective.to(device), settings or ObjectiveSettings()
        self.weight = weight * self.settings.weight
        weights = [weight for weight in objective.parameters() if weight.requires_grad]
        self.optimiser = Soap(weights, _LEARNING_RATE, clip=1, members=False) if weights else None
        self.register_buffer("scale", torch.ones((), device=device))
        self.register_buffer("updates", torch.zeros((), device=device))

    def learn(self, transitions: Transitions, scores: Tensor | None = None) -> tuple[Tensor, Metrics]:
        """One step of the objective. Returns the transitions' scaled scores, or those given for an episodic one."""
        if scores is None:
            with torch.no_grad():
                scores = self.objective.score(transitions)
        if not isinstance(scores, Tensor) or scores.shape != transitions.state.shape[:-1]:
            name, found = type(self.objective).__name__, getattr(scores, "shape", type(scores).__name__)
            raise UserError(f"{name}.score must give a tensor with one value for each transition, not {found}.")
        self.updates += 1
        self.scale.lerp_(scores.abs().mean(), self.updates.reciprocal().clamp(min=_SCALE_RATE))
        metrics = {"bonus/mean": scores.mean()}
        if (loss := self.objective.learn(transitions)) is not None and self.optimiser:
            self.optimiser.minimise(loss)
            metrics["bonus/loss"] = loss.detach()
        return self.scaled(scores), metrics

    def scaled(self, scores: Tensor) -> Tensor:
        return scores / (self.scale + 1e-12)


class RecentScores(nn.Module):
    """The newest latent states, each with the score that it got on arrival. Older ones were read by an older model."""

    rows: Tensor
    count: Tensor

    def __init__(self, latent_size: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(_RECENT, latent_size + 1))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def add(self, latent: Tensor, scores: Tensor) -> None:
        indices = (self.count + torch.arange(len(latent), device=latent.device)) % _RECENT
        self.rows[indices] = torch.cat([latent, scores[:, None]], 1)
        self.count += len(latent)

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        rows = self.rows[torch.randint(min(max(int(self.count), 1), _RECENT), (count,))]
        return rows[:, :-1], rows[:, -1]

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # A checkpoint of format 1 holds none, and goes on with an empty buffer.
        super()._load_from_state_dict(self.state_dict(prefix=prefix) | state_dict, prefix, *rest)
