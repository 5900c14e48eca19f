"""Finds stacks of matrices that are far larger than what they are made from, as per-example gradients are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import lift
from fedtypes.core.tensor.primitives.elementwise import cast
from fedtypes.core.tensor.primitives.layout import broadcast, reshape, transpose
from fedtypes.core.tensor.primitives.products import CONTRACT
from fedtypes.runtime.passes.factors import Change, Products, Shifted, SparseRows
from fedtypes.runtime.passes.rewriting import Producers
from fedtypes.runtime.passes.sparse_update import is_zeros

_DEEPEST = 16
_MOST_TERMS = 64


@attrs.frozen
class Stack:
    """An array as its parts, and the reshapes and transposes that each of its matrices has been through."""

    parts: Products | SparseRows | Shifted
    moves: tuple[Node, ...] = ()

    def changed(self, change: Change, *, everywhere: bool = False) -> Stack:
        return attrs.evolve(self, parts=self.parts.changed(change, everywhere=everywhere))

    def scaled(self, function: Callable[[Array, Array], Array], values: Array) -> Stack:
        """Each matrix multiplied or divided by its own number."""
        return self.changed(lambda part, spread: function(part, spread(values)))

    def masked(self, kept: Array) -> Stack:
        """With zeros for the matrices that are not `kept`, either of whose factors may hold a NaN."""
        return self.changed(lambda part, spread: np.where(spread(kept), part, 0), everywhere=True)

    def total(self) -> Array:
        """The sum of the matrices, with a first axis of size 1."""
        total = self.parts.total()[None]
        for node in self.moves:
            if node.op.name == "transpose":
                total = transpose(total, node.params["axes"])
            else:
                total = reshape(total, (1, *node.params["shape"][1:]))
        return total

    def shifted(self, shared: Array) -> Stack:
        """With `shared`, whose first axis has size 1, added to each matrix."""
        assert not isinstance(self.parts, Shifted)
        for node in reversed(self.moves):
            if node.op.name == "transpose":
                shared = transpose(shared, tuple(np.argsort(node.params["axes"]).tolist()))
            else:
                shared = reshape(shared, (1, *node.inputs[0].type.shape[1:]))
        count, *shape = self.parts.shape
        ones = broadcast(lift(np.ones((), shared.dtype)), (count,))
        return attrs.evolve(self, parts=Shifted(self.parts, reshape(shared, tuple(shape)), ones))

    def unmoved(self) -> Products | SparseRows | None:
        """Parts that give the array with no move, if there are such."""
        parts = self.parts
        if isinstance(parts, SparseRows):
            return None if self.moves else parts
        if isinstance(parts, Shifted) or len(parts.shape) != 3 or parts.left.ndim - parts.summed != 2:
            return None
        if any(node.params.get("axes") != (0, 2, 1) for node in self.moves):
            return None
        return parts.transposed() if len(self.moves) % 2 else parts


def find_stack(var: Var, producer: Producers, depth: int = _DEEPEST) -> Stack | None:
    """`var` as a stack along its first axis, if it is one."""
    if not depth or not var.type.shape or (node := producer(var)) is None:
        return None
    if (parts := _parts(node, producer)) is not None:
        return Stack(parts) if parts.is_compact else None
    if node.op.name in ("add", "subtract"):
        return _sum_of_terms(var, producer, depth)
    for position, operand in enumerate(node.inputs):
        step = _step(node, position, producer)
        if step and (stack := find_stack(operand, producer, depth - 1)):
            return step(stack)
    return None


def _parts(node: Node, producer: Producers) -> Products | SparseRows | None:
    if node.op is CONTRACT and node.params["batch"] == 1:
        return Products(TracedArray(node.inputs[0]), TracedArray(node.inputs[1]), node.params["summed"])
    if node.op.name == "reshape" and (scatter := producer(node.inputs[0], "scatter")):
        table, index, updates = scatter.inputs
        match node.params["shape"]:
            case (count, int(height), *row) if height and (count * height, *row) == table.type.shape:
                if scatter.params["add"] and is_zeros(table, producer):
                    return SparseRows(count, height, TracedArray(index), TracedArray(updates))
    return None


def _sum_of_terms(var: Var, producer: Producers, depth: int) -> Stack | None:
    """Each use of a weight adds a stack to its gradients, and a regularizer adds what all examples share."""
    pending, stacks, shared = [(var, False)], list[Stack](), list[Array]()
    for _ in range(_MOST_TERMS):
        term, is_negated = pending.pop()
        if is_zeros(term, producer):
            pass
        elif (matrix := _same_for_all(term, var, producer)) is not None:
            shared.append(-matrix if is_negated else matrix)
        elif node := producer(term, "add", "subtract"):
            pending += zip(node.inputs, (is_negated, is_negated != (node.op.name == "subtract")))
        elif (stack := find_stack(term, producer, depth - 1)) is None:
            return None
        else:
            stacks.append(stack.changed(lambda part, _: -part) if is_negated else stack)
        if not pending:
            break
    if pending or (stack := _joined(stacks)) is None:
        return None
    if not shared:
        return stack
    return None if isinstance(stack.parts, Shifted) else stack.shifted(functools.reduce(np.add, shared))


def _joined(stacks: Sequence[Stack]) -> Stack | None:
    """Their sum, if it has a compact form too."""
    if len(stacks) == 1:
        return stacks[0]
    parts: list[Any] = [stack.unmoved() for stack in stacks]
    if set(map(type, parts)) not in ({Products}, {SparseRows}):
        return None
    total = functools.reduce(lambda a, b: a.joined(b), parts)
    return Stack(total) if total.is_compact else None


def keeps_first_axis(node: Node) -> bool:
    """Whether it only moves elements within each matrix of a stack."""
    if node.op.name == "transpose":
        return bool(node.params["axes"][0] == 0)
    if node.op.name != "reshape":
        return False
    before, after = node.inputs[0].type.shape, node.params["shape"]
    return bool(before[:1] == after[:1] and dims.product(before) == dims.product(after))


def widens_floats(node: Node) -> bool:
    return node.op.name == "cast" and (node.inputs[0].type.dtype, node.params["dtype"]) == ("f4", "f8")


def _step(node: Node, position: int, producer: Producers) -> Callable[[Stack], Stack] | None:
    """What `node` does to a stack that is its input at `position`, if the result is a stack too."""
    name, inputs = node.op.name, node.inputs
    if keeps_first_axis(node):
        return lambda stack: attrs.evolve(stack, moves=(*stack.moves, node))
    if widens_floats(node):
        return lambda stack: stack.changed(lambda part, _: cast(part, np.float64), everywhere=True)
    if name == "negative":
        return lambda stack: stack.changed(lambda part, _: -part)
    if name == "multiply" or (name, position) == ("divide", 0):
        if (scales := _one_for_each(inputs[1 - position], inputs[position], producer)) is not None:
            return lambda stack: stack.scaled(getattr(np, name), scales)
    elif name == "where" and position and is_zeros(inputs[3 - position], producer):
        flags = _one_for_each(inputs[0], inputs[position], producer)
        return None if flags is None else lambda stack: stack.masked(flags if position == 1 else ~flags)
    return None


def _before_broadcasts(var: Var, producer: Producers) -> Var:
    while node := producer(var, "broadcast"):
        var = node.inputs[0]
    return var


def _same_for_all(var: Var, stack: Var, producer: Producers) -> Array | None:
    """If `var` repeats one matrix throughout `stack`, that matrix, with a first axis of size 1."""
    source = _before_broadcasts(var, producer)
    if source.type.shape and (source is var or source.type.shape[0] != 1):
        return None
    return broadcast(TracedArray(source), (1, *stack.type.shape[1:]))


def _one_for_each(var: Var, stack: Var, producer: Producers) -> Array | None:
    """If `var` is the same throughout each matrix of `stack`, the vector of its values."""
    var = _before_broadcasts(var, producer)
    shape = var.type.shape
    if not stack.type.shape or any(size != 1 for size in shape[1:]):
        return None
    return broadcast(reshape(TracedArray(var), shape[:1]), stack.type.shape[:1])
