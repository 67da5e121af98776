"""What the training loop asks of any way of exploring."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import NamedTuple

import lightning
import torch
from torch import Tensor

from planners.registry import ExplorerSpec
from tasks.envs.recorder import Recorder
from tasks.envs.registry import EnvFactory
from tasks.spaces.observations import Spaces
from worldmodel.core.nn.distributed import DistributedContext
from worldmodel.core.nn.soap import Soap, optimisers_of
from worldmodel.core.world_model import WorldModel
from worldmodel.exploration.episode_log import EpisodeLog
from worldmodel.runs.config import Config
from worldmodel.runs.folder import RunFolder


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
    """Whether the replay's pictures go to disk."""

    def recorder(self) -> Callable[[], Recorder]:
        return partial(Recorder, self.environment, self.config.action_repeat or 1, self.config.collect.episode_limit)


class ExplorerModule(lightning.LightningModule, ABC):
    episode_log: EpisodeLog
    updates: int

    def __init__(self, spec: ExplorationSpec, device: torch.device, dist: DistributedContext) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.spec, self.config, self.place, self.dist = spec, spec.config, device, dist
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @abstractmethod
    def collecting(self, saved: dict[str, Tensor]) -> AbstractContextManager[None]:
        """Hold the environments open and set `episode_log`, going on from what `under_way` last gave."""

    def under_way(self) -> dict[str, Tensor]:
        """This rank's unfinished episodes."""
        return {}

    def cut(self) -> None:
        """End the episodes under way."""

    def kept_model(self) -> WorldModel | None:
        return None

    @abstractmethod
    def take_metrics(self) -> dict[str, float]: ...

    @contextmanager
    def timed(self, activity: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[activity] += time.perf_counter() - began

    def take_seconds(self) -> Mapping[str, float]:
        """What was `timed` since the last call."""
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds

    def configure_optimizers(self) -> list[Soap]:
        return list(optimisers_of(self).values())
