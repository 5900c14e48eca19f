"""Arithmetic on whole structs of tensors, traced or ordinary."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.language.values import is_same


def zeros(type_: ft.Type) -> Any:
    """Zeros of a tensor or struct type."""
    return ft.tree_map(lambda leaf: ft.ops.zeros(leaf.shape, leaf.dtype), type_)


def is_empty(tree: Any) -> bool:
    """Whether a struct, or its type, holds no tensor. `()` stands in for a weight that is left out."""
    return not ft.tree_leaves(tree.member if isinstance(tree, ft.FederatedType) else tree)


def like(tree: Any, leaves: Iterable[Any]) -> Any:
    """A struct like `tree` that holds `leaves`."""
    remaining = iter(leaves)
    return ft.tree_map(lambda _: next(remaining), tree)


def only(tree: Any, pattern: Any) -> Any:
    """`tree` with `()` wherever `pattern` has it."""
    return ft.tree_map(lambda x, other: () if is_empty(other) else x, tree, pattern)


def overlay(tree: Any, part: Any) -> Any:
    """`part`, with the leaf of `tree` in place of each `()`."""
    return ft.tree_map(lambda old, new: old if is_empty(new) else new, tree, part)


def add(a: Any, b: Any) -> Any:
    """`a + b`."""
    return ft.tree_map(np.add, a, b)


def subtract(a: Any, b: Any) -> Any:
    """`a - b`."""
    return ft.tree_map(np.subtract, a, b)


def difference(a: Any, b: Any, dtype: Any) -> Any:
    """`a - b` for two tensors, as floats of `dtype`. It is 0 where they are equal, also if infinite."""
    if a.dtype.kind in "iu":  # As floats, they would lose their low bits first.
        return (a.astype(np.int64) - b.astype(np.int64)).astype(dtype)
    return np.where(a == b, 0, a.astype(dtype) - b.astype(dtype))


def shifted(x: Any, change: Any) -> Any:
    """`x + change` in the dtype of the tensor `x`. An integer never passes through a float."""
    if x.dtype.kind not in "iu":
        return (np.rint(x + change) if x.dtype.kind == "b" else x + change).astype(x.dtype)
    whole = x.astype(np.int64)
    odd = whole & 1  # Ties round to an even result.
    return (whole - odd + np.rint(odd + change).astype(np.int64)).astype(x.dtype)


def scale(tree: Any, factor: Any) -> Any:
    """`tree * factor`, in the dtypes of `tree`."""
    return ft.tree_map(lambda x: x * ft.ops.asarray(factor, x.dtype), tree)


def divide_no_nan(tree: Any, divisor: Any) -> Any:
    """`tree / divisor` in the dtypes of `tree`, or zeros if the divisor is 0."""
    return ft.tree_map(lambda x: ft.ops.divide_no_nan(x, ft.ops.asarray(divisor, x.dtype)), tree)


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """One of two structs."""
    return ft.tree_map(lambda a, b: a if is_same(a, b) else np.where(condition, a, b), if_true, if_false)


def zero_unless(condition: Any, tree: Any) -> Any:
    """`tree`, or zeros. Unlike a product with 0, this also clears NaN."""
    return ft.tree_map(lambda x: np.where(condition, x, np.zeros((), x.dtype)), tree)


def all_finite(tree: Any) -> Any:
    """Whether no entry is NaN or infinite."""
    floats = (x for x in ft.tree_leaves(tree) if x.dtype.kind == "f")
    return functools.reduce(np.logical_and, (np.all(np.isfinite(x)) for x in floats), np.True_)


def norm(tree: Any, order: float = 2) -> Any:
    """The norm of all entries together, as a float32."""
    leaves = ft.tree_leaves(tree)
    if order == math.inf:
        largest = (np.max(np.abs(x), initial=0).astype(np.float32) for x in leaves)
        return functools.reduce(np.maximum, largest, np.float32(0))
    # The updates that most need clipping are those whose squares overflow a float32.
    power = np.square if order == 2 else np.abs
    total: Any = sum((np.sum(power(x.astype(np.float64))) for x in leaves), np.float64(0))
    return (np.sqrt(total) if order == 2 else total).astype(np.float32)


def clip_by_norm(tree: Any, found_norm: Any, bound: Any) -> Any:
    """`tree`, scaled down to the norm `bound` if its own is larger."""
    return scale(tree, np.where(found_norm > bound, ft.ops.divide_no_nan(bound, found_norm), 1))


def to_vector(tree: Any) -> Any:
    """All entries, as one float64 vector."""
    return np.concatenate([np.ravel(x).astype(np.float64) for x in ft.tree_leaves(tree)])


def from_vector(vector: Any, tree: Any) -> Any:
    """The inverse of `to_vector`, with the shapes and dtypes of `tree`."""
    leaves = ft.tree_leaves(tree)
    parts = np.split(vector, np.cumsum([x.size for x in leaves])[:-1].tolist())
    return like(tree, (part.reshape(x.shape).astype(x.dtype) for part, x in zip(parts, leaves)))


def split_key(key: Any, tree: Any) -> Any:
    """An independent key for each leaf of `tree`."""
    return like(tree, (ft.ops.random.fold_in(key, i) for i in range(len(ft.tree_leaves(tree)))))
