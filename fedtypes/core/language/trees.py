"""Arithmetic on whole structs of tensors, traced or ordinary. `ft.trees` gives it its public names."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.checks import check_number
from fedtypes.core.containers import describe, fields_of, tree_leaves, tree_like, tree_map
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.values import is_same
from fedtypes.core.tensor import functions
from fedtypes.core.tensor.array import Array, as_dim
from fedtypes.core.tensor.creation import asarray, zeros
from fedtypes.core.tensor.operands import dims_of, dtype_error, shape_error
from fedtypes.core.tensor.primitives.layout import surely_differ
from fedtypes.core.tensor.random import fold_in
from fedtypes.core.types import TensorType, Type


def zeros_like(tree: Any) -> Any:
    """Zeros with the shapes and dtypes of a struct, or of a struct type."""
    return tree_map(_zeros, tree)


def _zeros(leaf: Any) -> Array:
    if isinstance(leaf, Type) and (
        not isinstance(leaf, TensorType) or leaf.shape is None or None in leaf.shape
    ):
        raise shape_error(f"zeros need a tensor type of known shape, found {leaf}")
    leaf = leaf if isinstance(leaf, Type) else _array(leaf)
    return zeros(leaf.shape, leaf.dtype)


def _array(leaf: Any) -> Array:
    """Python numbers become float32 and int32."""
    return leaf if isinstance(leaf, np.ndarray | np.generic) else functions.as_array(leaf)


def _leaves(tree: Any) -> list[Array]:
    return list(map(_array, tree_leaves(tree)))


def _map(function: Callable[..., Array], *trees: Any) -> Any:
    """As `tree_map`, where a struct never meets a leaf, and leaves never broadcast."""

    def checked(first: Any, *others: Any) -> Array:
        for other in others:
            if fields_of(other) is not None:
                raise FedtypesTypeError(f"the structs differ: {describe(first)} and {describe(other)}")
            shapes = dims_of(first), dims_of(other)
            if len(shapes[0]) != len(shapes[1]) or any(map(surely_differ, *shapes)):
                raise shape_error("the leaves of two structs must have the same shapes", *shapes)
        return function(first, *others)

    return tree_map(checked, *trees)


def _in_dtype_of(x: Array, number: Array) -> Array:
    """A scalar in the dtype of `x`, unless that would drop its fraction."""
    if dims_of(number):
        raise shape_error("a struct is scaled by one number", dims_of(number))
    if x.dtype.kind != "f" and _array(number).dtype.kind == "f":
        raise dtype_error("only floats can be scaled by a float", x.dtype, hint="convert the leaves first")
    return asarray(number, x.dtype)


def add(a: Any, b: Any) -> Any:
    """`a + b`."""
    return _map(np.add, a, b)


def subtract(a: Any, b: Any) -> Any:
    """`a - b`."""
    return _map(np.subtract, a, b)


def scale(tree: Any, factor: Array) -> Any:
    """`tree * factor`, in the dtypes of `tree`."""
    return tree_map(lambda x: x * _in_dtype_of(x, factor), tree_map(_array, tree))


def add_scaled(a: Any, b: Any, factor: Array) -> Any:
    """`a + b * factor`. A step of SGD is `add_scaled(weights, gradients, -rate)`."""
    return add(a, scale(b, factor))


def divide_no_nan(tree: Any, divisor: Array) -> Any:
    """`tree / divisor` in the dtypes of `tree`, or zeros if the divisor is 0."""
    return tree_map(lambda x: functions.divide_no_nan(x, _in_dtype_of(x, divisor)), tree_map(_array, tree))


def where(condition: Array, if_true: Any, if_false: Any) -> Any:
    """One of two structs."""
    return tree_map(lambda a, b: a if is_same(a, b) else np.where(condition, a, b), if_true, if_false)


def zero_unless(condition: Array, tree: Any) -> Any:
    """`tree`, or zeros. Unlike a product with 0, this also clears NaN."""
    return tree_map(lambda x: np.where(condition, x, np.zeros((), x.dtype)), tree_map(_array, tree))


def all_finite(tree: Any) -> Array:
    """Whether no entry is NaN or infinite."""
    floats = (x for x in _leaves(tree) if x.dtype.kind == "f")
    return functools.reduce(np.logical_and, (np.all(np.isfinite(x)) for x in floats), np.True_)


def dot(a: Any, b: Any) -> Array:
    """The inner product of all entries together, as a float32."""
    products = _map(lambda x, y: np.sum(_array(x).astype(np.float64) * _array(y).astype(np.float64)), a, b)
    return sum(tree_leaves(products), np.float64(0)).astype(np.float32)


def norm(tree: Any, order: float = 2) -> Array:
    """The norm of all entries together, as a float32. `order` is 1, 2 or `math.inf`."""
    if order not in (1, 2, math.inf):
        raise FedtypesValueError(f"`order` must be 1, 2 or inf, found {order!r}")
    leaves = _leaves(tree)
    if order == math.inf:
        largest = (
            np.max(np.abs(x if x.dtype.kind == "f" else x.astype(np.float64)), initial=0).astype(np.float32)
            for x in leaves
        )
        return functools.reduce(np.maximum, largest, np.float32(0))
    return _wide_norm(leaves, order).astype(np.float32)


def _wide_norm(leaves: list[Array], order: float) -> Array:
    # The updates that most need clipping are those whose squares overflow a float32.
    power = np.square if order == 2 else np.abs
    total: Any = sum((np.sum(power(x.astype(np.float64))) for x in leaves), np.float64(0))
    # The maximum makes the gradient at zeros 0 and not NaN, as clipping the update of an idle client needs.
    return np.sqrt(np.maximum(total, 0)) if order == 2 else total


def clip_by_global_norm(tree: Any, clip_norm: Array, use_norm: Array | None = None) -> tuple[Any, Array]:
    """`tree`, scaled down to the norm `clip_norm` if its own is larger, and the norm that it had.

    That is the L2 norm of all entries together, unless `use_norm` gives it.
    """
    if isinstance(clip_norm, numbers.Real):
        check_number("clip_norm", clip_norm, "[0, inf]")
    found = reported = use_norm
    if found is None:
        found = _wide_norm(leaves := _leaves(tree), 2)
        reported = found.astype(np.result_type(np.float32, *(x.dtype for x in leaves)))
    return scale(tree, np.where(found > clip_norm, functions.divide_no_nan(clip_norm, found), 1)), reported


def to_vector(tree: Any) -> Array:
    """All entries, as one float64 vector."""
    return np.concatenate([np.ravel(x).astype(np.float64) for x in _leaves(tree)] or [zeros(0, np.float64)])


def from_vector(vector: Array, tree: Any) -> Any:
    """The inverse of `to_vector`, with the shapes and dtypes of `tree`."""
    leaves = _leaves(tree)
    count = sum(x.size for x in leaves)
    if len(shape := dims_of(vector)) != 1 or surely_differ(shape[0], as_dim(count)):
        raise shape_error(f"the struct needs a vector of {count} entries", shape)
    parts = np.split(vector, np.cumsum([x.size for x in leaves])[:-1].tolist())
    return tree_like(tree, (part.reshape(x.shape).astype(x.dtype) for part, x in zip(parts, leaves)))


def split_key(key: Array, tree: Any) -> Any:
    """A struct like `tree` with an independent key for each leaf."""
    return tree_like(tree, (fold_in(key, i) for i in range(len(tree_leaves(tree)))))
