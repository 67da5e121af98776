"""Relabelling stored episodes in this process, and beside it in workers once that is seen to be worth their start."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from tasks import workers
from tasks.envs.registry import EnvFactory
from tasks.episodes import Episode
from tasks.rewards.base import Reward
from tasks.rewards.relabel import Labeller

Reader = Callable[[Sequence[int]], Iterable[tuple[int, Episode]]]
"""Gives the episodes with these numbers, each with its number."""
GoalsOf = Callable[[int, int], np.ndarray]
"""From an episode's number and its length T, its actions' goals [T, G]."""
_WORTH_WORKERS, _JOB = 1.0, 0.2
"""The seconds of work that repay starting a process, and those that a process is given at a time."""


def relabel_parts(
    label: Labeller, read: Reader, parts: Sequence[Sequence[int]], processes: int, goals: GoalsOf | None = None
) -> Iterator[tuple[int, np.ndarray]]:
    """Each episode's number and rewards, in no fixed order. `parts` are the numbers that are best read together."""
    environment, waiting = label.environment, deque(parts)
    if environment and environment.most_open:
        processes = min(processes, environment.most_open)  # each opens it for a moment
    busy: set[workers.Process] = set()
    began, done = time.perf_counter(), 0
    with ExitStack() as stack:
        while waiting:
            for number, episode in read(waiting.popleft()):
                yield number, label(episode, goals(number, len(episode)) if goals else None)
                for worker in workers.ready(busy, 0) if busy else ():
                    yield from worker.receive()
                    count = min(int(_JOB * done / (time.perf_counter() - began)) + 1, len(waiting) // (len(busy) + 1))
                    if count:
                        worker.send([number for _ in range(count) for number in waiting.popleft()])
                    else:
                        busy.remove(worker)
            done += 1
            seconds = time.perf_counter() - began
            if processes and seconds > _JOB / 2 and (left := seconds / done * len(waiting)) > _WORTH_WORKERS:
                builder = partial(_Worker, read, label.rewards, environment, goals)
                busy, processes = set(workers.processes_of([builder] * min(processes, int(left) + 1))), 0
                for worker in busy:
                    stack.callback(worker.close)
                    worker.send([])  # it answers once it has started, and no work waits for that
        for worker in busy:
            yield from worker.receive()


class _Worker:
    def __init__(
        self, read: Reader, rewards: Sequence[Reward], environment: EnvFactory | None, goals: GoalsOf | None
    ) -> None:
        self._read, self._label, self._goals = read, Labeller(rewards, environment), goals

    def __call__(self, numbers: Sequence[int]) -> list[tuple[int, np.ndarray]]:
        parts = [numbers] if numbers else []
        return list(relabel_parts(self._label, self._read, parts, 0, self._goals))

    def close(self) -> None:
        self._label.close()
