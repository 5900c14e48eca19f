"""Pooling of images, which are `[batch, rows, columns, channels]`."""

from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.convolution import Pair, per_axis, same_padding
from fedtypes.core.tensor.numpy_api.joining import pad_with
from fedtypes.core.tensor.operands import apply, dims_of, operand, shape_error
from fedtypes.core.tensor.primitives.layout import broadcast
from fedtypes.core.tensor.primitives.products import MAX_WINDOW, WINDOWS
from fedtypes.core.tensor.primitives.reductions import identity_of


def _windows(x: Array, sizes: tuple[int, ...], steps: tuple[int, ...], padding: str, fill: Any) -> Array:
    """`[batch, rows, columns, window rows, window columns, channels]`."""
    shape = dims_of(x)
    if len(shape) != 4:
        raise shape_error("images must be [batch, rows, columns, channels]", shape)
    if not isinstance(padding, str) or padding.lower() not in ("same", "valid"):
        raise FedtypesValueError(f"padding must be 'same' or 'valid', found {padding!r}")
    if padding.lower() == "same":
        x = pad_with(x, [(0, 0), *map(same_padding, shape[1:3], sizes, steps), (0, 0)], fill)
    elif any(isinstance(length, int) and length < size for length, size in zip(shape[1:3], sizes)):
        raise shape_error(f"a window of {list(sizes)} is larger than the image", shape)
    return apply(WINDOWS, x, sizes=sizes, steps=steps)


def _pool_arguments(pool_size: Any, strides: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return per_axis(pool_size, 2, "pool_size"), per_axis(
        pool_size if strides is None else strides, 2, "strides"
    )


def max_pool2d(
    x: Array, pool_size: int | Pair = 2, strides: int | Pair | None = None, padding: str = "valid"
) -> Array:
    """The largest value in each window. Of equal ones, the first gets the gradient.

    `strides` defaults to `pool_size`.
    """
    x = operand(x)
    return apply(
        MAX_WINDOW, _windows(x, *_pool_arguments(pool_size, strides), padding, identity_of("max", x.dtype))
    )


def avg_pool2d(
    x: Array, pool_size: int | Pair = 2, strides: int | Pair | None = None, padding: str = "valid"
) -> Array:
    """The mean of each window, over its cells that lie inside the image.

    `strides` defaults to `pool_size`.
    """
    x, (sizes, steps) = operand(x), _pool_arguments(pool_size, strides)
    windows = _windows(x, sizes, steps, padding, 0)
    if padding.lower() == "valid":
        return np.mean(windows, (3, 4))
    inside = broadcast(np.ones((), x.dtype), (1, *dims_of(x)[1:3], 1))
    return np.sum(windows, (3, 4)) / np.sum(_windows(inside, sizes, steps, padding, 0), (3, 4))
