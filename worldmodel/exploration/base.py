"""What every way of exploring shares: its budget, its curves and its checkpoints."""

import math
import statistics
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from planners.registry import ExplorerSpec
from tasks.envs.recorder import Recorder
from tasks.envs.registry import EnvFactory
from tasks.errors import RunError
from tasks.rewards.base import Reward
from tasks.spaces.observations import Spaces
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.core.nn.soap import optimisers_of
from worldmodel.core.world_model import WorldModel
from worldmodel.exploration.episode_log import EpisodeLog, budget_reached
from worldmodel.runs.checkpoints import read_tensors, write_tensors
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder, write_rows
from worldmodel.training.module import TrainingModule
from worldmodel.training.trainer import Hooks

_SECONDS_BETWEEN_WRITES = 2


class ExplorationSpec(NamedTuple):
    """An exploration that has been checked, and can start."""

    folder: RunFolder
    config: Config
    environment: EnvFactory
    explorer: ExplorerSpec
    spaces: Spaces
    exact: bool
    """Whether the environment can be snapshotted, so that a resumed run is the unbroken one."""
    spill: bool = False
    """Whether the replay's images go to disk."""
    hooks: Hooks = Hooks()
    toward: Reward | None = None
    inherited_steps: int = 0
    inherits_model: bool = False

    def recorder(self) -> Callable[[], Recorder]:
        return partial(Recorder, self.environment, self.config.repeat, self.config.collect.episode_limit)


class ExplorerModule(TrainingModule, ABC):
    """Its budget, its curves and its checkpoints are all counted in simulator steps."""

    episode_log: EpisodeLog
    updates: int

    def __init__(self, spec: ExplorationSpec, device: torch.device, dist: DistributedContext) -> None:
        super().__init__(spec.folder.checkpoint, device, dist)
        self.spec, self.config = spec, spec.config
        self.on_metrics: Callable[[], None] = lambda: None
        """Called when the run folder has new metrics."""
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @abstractmethod
    def collecting(self, saved: dict[str, Tensor]) -> AbstractContextManager[None]:
        """Hold the environments open and set `episode_log`, going on from what `under_way` last gave."""

    @abstractmethod
    def explore(self) -> None:
        """Take some steps in the environments, and learn."""

    @abstractmethod
    def take_metrics(self) -> dict[str, float]:
        """The means since the last call."""

    def under_way(self) -> dict[str, Tensor]:
        """This rank's unfinished episodes."""
        return {}

    def cut(self) -> None:
        """End the episodes under way."""

    def inherit(self, weights: dict[str, Tensor]) -> None:
        """Take those of another run's weights that fit."""
        own = self.state_dict()
        self.load_state_dict(own | {key: x for key, x in weights.items() if key in own and own[key].shape == x.shape})

    def kept_model(self) -> WorldModel | None:
        return None

    @contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - began

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Go on from the run's last checkpoint, with the environments open."""
        folder, saved = self.spec.folder, {}
        if folder.progress().steps:
            saved, self.updates = self.read_checkpoint(), folder.progress().updates
        elif folder.manifest.get("start_from"):
            self.inherit(read_tensors(folder.first_weights))
        self._rows, self._unwritten, self._written_at = folder.read_metrics(), False, -math.inf
        with self.collecting(saved):
            self._saved_steps = self.episode_log.steps
            self._logged = time.perf_counter(), self.episode_log.steps, self.updates
            yield

    @property
    def finished(self) -> bool:
        return budget_reached(self.config, self.episode_log.progress())

    def position(self) -> tuple[str, int, int]:
        config, log = self.config, self.episode_log
        return (
            ("Exploring", log.episodes, config.episodes) if config.episodes else ("Exploring", log.steps, config.steps)
        )

    def advance(self) -> None:
        settings, before = self.config.save, self.episode_log.steps
        self.explore()
        steps, kept = self.episode_log.steps, settings.keep_from
        if steps // settings.log_every > before // settings.log_every or self.finished:
            self._log()
        while kept <= steps:
            if kept > before:
                self._keep_model(kept)
            kept *= 2

    def wants_checkpoint(self) -> bool:
        return self.episode_log.steps // self.config.save.every > self._saved_steps // self.config.save.every

    def save(self, final: bool) -> None:
        if final:
            self.cut()
            self._keep_model(self.episode_log.steps)
        episodes = {} if final else self.under_way()
        if self.dist.is_global_zero:
            self.episode_log.store.flush()
            self._write_metrics()
        self.write_checkpoint(episodes, self.episode_log.progress(self.updates, bool(episodes)))
        self._saved_steps = self.episode_log.steps

    def _keep_model(self, steps: int) -> None:
        if self.dist.is_global_zero and (model := self.kept_model()):
            write_tensors(self.spec.folder.kept_model(steps), model.state_dict())

    def _log(self) -> None:
        log, metrics = self.episode_log, self.take_metrics()
        if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise RunError(f"Training diverged: {broken[0]} was not finite by step {log.steps:,}.")
        now = time.perf_counter(), log.steps, self.updates
        seconds, steps, updates = (after - before for after, before in zip(now, self._logged, strict=True))
        row = {"updates": self.updates, "episodes": log.episodes} | metrics
        row |= {"speed/steps_per_second": steps / seconds, "speed/updates_per_second": updates / seconds}
        row |= {f"time/{name}": spent / seconds for name, spent in self._seconds.items()}
        if log.returns and math.isfinite(mean := statistics.fmean(log.returns)):
            row["recorded_return"] = mean
        log.returns.clear()
        self._seconds.clear()
        self._logged = now
        # Steps that are taken again after a crash keep their first figures.
        if not self._rows or log.steps > self._rows[-1]["steps"]:
            self._rows.append({"steps": log.steps, "time": time.time()} | row)
            self._unwritten = True
        learning = bool(metrics) or not optimisers_of(self)
        self.log_metrics(row, log.steps, complete=learning and not self._awaits_return(row))
        if self.dist.is_global_zero and time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write_metrics()

    def _awaits_return(self, row: dict[str, float]) -> bool:
        """Whether a callback monitors the return, and no episode has ended since the last row."""
        monitors = {getattr(callback, "monitor", None) for callback in self.spec.hooks.callbacks}
        return "recorded_return" in monitors - row.keys()

    def _write_metrics(self) -> None:
        if self._unwritten:
            write_rows(self.spec.folder.metrics, self._rows)
            self._unwritten, self._written_at = False, time.monotonic()
            self.on_metrics()
