"""Convolution and pooling of images, which are `[batch, rows, columns, channels]`."""

from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.numpy_api.joining import pad_with
from fedtypes.core.tensor.operands import apply, dims_of, operand, shape_error
from fedtypes.core.tensor.primitives.layout import broadcast, surely_differ
from fedtypes.core.tensor.primitives.products import MAX_WINDOW, WINDOWS
from fedtypes.core.tensor.primitives.reductions import identity_of

Pair = tuple[int, int]


def _pair(value: Any, name: str) -> Pair:
    sizes = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(sizes) != 2 or not all(isinstance(size, int | np.integer) and size > 0 for size in sizes):
        raise FedtypesValueError(f"{name} must be a positive integer or a pair of them, found {value!r}")
    return int(sizes[0]), int(sizes[1])


def _same_padding(length: Dim, size: int, step: int) -> tuple[Dim, Dim]:
    total = dims.maximum(0, ((length + step - 1) // step - 1) * step + size - length)
    return total // 2, total - total // 2


def _windows(x: Array, sizes: Pair, steps: Pair, padding: str, fill: Any) -> Array:
    """`[batch, rows, columns, window rows, window columns, channels]`."""
    shape = dims_of(x)
    if len(shape) != 4:
        raise shape_error("images must be [batch, rows, columns, channels]", shape)
    if not isinstance(padding, str) or padding.lower() not in ("same", "valid"):
        raise FedtypesValueError(f"padding must be 'same' or 'valid', found {padding!r}")
    if padding.lower() == "same":
        x = pad_with(x, [(0, 0), *map(_same_padding, shape[1:3], sizes, steps), (0, 0)], fill)
    elif any(isinstance(length, int) and length < size for length, size in zip(shape[1:3], sizes)):
        raise shape_error(f"a window of {list(sizes)} is larger than the image", shape)
    return apply(WINDOWS, x, sizes=sizes, steps=steps)


def conv2d(x: Array, kernel: Array, strides: int | Pair = 1, padding: str = "valid") -> Array:
    """Correlates images with a kernel of `[rows, columns, channels, filters]`."""
    shape = dims_of(kernel)
    if len(shape) != 4 or (dims_of(x) and surely_differ(dims_of(x)[-1], shape[2])):
        raise shape_error(
            "a kernel must be [rows, columns, the images' channels, filters]", dims_of(x), shape
        )
    windows = _windows(operand(x), _pair(shape[:2], "a kernel's size"), _pair(strides, "strides"), padding, 0)
    return np.tensordot(windows, kernel, 3)


def _pool_arguments(pool_size: Any, strides: Any) -> tuple[Pair, Pair]:
    return _pair(pool_size, "pool_size"), _pair(pool_size if strides is None else strides, "strides")


def max_pool2d(
    x: Array, pool_size: int | Pair = 2, strides: int | Pair | None = None, padding: str = "valid"
) -> Array:
    """The largest value in each window. Of equal ones, the first gets the gradient."""
    x = operand(x)
    return apply(
        MAX_WINDOW, _windows(x, *_pool_arguments(pool_size, strides), padding, identity_of("max", x.dtype))
    )


def avg_pool2d(
    x: Array, pool_size: int | Pair = 2, strides: int | Pair | None = None, padding: str = "valid"
) -> Array:
    """The mean of each window, over its cells that lie inside the image."""
    x, (sizes, steps) = operand(x), _pool_arguments(pool_size, strides)
    windows = _windows(x, sizes, steps, padding, 0)
    if padding.lower() == "valid":
        return np.mean(windows, (3, 4))
    inside = broadcast(np.ones((), x.dtype), (1, *dims_of(x)[1:3], 1))
    return np.sum(windows, (3, 4)) / np.sum(_windows(inside, sizes, steps, padding, 0), (3, 4))
