"""A training step on a GPU, by the fastest path that is seen to compute what eager code does on this machine."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from worldmodel.core.nn import compute
from worldmodel.core.nn.cuda_graph import CudaGraph, deferring
from worldmodel.core.nn.journal import Journal

R = TypeVar("R")

_COMPILED_TOLERANCE, _CAPTURED_TOLERANCE = 0.5, 0.1
"""Compiled code rounds otherwise, and Adam's first step makes a whole step of that wherever a gradient is near 0."""
_FEW_VALUES = 256
"""Tensors with fewer are judged together, since a single such step would decide for each."""


class CheckedStep(Generic[R]):
    """Calls `function`. On a GPU the first call tries it eagerly, compiled and captured, and undoes each trial.

    A path that fails, or differs from the one before it, is given up for the rest of the work.
    Only a `capturable` function, as `CudaGraph` defines it, can be undone. On a GPU any other runs eagerly.
    """

    def __init__(self, function: Callable[[], R], device: torch.device, capturable: bool = True) -> None:
        self._function, self._device, self._capturable = function, device, capturable
        self._chosen = function if device.type == "cpu" else None
        self.differences: dict[str, float] = {}
        """How far each path that was tried lay from the one before it."""

    def __call__(self) -> R:
        self._chosen = self._chosen or self._choose()
        return self._chosen()

    def _eager(self) -> R:
        with compute.uncompiled():
            return self._function()

    def _choose(self) -> Callable[[], R]:
        if not self._capturable:
            return self._eager
        stream = torch.cuda.Stream(self._device)
        trials, fastest = _Trials(self._eager, stream), self._function
        if compute.compiles():
            try:
                self._compare("compiled", trials.run(self._function), trials.run(self._eager), _COMPILED_TOLERANCE)
            except Exception as error:
                compute.stop_compiling(error)
        if compute.captures():
            try:
                # Twice, because a graph that reads a stale tensor is right the first time.
                expected, graph = trials.run(self._function, times=2), CudaGraph(self._function, stream)
                self._compare("captured", trials.run(graph, times=2), expected, _CAPTURED_TOLERANCE)
                fastest = graph
            except Exception as error:
                compute.stop_capturing(error)
        trials.undo()
        return fastest

    def _compare(self, path: str, found: "_Outcome", expected: "_Outcome", tolerance: float) -> None:
        self.differences[path] = difference = found.distance(expected)
        if not difference <= tolerance:
            raise ArithmeticError(f"A {path} update differed from the plain one, by {difference:.2g} of its size.")


class _Outcome(NamedTuple):
    results: list[Tensor]
    changes: list[Tensor]

    def distance(self, other: "_Outcome") -> float:
        """The largest relative difference in any large tensor, in all small ones together, or in the results."""
        pairs = list(zip(self.changes, other.changes, strict=True))
        groups = [[pair] for pair in pairs if pair[0].numel() >= _FEW_VALUES]
        groups += [[pair for pair in pairs if pair[0].numel() < _FEW_VALUES]]
        groups += [list(zip(self.results, other.results, strict=True))]
        joined = [[torch.cat(side) for side in zip(*group, strict=True)] for group in groups if group]
        return max((_relative_difference(*pair) for pair in joined), default=0)


def _relative_difference(found: Tensor, expected: Tensor) -> float:
    known = expected.isfinite()  # a reward that is only recorded need not be
    size = torch.maximum(found[known].norm(), expected[known].norm()).clamp(min=1e-30)
    return float(((found - expected)[known].norm() / size).nan_to_num(torch.inf))


class _Trials:
    """Runs that all begin from the present state and random numbers."""

    def __init__(self, eager: Callable[[], Any], stream: torch.cuda.Stream) -> None:
        self._stream, self._random = stream, torch.cuda.get_rng_state(stream.device)
        with deferring(), Journal() as self._journal:
            eager()

    def run(self, function: Callable[[], Any], times: int = 1) -> _Outcome:
        self.undo()
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream), deferring():
                for _ in range(times):
                    results = [each for each in tree_leaves(function()) if isinstance(each, Tensor)]
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
        pairs = zip(self._journal.changed, self._journal.before, strict=True)
        return _Outcome(
            [each.detach().cpu().double().flatten() for each in results],
            [now.cpu().double() - before.double() for now, before in pairs],
        )

    def undo(self) -> None:
        self._journal.undo()
        torch.cuda.set_rng_state(self._random, self._stream.device)
