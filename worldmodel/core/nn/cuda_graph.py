"""Replay a whole update as one CUDA graph, so that thousands of launches cost one."""

import gc
from collections.abc import Callable
from contextvars import ContextVar
from typing import Generic, TypeVar

import torch

R = TypeVar("R")

_WARM_UP_CALLS = 3
_after_replay: ContextVar[list[Callable[[], None]] | None] = ContextVar("after_replay", default=None)


def outside_graph(work: Callable[[], None]) -> None:
    """Do `work`, which a graph cannot hold: now, or during a capture, after each replay of that graph."""
    if (deferred := _after_replay.get()) is None:
        work()
    else:
        deferred.append(work)


class CudaGraph(Generic[R]):
    """Calls `function`, by graph replay on a GPU where that is `possible`.

    The function must keep all its state in tensors that it changes in place, and read no tensor's
    value on the host. What it returns is overwritten by the next call.
    """

    def __init__(self, function: Callable[[], R], device: torch.device, possible: bool = True) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and possible else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._deferred: list[Callable[[], None]] = []
        self._calls = 0

    def __call__(self) -> R:
        if self._stream is None:
            return self._function()
        self._calls += 1
        if self._calls <= _WARM_UP_CALLS:
            # Real updates, during which steps compile and state is allocated, on the stream that will capture.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                result = self._function()
            torch.cuda.current_stream().wait_stream(self._stream)
            return result
        self._graph = self._graph or self._capture()
        self._graph.replay()
        for work in self._deferred:
            work()
        return self._result

    def _capture(self) -> torch.cuda.CUDAGraph:
        # Destroying an earlier graph during a capture fails, so the collector runs now and not then.
        collecting, graph, token = gc.isenabled(), torch.cuda.CUDAGraph(), _after_replay.set(self._deferred)
        gc.collect()
        gc.disable()
        try:
            with torch.cuda.graph(graph, stream=self._stream):
                self._result = self._function()
        finally:
            _after_replay.reset(token)
            if collecting:
                gc.enable()
        return graph
