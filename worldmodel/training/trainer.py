"""The one Lightning Trainer, and the callback that stops and saves."""

import itertools
import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import DDPStrategy

from tasks.errors import UserError
from worldmodel.process import quiet_loggers
from worldmodel.progress import progress
from worldmodel.training.module import TrainingModule
from worldmodel.training.signals import Interruption

Callbacks = lightning.Callback | Sequence[lightning.Callback] | None
Loggers = Logger | Sequence[Logger] | None
_MOST_SECONDS_UNSAVED = 60


@dataclass(frozen=True)
class Hooks:
    """The user's own Lightning callbacks and loggers."""

    callbacks: Sequence[lightning.Callback] = ()
    loggers: Sequence[Logger] = ()

    @classmethod
    def of(cls, callbacks: Callbacks, logger: Loggers) -> "Hooks":
        return cls(_listed("callbacks", callbacks, lightning.Callback), _listed("logger", logger, Logger))


def fit(module: TrainingModule, interruption: Interruption, hooks: Hooks | None = None, nodes: int = 1) -> bool:
    """Train until the module is finished or a callback stops it. False if a signal paused it first."""
    if module.finished:  # it was killed after its last step, or its budget was lowered
        module.save(final=True)
        return True
    hooks, ranks, device = hooks or Hooks(), module.dist.world_size, module.device
    with _quiet_lightning(), ExitStack() as bar:
        control = _StopAndSave(module, interruption, bar)
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=[device.index] if ranks == 1 and device.type == "cuda" else ranks // nodes,
            num_nodes=nodes,
            # The optimisers average their own gradients, because each update has several backward passes.
            strategy=DDPStrategy(broadcast_buffers=False) if ranks > 1 else "auto",
            plugins=[LightningEnvironment()],  # our own ranks, also inside a Slurm job
            max_epochs=-1,
            callbacks=[*hooks.callbacks, control],
            logger=list(hooks.loggers) or False,
            enable_checkpointing=any(isinstance(each, Checkpoint) for each in hooks.callbacks),
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in hooks.callbacks),
            enable_model_summary=False,
        )
        trainer.fit(module, itertools.count())
    return not control.paused


class _StopAndSave(lightning.Callback):
    """Lightning's own checkpoints are pickles, are not atomic, and hold no random state."""

    def __init__(self, module: TrainingModule, interruption: Interruption, bar: ExitStack) -> None:
        self._module, self._interruption, self._bar = module, interruption, bar
        self._label, self._saved_at = "", time.monotonic()
        self._ended = self.paused = False

    def on_train_start(self, *_: Any) -> None:
        self._interruption.listen()  # in place of Lightning's handler, which exits with status 0 and saves nothing
        self._show_progress()

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        module = self._module
        self._show_progress()
        own = self._interruption.number, trainer.should_stop, time.monotonic() - self._saved_at > _MOST_SECONDS_UNSAVED
        number, stopped, late = map(max, zip(*module.dist.gather(own), strict=True))
        if number:
            self._interruption.number = number
        final = bool(stopped) or module.finished
        self._ended = trainer.should_stop = final or bool(number)
        self.paused = self._ended and not final
        if module.wants_checkpoint() or self._ended or late:
            module.save(final)
            self._saved_at = time.monotonic()

    def on_train_end(self, *_: Any) -> None:
        if not self._ended:  # a callback stopped it between epochs
            self._module.save(final=True)

    def _show_progress(self) -> None:
        label, done, total = self._module.position()
        if label != self._label:
            self._bar.close()
            shown = self._module.dist.is_global_zero and total > 1
            self._label, self._report = label, self._bar.enter_context(progress(label, total, done, shown))
        else:
            self._report(done)


def _listed(name: str, given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given] if given else []
    if wrong := [each for each in items if not isinstance(each, kind)]:
        raise UserError(f"{name} takes instances of Lightning's {kind.__name__}, not {wrong[0]!r}.")
    return items


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    with quiet_loggers(logging.WARNING, "lightning.pytorch", "lightning.fabric"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        yield
