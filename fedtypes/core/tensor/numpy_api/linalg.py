"""Products and norms."""

import collections
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph.dims import Dim
from fedtypes.core.tensor.array import Array, implements, untraceable
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.operands import apply, dims_of, shape_error, to_axes
from fedtypes.core.tensor.primitives.layout import ensure_shape, reshape, surely_differ, transpose
from fedtypes.core.tensor.primitives.products import CONTRACT
from fedtypes.core.tensor.promotion import common_dtype, common_size, convert

Labels = Sequence[Hashable]


def _arranged(x: Array, labels: Labels, order: Labels) -> Array:
    """`x` with its axes in `order`, summed over those that are not in it."""
    extra = tuple(axis for axis, label in enumerate(labels) if label not in order)
    kept = [label for label in labels if label in order]
    return transpose(np.sum(x, extra, x.dtype) if extra else x, tuple(map(kept.index, order)))


def _product(a: Array, left: Labels, b: Array, right: Labels, result: Labels) -> Array:
    """The einsum of two operands, with a label for each axis."""
    dtype = common_dtype(a, b)
    a, b = (convert(x, np.int64 if dtype.kind == "b" else dtype) for x in (a, b))
    sizes: dict[Hashable, Dim] = dict(zip(left, a.dims))
    for label, size in zip(right, b.dims):
        if surely_differ(sizes.setdefault(label, size), size):
            raise shape_error("the shapes of a product do not fit", a.dims, b.dims)
        sizes[label] = common_size([sizes[label], size])
    a, b = (ensure_shape(x, tuple(sizes[label] for label in own)) for x, own in ((a, left), (b, right)))
    batch = [label for label in result if label in left and label in right]
    rows = [label for label in result if label not in right]
    columns = [label for label in result if label not in left]
    summed = [label for label in left if label in right and label not in result]
    a, b = _arranged(a, left, batch + rows + summed), _arranged(b, right, batch + summed + columns)
    product = apply(CONTRACT, a, b, batch=len(batch), summed=len(summed))
    return convert(_arranged(product, batch + rows + columns, result), dtype)


def _without_stretched(x: Array, labels: Labels, other: dict[Hashable, Dim]) -> tuple[Array, Labels]:
    """Drops the axes of size 1 that broadcast against a longer one of the other operand."""
    kept = [(label, size) for label, size in zip(labels, dims_of(x)) if size != 1 or other.get(label, 1) == 1]
    return reshape(x, tuple(size for _, size in kept)), [label for label, _ in kept]


def _broadcasting_product(a: Array, left: Labels, b: Array, right: Labels, result: Labels) -> Array:
    in_a, in_b = (
        {k: n for k, n in zip(own, dims_of(x)) if k in result} for x, own in ((a, left), (b, right))
    )
    return _product(*_without_stretched(a, left, in_b), *_without_stretched(b, right, in_a), result)


@implements(np.matmul)
def matmul(a: Array, b: Array) -> Array:
    a, b = as_operand(a), as_operand(b)
    rank_a, rank_b = len(dims_of(a)), len(dims_of(b))
    if not rank_a or not rank_b:
        raise shape_error("a matrix product takes no scalars", dims_of(a), dims_of(b), hint="scale with `*`")
    rows, columns = ["row"] * (rank_a > 1), ["column"] * (rank_b > 1)
    left, right = [*range(-rank_a, -2), *rows, "k"], [*range(-rank_b, -2), "k", *columns]
    return _broadcasting_product(a, left, b, right, [*range(-max(rank_a, rank_b), -2), *rows, *columns])


@implements(np.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    rank_a, rank_b = len(dims_of(a)), len(dims_of(b))
    of_a, of_b = (list(range(-axes, 0)), list(range(axes))) if isinstance(axes, int) else axes
    paired = dict(zip(to_axes(of_b, rank_b), to_axes(of_a, rank_a), strict=True))
    left, right = list(range(rank_a)), [paired.get(axis, rank_a + axis) for axis in range(rank_b)]
    return _product(a, left, b, right, [label for label in left + right if label not in paired.values()])


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    a, b = as_operand(a), as_operand(b)
    return tensordot(a, b, (-1, max(0, len(dims_of(b)) - 2))) if dims_of(a) and dims_of(b) else a * b


@implements(np.inner)
def inner(a: Array, b: Array) -> Array:
    return tensordot(a, b, (-1, -1)) if dims_of(a) and dims_of(b) else a * b


@implements(np.vdot)
def vdot(a: Array, b: Array) -> Array:
    return tensordot(np.ravel(a), np.ravel(b), 1)


@implements(np.outer)
def outer(a: Array, b: Array) -> Array:
    return np.ravel(a)[:, None] * np.ravel(b)


def _labels(term: str, rank: int) -> list[Hashable]:
    """The letters of a term, with a negative number for each axis that `...` stands for."""
    before, dots, after = term.partition("...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise shape_error(f"the einsum term {term!r} does not fit an array of rank {rank}")
    if len(set(before + after)) < len(before + after):
        raise untraceable(f"the einsum term {term!r} repeats a letter", "take the diagonal by indexing first")
    return [*before, *range(-spare, 0), *after]


@implements(np.einsum)
def einsum(subscripts: str, *operands: Array, optimize: Any = False) -> Array:
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not 1 <= len(operands) <= 2 or inputs.count(",") + 1 != len(operands):
        raise untraceable("np.einsum takes one or two operands, and a term for each", "chain several calls")
    terms = [_labels(term, len(dims_of(x))) for term, x in zip(inputs.split(","), operands)]
    counts = collections.Counter(label for term in terms for label in term)
    spare = sum(isinstance(label, int) for label in counts)
    if not arrow:
        output = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and isinstance(k, str)))
    result = _labels(output, len(output.replace("...", "")) + spare)
    if not set(result) <= set(counts):
        raise shape_error(f"the result of {subscripts!r} has a letter that no operand has")
    if len(operands) == 1:
        return _arranged(operands[0], terms[0], result)
    return _broadcasting_product(operands[0], terms[0], operands[1], terms[1], result)


@implements(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x = x if x.dtype.kind == "f" else x.astype(np.float64)
    if ord is None or ord == "fro" or (ord == 2 and len(to_axes(axis, x.ndim)) == 1):
        squares = np.sum(np.square(x), axis, keepdims=keepdims)
        # The root has no slope at 0, where the norm's usual subgradient is 0.
        return np.where(squares == 0, 0, np.sqrt(np.where(squares == 0, 1, squares)))
    if len(to_axes(axis, x.ndim)) != 1:
        raise untraceable(f"the matrix norm {ord!r} is not supported", "flatten the array for a vector norm")
    if ord == np.inf:
        return np.max(np.abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return np.min(np.abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(np.abs(x) if ord else (x != 0).astype(x.dtype), axis, keepdims=keepdims)
    return np.sum(np.abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)
