"""An objective at work: its optimiser, and the scale of its scores."""

import torch
from torch import Tensor, nn

from planners.objectives.base import Objective, Transitions
from tasks.errors import UserError
from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn.soap import Soap

_LEARNING_RATE, _SCALE_RATE = 1e-3, 0.02


class Bonus(nn.Module):
    """Scores over their running mean size on replayed transitions."""

    scale: Tensor
    updates: Tensor

    def __init__(self, objective: Objective, device: torch.device) -> None:
        super().__init__()
        self.objective = objective.to(device)
        weights = [weight for weight in objective.parameters() if weight.requires_grad]
        self.optimiser = Soap(weights, _LEARNING_RATE, clip=1, members=False) if weights else None
        self.register_buffer("scale", torch.ones((), device=device))
        self.register_buffer("updates", torch.zeros((), device=device))

    def learn(self, transitions: Transitions) -> tuple[Tensor, Metrics]:
        """One step of the objective. Returns the transitions' scaled scores."""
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
