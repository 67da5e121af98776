"""The independent parts of an update, each in a process of its own where there are cores for that."""

import pickle
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from tasks.seeding import SeedStream, episode_seed
from tasks.workers import Process, available_cores
from worldmodel.core.model_learner import Metrics
from worldmodel.core.nn import shared_memory
from worldmodel.core.nn.compute import ComputeSettings, compute_context
from worldmodel.process import LOW_SPIN


class Job(NamedTuple):
    """Work that reads nothing that another job writes."""

    run: Callable[[], Metrics]
    portable: bool
    """Whether all that it changes, and all that others change for it, are tensors that are changed in place."""


class SideBySide:
    """Runs every job once for each call. The results are the same wherever they run.

    On a CPU each job draws its random numbers from a seed of its own. On a GPU the jobs follow one another in a stream.
    """

    def __init__(self, jobs: Sequence[Job], device: torch.device, seed: int, rank: int) -> None:
        self.jobs, self._on_cpu, self._stream = list(jobs), device.type == "cpu", (seed, SeedStream.UPDATES, rank)
        self.calls = 0
        self._workers: dict[int, Process] = {}
        self._unsent = self._running = False

    @contextmanager
    def spread(self, processes: int, settings: ComputeSettings) -> Iterator[None]:
        """Run the first portable jobs in up to so many workers. They load torch while the caller gets on."""
        moved = [index for index, job in enumerate(self.jobs) if job.portable][: min(processes, len(self.jobs) - 1)]
        with ExitStack() as stack:
            stack.callback(self._workers.clear)
            for index in moved if self._on_cpu and shared_memory.POSSIBLE else ():
                self._workers[index] = worker = Process(cloudpickle.dumps(partial(_Worker, settings)), None, LOW_SPIN)
                stack.callback(worker.close)
                worker.send("start")
            self._unsent = bool(self._workers)
            yield

    def __call__(self) -> list[Metrics]:
        """Each job's metrics. The first job may run on after this returns: then its metrics come from `wait`."""
        if not self._on_cpu:
            return [job.run() for job in self.jobs]
        assert not self._running
        if self._unsent:
            self._send_jobs()
        # With too few cores, explorers start on this one. The model's falls idle first, and then takes one of them.
        for number, (index, worker) in enumerate(self._workers.items(), 1):
            worker.wake("run", self._seed(index), here=number >= available_cores())
        self._running = 0 in self._workers
        results = {i: _seeded(job.run, self._seed(i)) for i, job in enumerate(self.jobs) if i not in self._workers}
        results |= {index: self._receive(index) for index in self._workers if index}
        self.calls += 1
        return [results.get(index, {}) for index in range(len(self.jobs))]

    def wait(self) -> Metrics:
        """Let the first job end. Call this before the next call, and before touching anything that the job uses."""
        running, self._running = self._running, False
        return self._receive(0) if running else {}

    def _receive(self, index: int) -> Metrics:
        return {name: torch.scalar_tensor(value) for name, value in self._workers[index].receive().items()}

    def _seed(self, index: int) -> int:
        return episode_seed(*self._stream, self.calls, index)

    def _send_jobs(self) -> None:
        """A job that cannot be sent, such as one with a class that only this process has, stays here."""
        self._unsent = False
        for worker in self._workers.values():
            worker.receive()
        with tempfile.TemporaryDirectory(prefix="worldmodel-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "tensors")
            pickles = shared_memory.share([self.jobs[index].run for index in self._workers], path)
            for (index, worker), pickled in zip(list(self._workers.items()), pickles, strict=True):
                worker.send("load", pickled, path)
                if not worker.receive():
                    self._workers.pop(index).close()


class _Worker:
    def __init__(self, settings: ComputeSettings) -> None:
        self._stack = ExitStack()
        self._stack.enter_context(compute_context(settings, seed=0))
        self.close = self._stack.close

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def start(self) -> None:
        """Being built is all that there is to do."""

    def load(self, pickled: bytes | None, path: Path) -> bool:
        try:
            self._job = pickled and shared_memory.attach(pickled, path)
        except (ImportError, AttributeError, pickle.UnpicklingError):
            return False
        return bool(pickled)

    def run(self, seed: int) -> dict[str, float]:
        return {name: value.item() for name, value in _seeded(self._job, seed).items()}


def _seeded(job: Any, seed: int) -> Metrics:
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        metrics: Metrics = job()
        return metrics
    finally:
        torch.set_rng_state(before)
