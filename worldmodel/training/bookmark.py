"""Lets adapting go on where it was stopped, to the same result."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from worldmodel.core.nn.extra_state import as_tensor, from_tensor
from worldmodel.progress import say
from worldmodel.runs import checkpoints
from worldmodel.training.signals import Interrupted, Interruption

_SECONDS = 60


class Bookmark:
    """The same code is run again, and its loops pass over the turns that were taken before the last save.

    There the module, its optimisers and the random state are put back. What else the code has found goes in `notes`.
    """

    def __init__(self, path: Path, interruption: Interruption) -> None:
        self._path, self._interruption = path, interruption
        self._state = checkpoints.read_tensors(path) if path.exists() else {}
        saved: Any = from_tensor(self._state["notes"]) if self._state else (0, {})
        self._turns_saved: int = saved[0]
        self.notes: dict[str, Any] = saved[1]
        self._turns, self._saved_at = 0, time.monotonic()

    def count(self, turns: int, module: nn.Module, seconds: float = _SECONDS) -> Iterator[int]:
        """As `range`. It saves after a turn once `seconds` have passed, or a signal has come."""
        device = next(module.parameters()).device
        for turn in range(turns):
            self._turns += 1
            if self._turns == self._turns_saved:
                checkpoints.restore_training_state(module, self._state)
                checkpoints.restore_random_state(checkpoints.section("random", self._state), device)
            if self._turns > self._turns_saved:
                yield turn
                if self._interruption.number or time.monotonic() - self._saved_at >= seconds:
                    self.save(module)
                if self._interruption.number:
                    say("Stopped and saved. The same command goes on from there.")
                    raise Interrupted(self._interruption.number)

    def save(self, module: nn.Module) -> None:
        random = checkpoints.prefixed("random", checkpoints.random_state(next(module.parameters()).device))
        notes = {"notes": as_tensor([self._turns, self.notes])}
        checkpoints.write_tensors(self._path, checkpoints.training_state(module) | random | notes)
        self._saved_at = time.monotonic()
