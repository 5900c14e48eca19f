"""Counts of keys in arrays whose shapes do not depend on them, and the choice of a threshold."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_number
from fedtypes.core.errors import Code, FedtypesTypeError

ALL = 2**31 - 1
"""A batch size that holds a whole sequence."""


def count_keys(keys: Any, votes: Any) -> tuple[Any, Any]:
    """The order that sorts `keys`, and in that order each distinct key's sum of `votes`, as an int64.

    The sum stands at the key's first occurrence, and 0 at the others.
    """
    order = np.argsort(keys, stable=True)
    in_order, places = keys[order], ft.ops.arange(keys.shape[0])
    first = np.maximum.accumulate(np.where(in_order != in_order[np.maximum(places - 1, 0)], places, 0))
    zeros = ft.ops.zeros(keys.shape, np.int64)
    return order, ft.ops.scatter_add(zeros, first, votes[order].astype(np.int64))


def budget_of(threshold: Any, epsilon: Any, delta: Any) -> tuple[float, float] | None:
    """The epsilon and delta that a builder was given, or None if it was given a threshold instead."""
    if (threshold is None) == (epsilon is None) or (epsilon is None) != (delta is None):
        message = "give either a `threshold`, or both `epsilon` and `delta`, from which it follows"
        raise FedtypesTypeError(message, Code.SIGNATURE)
    if threshold is not None:
        return None
    return check_number("epsilon", epsilon, "(0, inf)"), check_number("delta", delta, "(0, 1)")
