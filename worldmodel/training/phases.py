"""Training that is a fixed list of phases, each of so many updates."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn.checked import CheckedStep
from worldmodel.core.nn.extra_state import as_tensor, from_tensor
from worldmodel.core.nn.soap import Soap
from worldmodel.progress import say
from worldmodel.training.module import TrainingModule
from worldmodel.training.signals import Interrupted, Interruption
from worldmodel.training.trainer import Hooks, fit

Update = Callable[[], Metrics | None]
_LOG_EVERY = 50


class Phase(NamedTuple):
    label: str
    updates: int
    prepare: Callable[[], Update]
    """Called on entering the phase and on resuming in it, so it draws no random numbers and changes no weights."""
    annealed: Sequence[Soap] = ()
    """Their learning rates fall to zero over the second half, so that the last weights are not a noisy draw."""
    capturable: bool = True


def once(label: str, work: Callable[[], None]) -> Phase:
    return Phase(label, 1, lambda: work, capturable=False)


class PhasedModule(TrainingModule):
    phases: list[Phase]

    def __init__(self, checkpoint: Path, device: torch.device) -> None:
        super().__init__(checkpoint, device)
        self.done = 0
        self.rows: list[dict[str, Any]] = []
        """The logged metrics. Each is a number, or a list with one for each member."""
        self.notes: dict[str, Any] = {}
        """What the phases have found, as JSON's values. It is saved with the weights."""
        self._index, self._start = -1, 0

    def run(self, interruption: Interruption, hooks: Hooks | None = None) -> None:
        """From the checkpoint, if there is one, to the end."""
        if self.checkpoint.exists():
            self.read_checkpoint()
        if not fit(self, interruption, hooks):
            say("Stopped and saved. The same command goes on from there.")
            raise Interrupted(interruption.number)

    @property
    def finished(self) -> bool:
        return bool(self.notes.get("ended")) or self.done >= sum(phase.updates for phase in self.phases)

    def position(self) -> tuple[str, int, int]:
        if self._index < 0:
            self._enter_phase()
        phase = self.phases[self._index]
        return phase.label, self.done - self._start, phase.updates

    def advance(self) -> None:
        if self.done == self._start + self.phases[self._index].updates:
            self._enter_phase()
        phase, done = self.phases[self._index], self.done - self._start
        for optimiser in phase.annealed:
            optimiser.param_groups[0]["lr"].fill_(optimiser.defaults["lr"] * min(1, 2 * (1 - done / phase.updates)))
        metrics = self._update()
        self.done += 1
        if metrics and ((done + 1) % _LOG_EVERY == 0 or done + 1 == phase.updates):
            self._log(metrics)

    def save(self, final: bool) -> None:
        self.notes["ended"] = final
        self.write_checkpoint()

    def get_extra_state(self) -> Tensor:
        return as_tensor([self.done, self.rows, self.notes])

    def set_extra_state(self, state: Tensor) -> None:
        self.done, self.rows, self.notes = from_tensor(state)

    def _enter_phase(self) -> None:
        self._index = self._start = 0
        while self._start + (phase := self.phases[self._index]).updates <= self.done:
            self._index, self._start = self._index + 1, self._start + phase.updates
        self._update = CheckedStep(phase.prepare(), self.device, phase.capturable)

    def _log(self, metrics: Metrics) -> None:
        """An epoch ends only in the last phase, when every metric has a value."""
        self.rows.append({"steps": self.done} | {name: value.tolist() for name, value in metrics.items()})
        latest = {name: value for row in self.rows for name, value in row.items() if name != "steps"}
        means = {name: float(torch.tensor(value).mean()) for name, value in latest.items()}
        self.log_metrics(means, self.done, complete=not any(each.updates for each in self.phases[self._index + 1 :]))
