"""Products and norms."""

import collections
import itertools
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph.dims import Dim
from fedtypes.core.tensor.array import Array, implements
from fedtypes.core.tensor.creation import as_operand
from fedtypes.core.tensor.numpy_api.shapes import on_array
from fedtypes.core.tensor.numpy_api.statistics import root
from fedtypes.core.tensor.operands import apply, dims_of, shape_error, to_axes
from fedtypes.core.tensor.primitives.layout import ensure_shape, reshape, surely_differ, transpose, with_size
from fedtypes.core.tensor.primitives.products import CONTRACT
from fedtypes.core.tensor.promotion import common_size, convert, default_dtype, floating
from fedtypes.core.tensor.refusals import untraceable

Labels = Sequence[Hashable]
_INNER = "inner"  # The axis that `matmul` sums over.


def _arranged(x: Array, labels: Labels, order: Labels) -> Array:
    """`x` with its axes in `order`, summed over those that are not in it."""
    extra = tuple(axis for axis, label in enumerate(labels) if label not in order)
    kept = [label for label in labels if label in order]
    return transpose(np.sum(x, extra, x.dtype) if extra else x, tuple(map(kept.index, order)))


def _product(a: Array, left: Labels, b: Array, right: Labels, result: Labels) -> Array:
    """The einsum of two operands, with a label for each axis."""
    dtype = default_dtype(a, b)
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
    """As `_product`, where the axes of size 1 stretch, except those with the label `_INNER`."""
    in_a, in_b = dict(zip(left, dims_of(a))), dict(zip(right, dims_of(b)))
    in_a[_INNER] = in_b[_INNER] = 1
    return _product(*_without_stretched(a, left, in_b), *_without_stretched(b, right, in_a), result)


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Array, b: Array) -> Array:
    a, b = as_operand(a), as_operand(b)
    rank_a, rank_b = len(dims_of(a)), len(dims_of(b))
    if not rank_a or not rank_b:
        raise shape_error("a matrix product takes no scalars", dims_of(a), dims_of(b), hint="scale with `*`")
    rows, columns = ["row"] * (rank_a > 1), ["column"] * (rank_b > 1)
    left, right = [*range(-rank_a, -2), *rows, _INNER], [*range(-rank_b, -2), _INNER, *columns]
    return _broadcasting_product(a, left, b, right, [*range(-max(rank_a, rank_b), -2), *rows, *columns])


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Array, x2: Array, *, axis: int = -1) -> Array:
    a, b = (np.moveaxis(as_operand(x), axis, -1) for x in (x1, x2))
    return matmul(a[..., None, :], b[..., None])[..., 0, 0]


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = as_operand(a), as_operand(b)
    rank_a, rank_b = len(dims_of(a)), len(dims_of(b))
    pair = ([*range(-axes, 0)], [*range(axes)]) if isinstance(axes, int | np.integer) else axes
    of_a, of_b = to_axes(pair[0], rank_a), to_axes(pair[1], rank_b)
    if len(of_a) != len(of_b):
        raise shape_error(f"a product sums as many axes of each operand, found {axes}")
    paired = dict(zip(of_b, of_a))
    left, right = list(range(rank_a)), [paired.get(axis, rank_a + axis) for axis in range(rank_b)]
    return _product(a, left, b, right, [label for label in left + right if label not in of_a])


@implements(np.dot)
def dot(a: Array, b: Array) -> Array:
    a, b = as_operand(a), as_operand(b)
    return tensordot(a, b, (-1, max(0, len(dims_of(b)) - 2))) if dims_of(a) and dims_of(b) else a * b


@implements(np.inner)
def inner(a: Array, b: Array) -> Array:
    a, b = as_operand(a), as_operand(b)
    return tensordot(a, b, (-1, -1)) if dims_of(a) and dims_of(b) else a * b


@implements(np.vdot)
def vdot(a: Array, b: Array) -> Array:
    return tensordot(np.ravel(as_operand(a)), np.ravel(as_operand(b)), 1)


@implements(np.outer, np.linalg.outer)
def outer(a: Array, b: Array) -> Array:
    return np.ravel(as_operand(a))[:, None] * np.ravel(as_operand(b))


def _labels(term: str, rank: int) -> list[Hashable]:
    """The letters of a term, with a negative number for each axis that `...` stands for."""
    before, dots, after = term.partition("...")
    spare = rank - len(before + after)
    if spare < 0 or (spare and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise shape_error(f"the einsum term {term!r} does not fit an array of rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _without_repeats(x: Array, labels: Labels) -> tuple[Array, Labels]:
    """Takes the diagonal of each two axes that have one label."""
    for first, second in itertools.combinations(range(len(labels)), 2):
        if labels[first] == labels[second]:
            square = ensure_shape(x, with_size(dims_of(x), second, dims_of(x)[first]))
            others = [label for axis, label in enumerate(labels) if axis not in (first, second)]
            return _without_repeats(np.diagonal(square, 0, first, second), [*others, labels[first]])
    return x, labels


def _parse_einsum(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Hashable]], Labels]:
    """The labels of each operand, and those of the result."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if inputs.count(",") + 1 != len(ranks):
        raise shape_error(f"{subscripts!r} must have a term for each of the {len(ranks)} operands")
    terms = list(map(_labels, inputs.split(","), ranks))
    counts = collections.Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and isinstance(k, str)))
    spare = sum(isinstance(label, int) for label in counts)
    result = _labels(output, len(output.replace("...", "")) + spare)
    if len(set(result) & set(counts)) < len(result):
        raise shape_error(f"the result of {subscripts!r} repeats a letter, or has one that no operand has")
    return terms, result


@implements(np.einsum)
def einsum(subscripts: str, *operands: Array, optimize: Any = False) -> Array:
    """Multiplies from left to right, and sums over each label as soon as nothing later needs it."""
    if not isinstance(subscripts, str):
        raise untraceable("np.einsum needs its subscripts as a text", "write `np.einsum('ij,jk->ik', a, b)`")
    given = [as_operand(x) for x in operands]
    terms, result = _parse_einsum(subscripts, [len(dims_of(x)) for x in given])
    dtype = default_dtype(*given)
    (x, labels), *rest = (_without_repeats(convert(x, dtype), term) for x, term in zip(given, terms))
    for done, (other, own) in enumerate(rest, 1):
        needed = dict.fromkeys([*result, *(label for _, later in rest[done:] for label in later)])
        kept = [label for label in needed if label in labels or label in own]
        x, labels = _broadcasting_product(x, labels, other, own, kept), kept
    return _arranged(x, labels, result)


@on_array(np.linalg.vector_norm)
def vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = floating(x)
    if not isinstance(ord, int | float | np.number):
        raise untraceable(f"a vector has no norm {ord!r}", "give a known number, such as 1, 2 or np.inf")
    if ord == np.inf:
        return np.max(np.abs(x), axis, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return np.min(np.abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(np.abs(x) if ord else (x != 0).astype(x.dtype), axis, keepdims=keepdims)
    total = np.sum(np.square(x) if ord == 2 else np.abs(x) ** float(ord), axis, keepdims=keepdims)
    return root(total, float(ord))


def _matrix_norm(x: Array, ord: Any, axes: tuple[int, ...], keepdims: bool) -> Array:
    if ord == "fro":
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord not in (1, -1, np.inf, -np.inf):
        hint = "leave out `ord` for the Frobenius norm, or run it in an `ft.python_computation`"
        raise untraceable(f"the matrix norm {ord!r} is not supported on traced arrays", hint)
    sums = vector_norm(x, axis=axes[0] if abs(ord) == 1 else axes[1], keepdims=True, ord=1)
    return vector_norm(sums, axis=axes, keepdims=keepdims, ord=np.sign(ord) * np.inf)


@on_array(np.linalg.matrix_norm)
def matrix_norm(x: Array, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    return _matrix_norm(x, ord, to_axes((-2, -1), x.ndim), keepdims)


@on_array(np.linalg.norm)
def norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    if ord is None:
        return vector_norm(x, axis=axis, keepdims=keepdims)
    axes = to_axes(axis, x.ndim)
    if len(axes) not in (1, 2):
        raise shape_error(f"the norm {ord!r} is one of vectors or of matrices", x.dims, hint="give an `axis`")
    if len(axes) == 2:
        return _matrix_norm(x, ord, axes, keepdims)
    return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
