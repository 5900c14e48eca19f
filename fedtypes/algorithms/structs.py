"""Structs with parts left out, and changes to tensors of any dtype. The public arithmetic is `ft.trees`."""

from typing import Any

import numpy as np

import fedtypes as ft


def is_empty(tree: Any) -> bool:
    """Whether a struct, or its type, holds no tensor. `()` stands in for a weight that is left out."""
    return not ft.tree_leaves(tree.member if isinstance(tree, ft.FederatedType) else tree)


def only(tree: Any, pattern: Any) -> Any:
    """`tree` with `()` wherever `pattern` has it."""
    return ft.tree_map(lambda x, other: () if is_empty(other) else x, tree, pattern)


def overlay(tree: Any, part: Any) -> Any:
    """`part`, with the leaf of `tree` in place of each `()`."""
    return ft.tree_map(lambda old, new: old if is_empty(new) else new, tree, part)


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
