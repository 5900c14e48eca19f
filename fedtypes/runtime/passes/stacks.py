"""Finds stacks of matrices that are far larger than what they are made from.

Per-example gradients are such stacks. That of a dense layer is the outer product of the layer's input and
its cotangent, and that of an embedding is zero in all but a few rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import apply, lift
from fedtypes.core.tensor.primitives.elementwise import cast
from fedtypes.core.tensor.primitives.gathers import GATHER, SCATTER
from fedtypes.core.tensor.primitives.layout import broadcast, reshape, transpose
from fedtypes.core.tensor.primitives.products import CONTRACT, contract_groups
from fedtypes.runtime.passes.estimates import estimate_size
from fedtypes.runtime.passes.rewriting import Producers
from fedtypes.runtime.passes.sparse_update import is_zeros, merged_updates

_LEAST_SAVING = 2  # A stack must be so many times as large as its parts.
_DEEPEST = 16

# Changes a part of a stack, given a function that spreads one number for each matrix over that part.
Change = Callable[[Array, Callable[[Array], Array]], Array]


def _along_first_axis(values: Array, like: Array) -> Array:
    return broadcast(reshape(values, (*values.dims, *[1] * (like.ndim - values.ndim))), like.dims)


def _zeros(dtype: Any, shape: dims.Shape) -> Array:
    return broadcast(lift(np.zeros((), dtype)), shape)


@attrs.frozen
class Products:
    """The products of `[count, rows..., summed...]` and `[count, summed..., columns...]`."""

    left: Array
    right: Array
    summed: int

    @property
    def _sizes(self) -> tuple[Dim, ...]:
        """The number of matrices, their rows, the terms of each sum, and their columns."""
        return tuple(map(dims.product, contract_groups(self.left.dims, self.right.dims, 1, self.summed)))

    @property
    def is_compact(self) -> bool:
        _, rows, depth, columns = self._sizes
        rows, columns = estimate_size(rows), estimate_size(columns)
        return isinstance(depth, int) and 0 < _LEAST_SAVING * depth * (rows + columns) <= rows * columns

    def changed(self, change: Change, *, everywhere: bool) -> Products:
        """Unless it is needed `everywhere`, the change goes to the smaller factor alone."""
        smaller = "left" if estimate_size(self._sizes[1]) < estimate_size(self._sizes[3]) else "right"

        def new(factor: Array) -> Array:
            return change(factor, lambda values: _along_first_axis(values, factor))

        names = ("left", "right") if everywhere else (smaller,)
        return attrs.evolve(self, **{name: new(getattr(self, name)) for name in names})

    def total(self) -> Array:
        """A sum of products is one product, with a longer sum."""
        left = np.moveaxis(self.left, 0, -1 - self.summed)
        return apply(CONTRACT, left, self.right, batch=0, summed=self.summed + 1)

    def squared_norms(self) -> Array | None:
        """`|AB|² = sum(AᵀA * BBᵀ)`, which for an outer product is `|a|² |b|²`.

        It is computed in float64. In float32 one factor's squares could overflow or vanish where the
        product's do not, and terms that cancel would leave an error far above that of the product itself.
        For that reason, factors that are float64 already must be vectors.
        """
        count, rows, depth, columns = self._sizes
        left = cast(reshape(self.left, (count, rows, depth)), np.float64)
        right = cast(reshape(self.right, (count, depth, columns)), np.float64)
        if depth == 1:
            return np.sum(np.square(left), (1, 2)) * np.sum(np.square(right), (1, 2))
        if self.left.dtype == np.float64:
            return None
        return np.maximum(np.sum((left.mT @ left) * (right @ right.mT), (1, 2)), 0)


@attrs.frozen
class SparseRows:
    """`count` tables of `height` rows, laid end to end, that are zero but for `updates` added at `index`."""

    count: Dim
    height: int
    index: Array
    updates: Array

    @property
    def is_compact(self) -> bool:
        touched = estimate_size(dims.product(self.index.dims))
        return _LEAST_SAVING * touched <= estimate_size(self.count * self.height)

    def changed(self, change: Change, *, everywhere: bool) -> SparseRows:
        def spread(values: Array) -> Array:
            return _along_first_axis(apply(GATHER, values, self.index // self.height), self.updates)

        return attrs.evolve(self, updates=change(self.updates, spread))

    def total(self) -> Array:
        table = _zeros(self.updates.dtype, (self.height, *self.updates.dims[self.index.ndim :]))
        return apply(SCATTER, table, self.index % self.height, self.updates, add=True)

    def squared_norms(self) -> Array:
        merged, _ = merged_updates(self.count * self.height, self.index, self.updates)
        squares = np.sum(np.square(cast(merged, np.float64)), tuple(range(1, merged.ndim)))
        tables = reshape(self.index // self.height, squares.dims)
        return apply(SCATTER, _zeros(np.float64, (self.count,)), tables, squares, add=True)


@attrs.frozen
class Stack:
    """An array as its parts, and the reshapes and transposes that each of its matrices has been through."""

    parts: Products | SparseRows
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


def find_stack(var: Var, producer: Producers, depth: int = _DEEPEST) -> Stack | None:
    """`var` as a stack along its first axis, if it is one."""
    if not depth or not var.type.shape or (node := producer(var)) is None:
        return None
    if (parts := _parts(node, producer)) is not None:
        return Stack(parts) if parts.is_compact else None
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
    if name == "add" and inputs[position].type == node.outputs[0].type:
        return (lambda stack: stack) if is_zeros(inputs[1 - position], producer) else None
    if name == "negative":
        return lambda stack: stack.changed(lambda part, _: -part)
    if name == "multiply" or (name, position) == ("divide", 0):
        if (scales := _one_for_each(inputs[1 - position], inputs[position], producer)) is not None:
            return lambda stack: stack.scaled(getattr(np, name), scales)
    elif name == "where" and position and is_zeros(inputs[3 - position], producer):
        flags = _one_for_each(inputs[0], inputs[position], producer)
        return None if flags is None else lambda stack: stack.masked(flags if position == 1 else ~flags)
    return None


def _one_for_each(var: Var, stack: Var, producer: Producers) -> Array | None:
    """If `var` is the same throughout each matrix of `stack`, the vector of its values."""
    while node := producer(var, "broadcast"):
        var = node.inputs[0]
    shape = var.type.shape
    if not stack.type.shape or any(size != 1 for size in shape[1:]):
        return None
    return broadcast(reshape(TracedArray(var), shape[:1]), stack.type.shape[:1])
