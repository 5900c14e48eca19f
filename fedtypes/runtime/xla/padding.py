"""Tensors on their way into and out of programs. One of unknown size is a padded array and its shape."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fedtypes.core.graph.nodes import Var
from fedtypes.runtime.xla.buckets import bucket
from fedtypes.runtime.xla.pipeline import is_ragged
from fedtypes.runtime.xla.sizes import Extent, Size, exact

SMALLEST_BOUND = 8
_SMALL = 2**12  # Up to this many elements, more padding costs less than another program.


def stack_padded(arrays: Sequence[Any], declared: Sequence[Any], dtype: Any, count: int) -> tuple[Any, Any]:
    """A stack of `count` rows that starts with the arrays, and the shape of each.

    `declared` has an int for each size that is known.
    """
    shapes = np.zeros((count, len(declared)), np.int64)
    shapes[: len(arrays)] = np.reshape([array.shape for array in arrays], (len(arrays), len(declared)))
    largest = shapes.max(0, initial=0).tolist()
    for least in (SMALLEST_BOUND, 1):
        bounds = [x if isinstance(x, int) else bucket(max(n, least)) for x, n in zip(declared, largest)]
        if math.prod(bounds) <= _SMALL:
            break
    stack = np.zeros((count, *bounds), dtype)
    for index, array in enumerate(arrays):
        trimmed(stack[index, ...], array.shape)[...] = array
    return stack, shapes


def padded(var: Var, array: Any) -> tuple[Any, Any]:
    stack, shapes = stack_padded([np.asarray(array)], var.type.shape, var.type.dtype, 1)
    return stack[0], shapes[0]


def trimmed(array: np.ndarray, shape: Any) -> np.ndarray:
    return array[tuple([slice(size) for size in shape]) or ...]


def extent_of(declared: Sequence[Any], array: Any, shape: Any) -> Extent:
    return tuple(
        exact(size) if isinstance(size, int) else Size(array.shape[axis], shape[axis])
        for axis, size in enumerate(declared)
    )


def unpacked(var: Var, argument: Any) -> tuple[Any, Extent]:
    """A program's argument as a frame takes it."""
    return (argument[0], extent_of(var.type.shape, *argument)) if is_ragged(var) else (argument, ())


def packed(var: Var, value: Any, extent: Extent) -> Any:
    """A frame's value as a program gives it."""
    return (value, jnp.array([size.value for size in extent], np.int64)) if is_ragged(var) else value
