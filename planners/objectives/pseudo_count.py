"""Counts derived from a density model (Bellemare et al. 2016)."""

import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions

_LEVELS, _RANGE, _PRIOR, _EPSILON = 12, 3.0, 0.01, 0.01


def pseudo_count(log_before: Tensor, log_after: Tensor) -> Tensor:
    """N̂ = ρ(1 − ρ′)/(ρ′ − ρ), from a state's density ρ before it is seen once more, and ρ′ after."""
    return -torch.expm1(log_after) / torch.expm1(log_after - log_before).clamp(min=1e-12)


class PseudoCount(Objective):
    """1/√(N̂ + ε). The density is a product of histograms, one for each value; a pixel's is given its left neighbour."""

    counts: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.register_buffer("counts", torch.zeros(sizes.state, _LEVELS, _LEVELS, dtype=torch.float64))

    def watch(self, transitions: Transitions, first: Tensor) -> None:
        self.counts.index_put_(self._places(transitions.next_state), self.counts.new_ones(()), accumulate=True)

    def score(self, transitions: Transitions) -> Tensor:
        places = self._places(transitions.next_state)
        seen, total = self.counts[places] + _PRIOR, self.counts.sum(-1)[places[:2]] + _PRIOR * _LEVELS
        count = pseudo_count((seen / total).log().sum(-1), ((seen + 1) / (total + 1)).log().sum(-1))
        return (count + _EPSILON).rsqrt().float()

    def _places(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        level = ((state / _RANGE + 1) / 2 * _LEVELS).long().clamp(0, _LEVELS - 1)
        value = torch.arange(self.sizes.state, device=state.device).expand_as(level)
        return value, level.roll(1, -1) * (value > self.sizes.state - self.sizes.pixels), level
