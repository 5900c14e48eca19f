"""Moves products and sums out of scans."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import emit, needed_nodes
from fedtypes.core.graph.nodes import Graph, Node, Var, symbols_of_param
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.control import SCAN
from fedtypes.core.tensor.primitives.layout import RESHAPE, reshape, transpose
from fedtypes.core.tensor.primitives.products import CONTRACT
from fedtypes.core.tensor.primitives.reductions import REDUCE
from fedtypes.runtime.passes.rewriting import rewrite

# What is hoisted is held for all steps at once. It may be this many times the arrays that the scan
# reads and stacks anyway, which is room for the four gates of an LSTM that returns only its outputs.
_MEMORY_FACTOR = 8


def hoist_from_scans(graph: Graph) -> Graph:
    return rewrite(
        graph, lambda node, _: _hoisted(list(node.inputs), **node.params), lambda node: node.op is SCAN
    )


def _bytes(variables: Iterable[Var]) -> dims.Dim:
    total: dims.Dim = sum(dims.product(var.type.shape) * var.type.dtype.itemsize for var in variables)
    return total


class _Step:
    """What the rewrites of a scan ask about its body."""

    def __init__(self, body: Graph, inputs: Sequence[Var], carries: int, sliced: int) -> None:
        self.body = body
        self.makers = {var: node for node in body.nodes for var in node.outputs}
        self.uses = collections.Counter([*(var for node in body.nodes for var in node.inputs), *body.outputs])
        self.stacks = dict(zip(body.params[carries : carries + sliced], inputs[carries:]))
        self.outer = dict(zip(body.params[carries + sliced :], inputs[carries + sliced :]))
        self.room = _MEMORY_FACTOR * _bytes([*self.stacks, *body.outputs[carries:]])
        self.changing = set(body.params[: carries + sliced])
        for node in body.nodes:
            if not self.changing.isdisjoint(node.inputs):
                self.changing.update(node.outputs)

    def reserve(self, variables: Iterable[Var]) -> bool:
        """Takes room to hold the variables of all steps, if there surely is enough."""
        left = self.room - _bytes(variables)
        self.room = left if (fits := dims.never_negative(left)) else self.room
        return fits

    def product(self, var: Var) -> Node | None:
        node = self.makers.get(var)
        return node if node is not None and node.op is CONTRACT else None

    def added_to(self, carry: int) -> Var | None:
        """The term of which this part of the state is only the running sum."""
        before, after = self.body.params[carry], self.body.outputs[carry]
        node = self.makers.get(after)
        if node is None or node.op.name != "add" or before not in node.inputs:
            return None
        term = node.inputs[node.inputs[0] is before]
        is_private = all(self.uses[var] == 1 for var in (before, after, term))
        return term if is_private and term.type == before.type else None

    def summed(self, carry: int) -> Node | None:
        """The product, or the sum over some axes, that makes that term or its transpose."""
        if (term := self.added_to(carry)) is None:
            return None
        maker = self.product(self.untransposed(term)[0]) or self.reshaped_sum(term)
        if maker is None:
            return None
        known = symbols_of_param(tuple(var.type.shape for var in maker.inputs)) <= self.body.free_symbols
        # What is the same in all steps, such as a weight, would be saved once for each.
        return maker if known and self.changing.issuperset(maker.inputs) else None

    def reshaped_sum(self, var: Var) -> Node | None:
        """A reshape that may fail stays in the scan, where it does not fail if there are no steps."""
        count = dims.product(var.type.shape)
        while (node := self.makers.get(var)) is not None and node.op is RESHAPE:
            var = node.inputs[0]
        is_sum = node is not None and node.op is REDUCE and node.params["kind"] == "sum"
        return node if is_sum and dims.product(var.type.shape) == count else None

    def untransposed(self, var: Var) -> tuple[Var, tuple[int, ...]]:
        node = self.makers.get(var)
        if node is None or node.op.name != "transpose":
            return var, tuple(range(len(var.type.shape)))
        source, axes = self.untransposed(node.inputs[0])
        return source, tuple(axes[i] for i in node.params["axes"])


def _hoisted(inputs: list[Var], *, body: Graph, carries: int, sliced: int, **loop: Any) -> Sequence[Var]:
    """Makes one large product of a scan's many small ones.

    That is done before it for a row times an outer value, and after it for a sum of products, such as the
    gradient of a recurrent weight. A sum of sums, such as that of a bias, goes after it too, if its
    terms are kept anyway.
    """
    step = _Step(body, inputs, carries, sliced)
    projected = {}
    for var in step.makers:
        if (node := step.product(var)) and node.params["batch"] == 0 and node.inputs[0] in step.stacks:
            weight, axes = step.untransposed(node.inputs[1])
            if weight in step.outer and step.reserve([var]):
                factor = transpose(TracedArray(step.outer[weight]), axes).variable
                (projected[var],) = emit(CONTRACT, [step.stacks[node.inputs[0]], factor], **node.params)
    sums = {i: node for i in range(carries) if (node := step.summed(i))}
    terms = {i: dict.fromkeys(step.untransposed(var)[0] for var in node.inputs) for i, node in sums.items()}
    at_hand, saved = {*step.stacks, *body.outputs[carries:]}, list[Var]()
    for i in (i for i, node in sums.items() if node.op is CONTRACT):
        if step.reserve(new := [var for var in terms[i] if var not in at_hand]):
            at_hand.update(new)
            saved += new
    sums = {i: node for i, node in sums.items() if at_hand.issuperset(terms[i])}
    kept = [i for i in range(carries) if i not in sums]
    stacks = {**step.stacks, **projected}
    params = (*(body.params[i] for i in kept), *stacks, *step.outer)
    outputs = (*(body.outputs[i] for i in kept), *body.outputs[carries:], *saved)
    nodes = needed_nodes([node for node in body.nodes if projected.keys().isdisjoint(node.outputs)], outputs)
    operands = [*(inputs[i] for i in kept), *stacks.values(), *step.outer.values()]
    results = emit(
        SCAN, operands, body=Graph(params, nodes, outputs), carries=len(kept), sliced=len(stacks), **loop
    )
    stacks |= zip(outputs[len(kept) :], results[len(kept) :])

    def stacked(var: Var, steps_at: int) -> Var:
        source, axes = step.untransposed(var)
        order = [axis + 1 for axis in axes]
        order.insert(steps_at, 0)
        variable: Var = transpose(TracedArray(stacks[source]), tuple(order)).variable
        return variable

    state = dict(zip(kept, results))
    for i, node in sums.items():
        if node.op is REDUCE:
            axes = (0, *(axis + 1 for axis in node.params["axes"]))
            (total,) = emit(REDUCE, [stacked(node.inputs[0], 0)], kind="sum", axes=axes)
        else:
            (a, b), batch, summed = node.inputs, node.params["batch"], node.params["summed"]
            factors = [stacked(a, len(a.type.shape) - summed), stacked(b, batch)]
            (total,) = emit(CONTRACT, factors, batch=batch, summed=summed + 1)
            total = transpose(TracedArray(total), step.untransposed(step.added_to(i) or total)[1]).variable
        state[i] = (TracedArray(inputs[i]) + reshape(TracedArray(total), inputs[i].type.shape)).variable
    return [*(state[i] for i in range(carries)), *results[len(kept) : len(results) - len(saved)]]
