"""Bonuses that fall as 1/√n with the visits to a state, or to its hash."""

from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from planners.objectives.base import Objective, Sizes, Transitions
from worldmodel.nn.memory import Table

_BITS = 24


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
