"""What every kind of training has in common: steps, metrics for Lightning, and one checkpoint."""

from abc import ABC, abstractmethod
from pathlib import Path

import lightning
import torch
from torch import Tensor

from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.core.nn.soap import Soap, optimisers_of
from worldmodel.runs import checkpoints
from worldmodel.runs.checkpoints import prefixed, section
from worldmodel.runs.folder import Progress, reading


class TrainingModule(lightning.LightningModule, ABC):
    """A Lightning batch is one call of `advance`, and an epoch lasts until the next metrics are logged.

    So callbacks that monitor a metric, such as `EarlyStopping`, see each logged value once.
    """

    def __init__(self, checkpoint: Path, device: torch.device, dist: DistributedContext | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.checkpoint, self.dist = checkpoint, dist or DistributedContext()
        self.to(device)
        self._epoch_is_over = False

    @property
    @abstractmethod
    def finished(self) -> bool: ...

    @abstractmethod
    def position(self) -> tuple[str, int, int]:
        """For the progress bar: what is being done, how much of it is done, and how much there is."""

    @abstractmethod
    def advance(self) -> None:
        """One step of training."""

    def wants_checkpoint(self) -> bool:
        """Whether to save now, sooner than the clock would."""
        return False

    @abstractmethod
    def save(self, final: bool) -> None:
        """`final` says that training has ended, and was not just paused."""

    def training_step(self, batch: int) -> None:
        self.advance()
        # Lightning counts only the optimiser steps that it sees, and a CUDA graph hides them.
        self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()

    def on_train_batch_start(self, *_: object) -> int | None:
        over, self._epoch_is_over = self._epoch_is_over, False
        return -1 if over else None

    def configure_optimizers(self) -> list[Soap] | None:
        return list(optimisers_of(self).values()) or None

    def log_metrics(self, metrics: dict[str, float], step: int, complete: bool) -> None:
        """Until the metrics are `complete`, loggers get them but no epoch ends, since a monitor would miss its own."""
        if complete:
            values = {name: float(value) for name, value in (metrics | {"step": step}).items()}
            self.log_dict(values, on_step=False, on_epoch=True, batch_size=1, logger=bool(self.loggers))
            self._epoch_is_over = True
        else:
            for logger in self.loggers:
                logger.log_metrics(metrics, step)

    def write_checkpoint(self, collector: dict[str, Tensor] | None = None, progress: Progress | None = None) -> None:
        """Weights and optimisers, with each rank's random state and its `collector`'s."""
        own = prefixed("collector", collector or {}) | prefixed("random", checkpoints.random_state(self.device))
        ranks = self.dist.gather(own)
        if self.dist.is_global_zero:
            state = checkpoints.training_state(self)
            for rank, tensors in enumerate(ranks):
                state |= prefixed(f"rank{rank}", tensors)
            checkpoints.write_tensors(self.checkpoint, state, progress)

    def read_checkpoint(self) -> dict[str, Tensor]:
        """Go back to the checkpoint. Returns the state of this rank's collector."""
        saved = checkpoints.read_tensors(self.checkpoint)
        own = section(f"rank{self.dist.rank}", saved)
        with reading(self.checkpoint):
            checkpoints.restore_training_state(self, saved)
            checkpoints.restore_random_state(section("random", own), self.device)
        return section("collector", own)
