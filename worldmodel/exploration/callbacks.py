"""What happens after each training step: deciding to stop, curves, and checkpoints."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning

from tasks.errors import RunError
from worldmodel.exploration.base import ExplorerModule
from worldmodel.exploration.episode_log import budget_reached
from worldmodel.runs.checkpoints import prefixed, random_state, training_state, write_tensors
from worldmodel.runs.folder import write_rows
from worldmodel.training.signals import Interruption

_MOST_SECONDS_UNSAVED = 120
_SECONDS_BETWEEN_WRITES = 2


class StopAtBudget(lightning.Callback):
    """Ends training when the budget is spent, or when any rank has had a signal."""

    def __init__(self, module: ExplorerModule, interruption: Interruption, report: Callable[[], None]) -> None:
        self._module, self._interruption, self._report = module, interruption, report

    def on_train_start(self, *_: Any) -> None:
        self._interruption.listen()  # in place of Lightning's handler, which exits with status 0 and saves nothing

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        module = self._module
        self._report()
        if number := max(module.dist.gather(self._interruption.number)):
            self._interruption.number = number
        trainer.should_stop = bool(number) or budget_reached(module.config, module.episode_log.progress())


class MetricsWriter(lightning.Callback):
    """Metrics against simulator steps, to the run folder, from where they reach MLflow."""

    def __init__(self, module: ExplorerModule, written: Callable[[], None]) -> None:
        self._module, self._written = module, written
        self._rows, self._unwritten, self._written_at = module.spec.folder.read_metrics(), False, -math.inf
        self._last = time.perf_counter(), module.episode_log.steps, module.updates

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        every = self._module.config.save.log_every
        if self._module.episode_log.steps // every > self._last[1] // every or trainer.should_stop:
            self._log()
            if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
                self.write()

    def write(self) -> None:
        if self._unwritten and self._module.dist.is_global_zero:
            write_rows(self._module.spec.folder.metrics, self._rows)
            self._unwritten, self._written_at = False, time.monotonic()
            self._written()

    def _log(self) -> None:
        module, episode_log = self._module, self._module.episode_log
        now = time.perf_counter(), episode_log.steps, module.updates
        seconds, steps, updates = (after - before for after, before in zip(now, self._last, strict=True))
        metrics = module.take_metrics()
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"Training diverged: {broken[0]} was not finite by step {episode_log.steps:,}.")
        row = {
            "steps": episode_log.steps,
            "time": time.time(),
            "updates": module.updates,
            "episodes": episode_log.episodes,
        }
        row |= {"speed/steps_per_second": steps / seconds, "speed/updates_per_second": updates / seconds}
        row |= metrics | {f"time/{name}": spent / seconds for name, spent in module.take_seconds().items()}
        if episode_log.returns and math.isfinite(mean := statistics.fmean(episode_log.returns)):
            row["recorded_return"] = mean
        episode_log.returns.clear()
        self._last = now
        # Steps that are taken again after a crash keep their first figures.
        if not self._rows or row["steps"] > self._rows[-1]["steps"]:
            self._rows.append(row)
            self._unwritten = True


class Checkpoints(lightning.Callback):
    """Counted in simulator steps and written atomically, neither of which Lightning's own are."""

    def __init__(self, module: ExplorerModule, curves: MetricsWriter) -> None:
        self._module, self._curves = module, curves
        self._saved = time.monotonic(), module.episode_log.steps
        self._next_kept = module.config.save.keep_from
        while self._next_kept <= module.episode_log.steps:
            self._next_kept *= 2

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        module, (saved_at, saved_steps) = self._module, self._saved
        steps, every = module.episode_log.steps, module.config.save.every
        while steps >= self._next_kept:
            self._keep_model(self._next_kept)
            self._next_kept *= 2
        late = any(module.dist.gather(time.monotonic() - saved_at > _MOST_SECONDS_UNSAVED))
        if (late or steps // every > saved_steps // every) and not trainer.should_stop:
            self._save(under_way=True)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        module = self._module
        goes_on = module.spec.exact and not budget_reached(module.config, module.episode_log.progress())
        if not goes_on:
            module.cut()
            self._keep_model(module.episode_log.steps)
        self._save(goes_on)

    def _keep_model(self, steps: int) -> None:
        if self._module.dist.is_global_zero and (model := self._module.kept_model()):
            write_tensors(self._module.spec.folder.kept_model(steps), model.state_dict())

    def _save(self, under_way: bool) -> None:
        module = self._module
        episodes = module.under_way() if under_way else {}
        ranks = module.dist.gather(prefixed("collector", episodes) | prefixed("random", random_state(module.place)))
        if module.dist.is_global_zero:
            module.episode_log.store.flush()
            self._curves.write()
            state = training_state(module)
            for rank, own in enumerate(ranks):
                state |= prefixed(f"rank{rank}", own)
            write_tensors(
                module.spec.folder.checkpoint, state, module.episode_log.progress(module.updates, bool(episodes))
            )
        self._saved = time.monotonic(), module.episode_log.steps
