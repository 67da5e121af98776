"""Go-Explore's archive: for every cell that was ever reached, the best trajectory to it."""

import random
from typing import Any

import numpy as np
from torch import Tensor, nn

from worldmodel.core.nn.extra_state import as_tensor, from_tensor

Step = dict[str, Any]
"""`parent` (the step before, or None), `seed`, `state`, `action`, `next_state`, `cell`, `length` and `score`."""


class Archive(nn.Module):
    """Trajectories share their steps, as a tree. A cell is never dropped, so no frontier is forgotten."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.cells: dict[str, dict[str, Any]] = {}
        """Each one's best `step` with its `snapshot` and `mask`, whether it `ends` the episode, and times `chosen`."""

    def improves(self, step: Step) -> bool:
        """A higher score is better, and then a shorter way."""
        known = self.cells.get(step["cell"])
        return known is None or _merit(step) > _merit(self.steps[known["step"]])

    def add(self, steps: list[Step], snapshot: np.ndarray, ends: bool, mask: np.ndarray | None = None) -> int:
        """Keep `steps`, which go on from the first one's parent, for the last one's cell. Returns its number."""
        parent = steps[0]["parent"]
        for step in steps:
            self.steps.append(step | {"parent": parent})
            parent = len(self.steps) - 1
        chosen = self.cells.get(steps[-1]["cell"], {"chosen": 0})["chosen"]
        self.cells[steps[-1]["cell"]] = {"step": parent, "snapshot": snapshot.tolist(), "ends": ends, "chosen": chosen}
        if mask is not None:
            self.cells[steps[-1]["cell"]]["mask"] = mask.tolist()
        return int(parent)

    def choose(self, generator: random.Random) -> dict[str, Any] | None:
        """A cell to go on from, with a chance of 1/(1 + times chosen)², which favours the frontier."""
        cells = [cell for cell in self.cells.values() if not cell["ends"]]
        if not cells:
            return None
        (cell,) = generator.choices(cells, [(1 + each["chosen"]) ** -2 for each in cells])
        cell["chosen"] += 1
        return cell

    def best(self) -> int | None:
        """The last step of the trajectory with the highest score, among those that ended an episode if any did."""
        cells = [cell for cell in self.cells.values() if cell["ends"]] or self.cells.values()
        return max((cell["step"] for cell in cells), key=lambda number: _merit(self.steps[number]), default=None)

    def trajectory(self, number: int | None) -> list[Step]:
        steps = []
        while number is not None:
            steps.append(self.steps[number])
            number = steps[-1]["parent"]
        return steps[::-1]

    def get_extra_state(self) -> Tensor:
        return as_tensor([self.steps, self.cells])

    def set_extra_state(self, state: Tensor) -> None:
        self.steps, self.cells = from_tensor(state)


def _merit(step: Step) -> tuple[float, int]:
    return step["score"], -step["length"]
