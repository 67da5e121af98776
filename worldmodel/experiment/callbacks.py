"""What happens beside training: checkpoints, curves and the progress bar."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import lightning

from worldmodel.experiment.exploration import Exploration
from worldmodel.experiment.tracking import Tracker
from worldmodel.runs.checkpoints import training_state, write_tensors
from worldmodel.runs.folder import Progress, RunFolder


class Checkpoints(lightning.Callback):
    """Counted in simulator steps and written atomically, neither of which Lightning's own are."""

    def __init__(self, folder: RunFolder, module: Exploration) -> None:
        self._folder, self._module = folder, module
        self._saved_at, self._next_kept = module.collector.steps, module.config.save.keep_from
        while self._next_kept <= module.collector.steps:
            self._next_kept *= 2

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        steps = self._module.collector.steps
        while steps >= self._next_kept:
            self._keep_model(self._next_kept)
            self._next_kept *= 2
        if steps - self._saved_at >= self._module.config.save.every:
            self._save()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._module.collector.cut()
        self._keep_model(self._module.collector.steps)
        self._save()

    def _keep_model(self, steps: int) -> None:
        write_tensors(self._folder.kept_model(steps), self._module.learner.average.state_dict())

    def _save(self) -> None:
        collector = self._module.collector
        progress = Progress(collector.steps, len(collector.store), self._module.updates)
        write_tensors(self._folder.checkpoint, training_state(self._module), progress)
        self._saved_at = collector.steps


class Curves(lightning.Callback):
    """Metrics against simulator steps, to the run folder and to MLflow."""

    def __init__(self, folder: RunFolder, module: Exploration, tracker: Tracker, report: Callable[[int], None]) -> None:
        self._folder, self._module, self._tracker, self._report = folder, module, tracker, report
        self._rows = folder.read_metrics()
        self._last = time.perf_counter(), module.collector.steps, module.updates

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
        steps = self._module.collector.steps
        self._report(steps)
        if steps - self._last[1] >= self._module.config.save.log_every or trainer.should_stop:
            self._log()

    def _log(self) -> None:
        module, collector = self._module, self._module.collector
        now = time.perf_counter(), collector.steps, module.updates
        seconds, steps, updates = (after - before for after, before in zip(now, self._last, strict=True))
        row = {
            "steps": collector.steps,
            "updates": module.updates,
            "episodes": len(collector.store),
            "speed/steps_per_second": steps / seconds,
            "speed/updates_per_second": updates / seconds,
            **module.take_metrics(),
        }
        if collector.returns:
            row["recorded_return"] = statistics.mean(collector.returns)
            collector.returns.clear()
        self._last = now
        # Steps that are taken again after a crash keep their first figures.
        if not self._rows or row["steps"] > self._rows[-1]["steps"]:
            self._rows.append(row)
            self._folder.write_metrics(self._rows)
            self._tracker.log_curves([row])
