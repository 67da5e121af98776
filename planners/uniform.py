"""The baseline: uniformly random actions."""

from torch import Tensor

from planners.base import Planner
from worldmodel.model.world import WorldModel


class Uniform(Planner):
    def __init__(self, model: WorldModel) -> None:
        super().__init__()
        self._draw = model.actions.uniform

    def act(self, latent: Tensor, memory: Tensor, explore: bool) -> tuple[Tensor, Tensor]:
        return self._draw(len(latent)), memory
