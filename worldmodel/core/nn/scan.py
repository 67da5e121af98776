"""A step repeated over time, as one operation with one backward pass."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from worldmodel.core.nn import compute
from worldmodel.core.nn.stages import Step, StepStages, Values

_traced: WeakKeyDictionary[object, dict[Any, StepStages]] = WeakKeyDictionary()


def scan(step: Step, state: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The outputs of `step(state, *inputs[t])` for each t, stacked along a first axis. The first is the next state.

    `step` is a method. It reads only its arguments, weights and fixed settings, and draws no random numbers.
    The compiled path computes what this loop does, but casts the weights once, and finds their gradients for all of
    time at once. Only one step is compiled: an unrolled loop would take minutes.
    """
    if compute.compiles():
        given = [each.contiguous() for each in (state, *inputs)]
        stages = _stages_of(step, given)
        return _Scan.apply(stages, *given, *stages.weights.values())  # type: ignore[no-any-return,no-untyped-call]
    steps: list[tuple[Tensor, ...]] = [(state,)]
    for now in zip(*inputs, strict=True):
        steps.append(step(steps[-1][0], *now))
    return tuple(torch.stack(values) for values in zip(*steps[1:], strict=True))


def _stages_of(step: Any, given: list[Tensor]) -> StepStages:
    known = _traced.setdefault(step.__self__, {})
    kinds = [(each.shape, each.dtype, each.device, each.requires_grad) for each in given]
    key = step.__name__, compute.fast_dtype(), compute.is_exact(), torch.get_num_threads(), *kinds
    if key not in known or known[key].is_stale():
        known[key] = StepStages(step, given[0], [each[0] for each in given[1:]])
    return known[key]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stages: StepStages, state: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        fixed = {node: weight.detach() for node, weight in stages.weights.items()}
        stages.prepare(fixed)
        state, steps = state.detach(), []
        with compute.products_with(state[..., 0].numel()):
            for now in zip(*(each.detach() for each in rest[: len(stages.inputs)]), strict=True):
                values = fixed | {stages.state: state} | dict(zip(stages.inputs, now, strict=True))
                stages.forward(values)
                state = values[stages.outputs[0]]
                steps.append(values)
        ctx.stages, ctx.steps = stages, steps
        outputs = {node: torch.stack([values[node] for values in steps]) for node in stages.outputs}
        ctx.mark_non_differentiable(*(outputs[node] for node in outputs if node not in stages.differentiable))
        return tuple(outputs.values())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        stages: StepStages = ctx.stages
        steps: list[Values] = ctx.steps
        for node, gradient in zip(stages.output_gradients, gradients, strict=True):
            for values, now in zip(steps, gradient.contiguous(), strict=True):
                values[node] = now
        carried = torch.zeros_like(steps[0][stages.state])
        with compute.products_with(carried[..., 0].numel()):
            for values in reversed(steps):
                values[stages.later_gradient] = carried
                stages.backward(values)
                carried = values[stages.state_gradient] if stages.state_gradient else carried
        return None, carried, *stages.finish(steps)
