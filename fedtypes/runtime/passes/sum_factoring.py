"""Moves the statistics of a normalization out of the sums of its backward pass.

Differentiation gives sums such as `sum(g * scale + k * x)`, where `k` follows from an earlier sum over those
arrays. As `scale * sum(g) + k * sum(x)` it waits for nothing, so all sums take one pass over the data.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import emit
from fedtypes.core.graph.nodes import Graph, Node, Var
from fedtypes.core.tensor.array import SIZE, Array, TracedArray
from fedtypes.core.tensor.operands import apply, lift
from fedtypes.core.tensor.primitives.reductions import REDUCE
from fedtypes.runtime.passes.estimates import estimate_size
from fedtypes.runtime.passes.rewriting import Producers, rewrite

_LEAST_ELEMENTS, _LEAST_TERMS = 1 << 16, 64  # Of the array and of each sum. Less than that gains nothing.
_DEEPEST = 8

Scaling = tuple[np.ufunc, Var]  # A multiplication or a division by what is the same along the sum.
Term = tuple[list[Scaling], list[Var]]  # A product of the factors that vary along the sum, and its scalings.


def factor_sums(graph: Graph) -> Graph:
    return rewrite(graph, _factored, _is_large_sum)


def _is_large_sum(node: Node) -> bool:
    if node.op is not REDUCE or node.params["kind"] != "sum" or node.inputs[0].type.dtype.kind != "f":
        return False
    shape = node.inputs[0].type.shape
    terms = dims.product(shape[axis] for axis in node.params["axes"])
    return (
        estimate_size(dims.product(shape)) >= _LEAST_ELEMENTS
        and estimate_size(terms) >= _LEAST_TERMS
        and (len(shape) - 1 not in node.params["axes"] or len(node.params["axes"]) > 1)
    )


def _sum_of(node: Node, term: Term) -> Array:
    """The scalings apply one by one, since their product or a reciprocal may overflow where they do not."""
    scalings, factors = term
    total: Array = apply(REDUCE, functools.reduce(operator.mul, map(TracedArray, factors)), **node.params)
    for function, var in scalings:
        total = function(total, TracedArray(var))
    return total


def _follows_from_sum(var: Var, producer: Producers, depth: int) -> bool:
    """Whether it is a statistic such as a variance, whose own sum would overflow first."""
    if not depth or (node := producer(var)) is None:
        return False
    if node.op is REDUCE:
        return bool(node.params["kind"] == "sum")
    is_plain = node.op.elementwise or node.op.name in ("reshape", "broadcast")
    return is_plain and any(_follows_from_sum(x, producer, depth - 1) for x in node.inputs)


def _factored(node: Node, producer: Producers) -> Sequence[Var] | None:
    (x,), axes = node.inputs, node.params["axes"]
    terms = _Terms(producer, axes, x.type.dtype).of(x, _DEEPEST)
    if not all(any(var.type.shape for _, var in scalings) and factors for scalings, factors in terms):
        return None
    # Other scalings, as by the largest value, may be there to keep the sum from overflowing.
    if not any(_follows_from_sum(var, producer, _DEEPEST) for scalings, _ in terms for _, var in scalings):
        return None
    total = functools.reduce(np.add, (_sum_of(node, term) for term in terms))
    # A sum of nothing is 0, also where a factor, such as a variance of nothing, is NaN.
    count = TracedArray(emit(SIZE, [], size=dims.product(x.type.shape))[0])
    result: Array = np.where(count == 0, 0, total)
    return [result.variable]


class _Terms:
    """Writes an array as a sum of products."""

    def __init__(self, producer: Producers, axes: tuple[int, ...], dtype: np.dtype[np.floating]) -> None:
        self._producer, self._axes = producer, axes
        self._minus_one = lift(np.array(-1, dtype)).variable

    def of(self, var: Var, depth: int) -> list[Term]:
        node = self._producer(var) if depth else None
        name = node and node.op.name
        if not var.type.shape:
            return [([(np.multiply, var)], [])]
        if node and name == "broadcast" and all(node.inputs[0].type.shape[axis] == 1 for axis in self._axes):
            return [([(np.multiply, node.inputs[0])], [])]
        if node and name == "negative":
            return [([*a, (np.multiply, self._minus_one)], b) for a, b in self.of(node.inputs[0], depth - 1)]
        if node and name == "divide" and (divisor := self.of(node.inputs[1], 1)[0])[0] and not divisor[1]:
            terms = self.of(node.inputs[0], depth - 1)
            a, b = terms[0] if len(terms) == 1 else ([], [node.inputs[0]])
            ((_, by),) = divisor[0]
            return [([*a, (np.divide, by)], b)]
        if node and name in ("add", "multiply"):
            left, right = (self.of(x, depth - 1) for x in node.inputs)
            if name == "multiply":
                (a, b), (c, d) = (
                    found[0] if len(found) == 1 else ([], [x]) for found, x in zip((left, right), node.inputs)
                )
                return [(a + c, b + d)]
            # Only rounded products are summed apart. `x + offset` may cancel exactly, and then must.
            if all(a and b for a, b in left + right):
                return left + right
        return [([], [var])]
