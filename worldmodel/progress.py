"""Progress on standard error: a bar with the time left, or plain lines when piped."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

Item = TypeVar("Item")
_LINE_SECONDS = 15
_quiet = False


def say(message: str) -> None:
    if not _quiet:
        print(message, file=sys.stderr, flush=True)


def be_quiet() -> None:
    """For the rest of this process, which is one job among many."""
    global _quiet
    _quiet = True


@contextmanager
def progress(label: str, total: int, done: int = 0, shown: bool = True) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the amount done so far."""
    console = Console(stderr=True)
    if not shown or _quiet:
        yield lambda _: None
        return
    if not (console.is_terminal or console.is_jupyter):
        yield _Lines(label, total, done)
        return
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with bars.Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda amount: bar.update(task, completed=amount)


def track(items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    with progress(label, total) as report:
        for count, item in enumerate(items, 1):
            yield item
            report(count)


class _Lines:
    def __init__(self, label: str, total: int, done: int) -> None:
        self._label, self._total, self._done = label, total, done
        self._began = time.monotonic()
        self._said: float | None = None
        self._last = self._began

    def __call__(self, amount: int) -> None:
        now, counts = time.monotonic(), f"{self._label}: {amount:,} of {self._total:,}"
        if amount >= self._total > self._done:
            say(f"{counts}, took {timedelta(seconds=round(now - self._began))}")
            self._done = amount
        elif self._said is None or self._said < self._last <= now - _LINE_SECONDS:
            self._said, self._done = now, amount  # the first piece, or a long one after short ones, may have compiled
        elif now - self._said >= _LINE_SECONDS and amount > self._done:
            left = (self._total - amount) * (now - self._said) / (amount - self._done)
            say(f"{counts}, {timedelta(seconds=round(left))} left")
            self._said, self._done = now, amount
        self._last = now
