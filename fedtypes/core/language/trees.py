"""Arithmetic on whole structs of tensors, traced or ordinary. `ft.trees` gives it its public names."""

import functools
import math
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_leaves, tree_like, tree_map
from fedtypes.core.language.values import is_same
from fedtypes.core.tensor import functions
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.creation import asarray, zeros
from fedtypes.core.tensor.random import fold_in


def zeros_like(tree: Any) -> Any:
    """Zeros with the shapes and dtypes of a struct, or of a struct type."""
    return tree_map(lambda leaf: zeros(leaf.shape, leaf.dtype), tree)


def add(a: Any, b: Any) -> Any:
    """`a + b`."""
    return tree_map(np.add, a, b)


def subtract(a: Any, b: Any) -> Any:
    """`a - b`."""
    return tree_map(np.subtract, a, b)


def scale(tree: Any, factor: Array) -> Any:
    """`tree * factor`, in the dtypes of `tree`."""
    return tree_map(lambda x: x * asarray(factor, x.dtype), tree)


def add_scaled(a: Any, b: Any, factor: Array) -> Any:
    """`a + b * factor`. A step of SGD is `add_scaled(weights, gradients, -rate)`."""
    return add(a, scale(b, factor))


def divide_no_nan(tree: Any, divisor: Array) -> Any:
    """`tree / divisor` in the dtypes of `tree`, or zeros if the divisor is 0."""
    return tree_map(lambda x: functions.divide_no_nan(x, asarray(divisor, x.dtype)), tree)


def where(condition: Array, if_true: Any, if_false: Any) -> Any:
    """One of two structs."""
    return tree_map(lambda a, b: a if is_same(a, b) else np.where(condition, a, b), if_true, if_false)


def zero_unless(condition: Array, tree: Any) -> Any:
    """`tree`, or zeros. Unlike a product with 0, this also clears NaN."""
    return tree_map(lambda x: np.where(condition, x, np.zeros((), x.dtype)), tree)


def all_finite(tree: Any) -> Array:
    """Whether no entry is NaN or infinite."""
    floats = (x for x in tree_leaves(tree) if x.dtype.kind == "f")
    return functools.reduce(np.logical_and, (np.all(np.isfinite(x)) for x in floats), np.True_)


def dot(a: Any, b: Any) -> Array:
    """The inner product of all entries together, as a float32."""
    products = tree_map(lambda x, y: np.sum(x.astype(np.float64) * y.astype(np.float64)), a, b)
    return sum(tree_leaves(products), np.float64(0)).astype(np.float32)


def norm(tree: Any, order: float = 2) -> Array:
    """The norm of all entries together, as a float32. `order` is 1, 2 or `math.inf`."""
    leaves = tree_leaves(tree)
    if order == math.inf:
        largest = (np.max(np.abs(x), initial=0).astype(np.float32) for x in leaves)
        return functools.reduce(np.maximum, largest, np.float32(0))
    # The updates that most need clipping are those whose squares overflow a float32.
    power = np.square if order == 2 else np.abs
    total: Any = sum((np.sum(power(x.astype(np.float64))) for x in leaves), np.float64(0))
    # The maximum makes the gradient at zeros 0 and not NaN, as clipping the update of an idle client needs.
    return (np.sqrt(np.maximum(total, 0)) if order == 2 else total).astype(np.float32)


def clip_by_global_norm(tree: Any, clip_norm: Array, use_norm: Array | None = None) -> tuple[Any, Array]:
    """`tree`, scaled down to the norm `clip_norm` if its own is larger, and the norm that it had.

    That is the L2 norm of all entries together, unless `use_norm` gives it.
    """
    found = norm(tree) if use_norm is None else use_norm
    return scale(tree, np.where(found > clip_norm, functions.divide_no_nan(clip_norm, found), 1)), found


def to_vector(tree: Any) -> Array:
    """All entries, as one float64 vector."""
    return np.concatenate([np.ravel(x).astype(np.float64) for x in tree_leaves(tree)])


def from_vector(vector: Array, tree: Any) -> Any:
    """The inverse of `to_vector`, with the shapes and dtypes of `tree`."""
    leaves = tree_leaves(tree)
    parts = np.split(vector, np.cumsum([x.size for x in leaves])[:-1].tolist())
    return tree_like(tree, (part.reshape(x.shape).astype(x.dtype) for part, x in zip(parts, leaves)))


def split_key(key: Array, tree: Any) -> Any:
    """A struct like `tree` with an independent key for each leaf."""
    return tree_like(tree, (fold_in(key, i) for i in range(len(tree_leaves(tree)))))
