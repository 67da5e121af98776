"""Many environments stepped together, here or in worker processes, with the same results."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from tasks import workers
from tasks.envs.recorder import Recorder, StepResult
from tasks.envs.registry import own_registrations


class VectorEnv:
    """Environments are addressed by index, and none resets by itself."""

    def __init__(
        self, recorder: Callable[[], Recorder], size: int, processes: int = 0, timeout: float | None = None
    ) -> None:
        group = partial(_Group, recorder, own_registrations())
        self._workers = workers.start([group] * min(max(processes, 1), size), processes > 0, timeout)
        self.size = size

    def call(self, method: str, calls: dict[int, tuple[Any, ...]] | None = None) -> dict[int, Any]:
        """Call a `Recorder` method with the arguments given for each index. By default all are called with none."""
        self._send(method, dict.fromkeys(range(self.size), ()) if calls is None else calls)
        return self._receive()

    def step_async(self, actions: dict[int, np.ndarray], clock: int | None = None) -> None:
        """Returns at once: workers step while the caller does something else."""
        self._send("step", {index: (action, clock) for index, action in actions.items()})

    def step_wait(self) -> dict[int, StepResult]:
        return self._receive()

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _send(self, method: str, calls: dict[int, tuple[Any, ...]]) -> None:
        count = len(self._workers)
        for number, worker in enumerate(self._workers):
            worker.wake(method, {index: call for index, call in calls.items() if index % count == number})

    def _receive(self) -> dict[int, Any]:
        return dict(sorted(item for worker in self._workers for item in worker.receive().items()))


class _Group:
    """One worker's share of the environments."""

    def __init__(self, make: Callable[[], Recorder], registrations: dict[str, EnvSpec]) -> None:
        for name, spec in registrations.items():
            gymnasium.registry.setdefault(name, spec)
        self._make = make
        self._recorders: dict[int, Recorder] = {}

    def __call__(self, method: str, calls: dict[int, tuple[Any, ...]]) -> dict[int, Any]:
        for index in calls.keys() - self._recorders.keys():
            self._recorders[index] = self._make()
        return {index: getattr(self._recorders[index], method)(*call) for index, call in calls.items()}

    def close(self) -> None:
        for recorder in self._recorders.values():
            recorder.close()
