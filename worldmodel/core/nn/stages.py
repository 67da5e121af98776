"""One step of a `scan`, traced with its gradients and cut into stages by how often each must run.

prepare   once        what follows from the weights alone, such as their casts
forward   each step   the outputs. It keeps means, and the operands and results of products; the rest is computed again
backward  each step   only what the state's gradient needs, since the step before is waiting for that
finish    once        the gradients of the weights and the inputs, as batched products over all of time
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from worldmodel.core.nn import compute

Step = Callable[..., tuple[Tensor, ...]]
Values = dict[fx.Node, Tensor]
_PRODUCTS = torch.ops.aten.mm.default, torch.ops.aten.bmm.default


class StepStages:
    """Its attributes name the values that a scan gives to the stages and takes from them."""

    def __init__(self, step: Step, state: Tensor, inputs: Sequence[Tensor]) -> None:
        with compute.uncompiled(tracing=True):
            module, differentiable = _trace(step, state, inputs)
        graph, count = module.graph, len(inputs)
        given = graph.find_nodes(op="placeholder")
        self.state, self.inputs, self.later_gradient = given[0], given[1 : 1 + count], given[1 + count]
        self.output_gradients = given[2 + count :]
        results: Any = graph.output_node().args[0]
        self.outputs, (self.state_gradient, *gradients) = results[: len(differentiable)], results[len(differentiable) :]
        self.differentiable = {node for node, has in zip(self.outputs, differentiable, strict=True) if has}

        read = {node: getattr(module, node.target) for node in graph.find_nodes(op="get_attr")}
        self.weights: Values = _one_node_each(read)
        self._trained = [weight.requires_grad for weight in self.weights.values()]
        of_weights = iter(gradients[count:])
        self._gradients = [*gradients[:count], *(next(of_weights) if each else None for each in self._trained)]
        self._cut(graph, given)

    def is_stale(self) -> bool:
        return self._trained != [weight.requires_grad for weight in self.weights.values()]

    def finish(self, steps: list[Values]) -> list[Tensor | None]:
        """The gradients of the inputs, and then those of the weights."""
        values = {
            node: steps[0][node] if node in self._fixed else torch.stack([each[node] for each in steps])
            for node in self._finish.needs
        }
        self._finish(values)
        return [values[node] if node else None for node in self._gradients]

    def _cut(self, graph: fx.Graph, given: list[fx.Node]) -> None:
        varying, tensors = _descendants(graph, given), {node for node in graph.nodes if _is_tensor(node)}
        self._fixed = fixed = (_descendants(graph, self.weights) - varying) & tensors
        forward = _ancestors(self.outputs)
        kept = {each for node in forward if node.target in _PRODUCTS for each in (node, *node.all_input_nodes)}
        kept = (kept | {node for node in forward if node.target is torch.ops.aten.mean.dim}) & varying
        carried = [self.state_gradient] if self.state_gradient else []
        waited_for = _ancestors(carried) & _descendants(graph, [self.later_gradient, *self.output_gradients]) & tensors
        at_hand = fixed | set(given)

        gradients = [node for node in self._gradients if node]
        self._finish = _Stage(graph, gradients, at_hand | kept | waited_for, self._over_time)
        later = [node for node in self._finish.needs if node in waited_for - at_hand]
        self.backward = _Stage(graph, carried + later, at_hand | kept)
        later = [node for node in self.backward.needs + self._finish.needs if node in kept - at_hand]
        self.forward = _Stage(graph, self.outputs + later, at_hand)
        later = [node for node in self.forward.needs + self.backward.needs + self._finish.needs if node in fixed]
        self.prepare = _Stage(graph, later, self.weights, lambda module, _: module)

    def _over_time(self, module: fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        axes = tuple(None if node in self._fixed else 0 for node in self._finish.needs)
        summed = [node in self._gradients[len(self.inputs) :] for node in self._finish.gives]

        def finish(*values: Tensor) -> list[Tensor]:
            gradients = torch.vmap(module, axes)(*values)
            return [each.sum(0) if total else each for each, total in zip(gradients, summed, strict=True)]

        return compute.compile_graph(make_fx(finish)(*examples), examples)


class _Stage:
    """The part of a graph that `gives` some values from others. It is compiled when it first sees them."""

    def __init__(
        self,
        graph: fx.Graph,
        gives: list[fx.Node],
        at_hand: Collection[fx.Node],
        build: Callable[[fx.GraphModule, list[Tensor]], Callable[..., Any]] = compute.compile_graph,
    ) -> None:
        self.gives, self._build = list(dict.fromkeys(gives)), build
        used, part = _ancestors(gives, at_hand), fx.Graph()
        self.needs = [node for node in graph.nodes if node in used and node in at_hand]
        copies = {node: part.placeholder(f"input{index}") for index, node in enumerate(self.needs)}
        for node in graph.nodes:
            if node in used and node not in copies:
                copies[node] = part.node_copy(node, copies.__getitem__)
        part.output(tuple(copies[node] for node in self.gives))
        self._module = fx.GraphModule(torch.nn.Module(), part)
        self._run: Callable[..., Any] | None = None

    def __call__(self, values: Values) -> None:
        if self.gives:
            arguments = [values[node] for node in self.needs]
            self._run = self._run or self._build(self._module, arguments)
            values.update(zip(self.gives, self._run(*arguments), strict=True))


def _trace(step: Step, state: Tensor, inputs: Sequence[Tensor]) -> tuple[fx.GraphModule, list[bool]]:
    """The step's graph, and which of its outputs have gradients.

    From (state, *inputs, the next state's gradient from later steps, *the outputs' gradients), the graph gives
    (*outputs, the state's gradient, *the inputs' gradients, *the trained weights' gradients).
    """
    inputs = [each.detach().requires_grad_(each.requires_grad) for each in inputs]
    state = state.detach().clone().requires_grad_(state.requires_grad or step(state, *inputs)[0].requires_grad)
    outputs, alone = step(state, *inputs), make_fx(lambda *given: step(*given))(state, *inputs)
    read = dict.fromkeys(getattr(alone, node.target) for node in alone.graph.find_nodes(op="get_attr"))
    trained = [weight for weight in read if weight.requires_grad]

    def with_gradients(state: Tensor, *rest: Tensor) -> list[Tensor | None]:
        now, (later, first, *others) = rest[: len(inputs)], rest[len(inputs) :]
        outputs = step(state, *now)
        pairs = [pair for pair in zip(outputs, (later + first, *others), strict=True) if pair[0].requires_grad]
        sources = [state, *now, *trained]
        wanted = [each for each in sources if each.requires_grad]
        ends, gradients = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        found = iter(torch.autograd.grad(ends, wanted, gradients, materialize_grads=True) if pairs else ())
        results = [*outputs, *(next(found, None) if each.requires_grad else None for each in sources)]
        # A copy is a value of its own, with the strides that the next stage was compiled for. It costs nothing there.
        return [None if each is None else each.clone(memory_format=torch.contiguous_format) for each in results]

    zeros = [each.new_zeros(each.shape) for each in (state, *outputs)]
    return make_fx(with_gradients)(state, *inputs, *zeros), [each.requires_grad for each in outputs]


def _one_node_each(read: Values) -> Values:
    """Tracing makes a node for each use of a weight."""
    first: dict[Tensor, fx.Node] = {}
    for node, weight in read.items():
        if first.setdefault(weight, node) is not node:
            node.replace_all_uses_with(first[weight])
    return {node: weight for weight, node in first.items()}


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)


def _ancestors(nodes: Iterable[fx.Node], ends: Collection[fx.Node] = ()) -> set[fx.Node]:
    """The nodes and all that they are computed from, going back no further than `ends`."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in ends else node.all_input_nodes
    return found


def _descendants(graph: fx.Graph, nodes: Iterable[fx.Node]) -> set[fx.Node]:
    found = set(nodes)
    for node in graph.nodes:
        if found.intersection(node.all_input_nodes):
            found.add(node)
    return found
