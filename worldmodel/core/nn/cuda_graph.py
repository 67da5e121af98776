"""Replay a whole update as one CUDA graph, so that thousands of launches cost one."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

import torch

R = TypeVar("R")
Work = Callable[[], None]

_after_replay: ContextVar[list[Work] | None] = ContextVar("after_replay", default=None)


def outside_graph(work: Work) -> None:
    """Do `work`, which a graph cannot hold: now, or during a capture, after each replay of that graph."""
    if (deferred := _after_replay.get()) is None:
        work()
    else:
        deferred.append(work)


@contextmanager
def deferring() -> Iterator[list[Work]]:
    """Collect what is given to `outside_graph`, and do none of it."""
    deferred: list[Work] = []
    token = _after_replay.set(deferred)
    try:
        yield deferred
    finally:
        _after_replay.reset(token)


class CudaGraph(Generic[R]):
    """`function`, captured on a `stream` on which it has run before. What it returns is overwritten by the next call.

    The function must keep all its state in tensors that it changes in place, and read no tensor's value on the host.
    """

    def __init__(self, function: Callable[[], R], stream: torch.cuda.Stream) -> None:
        self._graph = torch.cuda.CUDAGraph()
        try:
            # The outer context puts the stream back, which a failed capture does not.
            with (
                torch.cuda.stream(stream),
                _no_collection(),
                deferring() as self._deferred,
                torch.cuda.graph(self._graph, stream=stream),
            ):
                self._result = function()
        except Exception:
            _leave_capture(stream)
            raise

    def __call__(self) -> R:
        self._graph.replay()
        for work in self._deferred:
            outside_graph(work)
        return self._result


def _leave_capture(stream: torch.cuda.Stream) -> None:
    """After a capture has failed, torch's generator refuses to draw until another has ended well."""
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        torch.zeros(1, device=stream.device)


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an earlier graph during a capture fails, so the collector runs before it."""
    collecting = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
