"""Bonuses that fall as 1/√n with the visits to a state, or to its hash."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from worldmodel.core.nn.extra_state import Table

_BITS = 24
_LEVELS, _RANGE, _PRIOR, _EPSILON = 12, 3.0, 0.01, 0.01


class Count(Objective):
    """1/√N(s, a), with counts that start from 1."""

    reads = "observation"

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.visits = Table()

    def watch(self, transitions: Transitions, first: Tensor) -> None:
        for key in self.keys(transitions):
            self.visits.rows[key] = self.visits.rows.get(key, 1) + 1

    def score(self, transitions: Transitions) -> Tensor:
        return transitions.state.new_tensor([self.visits.rows.get(key, 1) for key in self.keys(transitions)]).rsqrt()

    def keys(self, transitions: Transitions) -> Iterable[str | int]:
        rows = torch.cat([transitions.state, transitions.action], -1).cpu().numpy()
        return (blake2b(row.tobytes(), digest_size=8).hexdigest() for row in rows)


class SimHash(Count):
    """Counts of the code sign(A s′), for a fixed Gaussian A (Tang et al. 2017). Near states share a code."""

    reads = "features"  # type: ignore[assignment]
    projection: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        # The extra row is an offset. Without it, all states on a ray from the mean would share a code.
        self.register_buffer("projection", torch.randn(sizes.state + 1, _BITS))

    def keys(self, transitions: Transitions) -> Iterable[int]:
        signs = transitions.next_state @ self.projection[:-1] + self.projection[-1] > 0
        codes: list[int] = (signs.cpu().numpy() @ 2 ** np.arange(_BITS)).tolist()
        return codes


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
        self.counts.index_put_(self._bins(transitions.next_state), self.counts.new_ones(()), accumulate=True)

    def score(self, transitions: Transitions) -> Tensor:
        indices = self._bins(transitions.next_state)
        seen, total = self.counts[indices] + _PRIOR, self.counts.sum(-1)[indices[:2]] + _PRIOR * _LEVELS
        count = pseudo_count((seen / total).log().sum(-1), ((seen + 1) / (total + 1)).log().sum(-1))
        return (count + _EPSILON).rsqrt().float()

    def _bins(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        level = ((state / _RANGE + 1) / 2 * _LEVELS).long().clamp(0, _LEVELS - 1)
        value = torch.arange(self.sizes.state, device=state.device).expand_as(level)
        return value, level.roll(1, -1) * (value > self.sizes.state - self.sizes.pixels), level
