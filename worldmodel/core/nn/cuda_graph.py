"""Replay a whole update as one CUDA graph, so that thousands of launches cost one."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

R = TypeVar("R")
_WARM_UP_CALLS = 3


class CudaGraph(Generic[R]):
    """Calls `function`, by graph replay on a GPU where that is `possible`.

    The function must keep all its state in tensors that it changes in place, and read no tensor's
    value on the host. What it returns is overwritten by the next call.
    """

    def __init__(self, function: Callable[[], R], device: torch.device, possible: bool = True) -> None:
        self._function = function
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and possible else None
        self._graph: torch.cuda.CUDAGraph | None = None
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
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._result = self._function()
        self._graph.replay()
        return self._result
