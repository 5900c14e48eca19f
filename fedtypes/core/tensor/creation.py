"""Array constructors for `ft.ops`. NumPy does not dispatch its own, such as `np.zeros`, to traced values."""

from typing import Any, cast

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import is_tracing
from fedtypes.core.graph.dims import Shape
from fedtypes.core.tensor.array import Array, TracedArray, as_dim, as_shape
from fedtypes.core.tensor.operands import lift, shape_error, to_numpy
from fedtypes.core.tensor.primitives.layout import broadcast, iota
from fedtypes.core.tensor.promotion import convert, default_dtype, strong
from fedtypes.core.types.classes import to_dtype


def nested_items(value: Any) -> list[Any]:
    """The items at the bottom of nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [item for part in value for item in nested_items(part)]
    return [value]


def _has_tracers(value: Any) -> bool:
    return any(isinstance(item, TracedArray) for item in nested_items(value))


def as_operand(value: Any) -> Array:
    """Stacks a list that holds traced arrays, and leaves anything else alone."""
    return asarray(value) if isinstance(value, list | tuple) and _has_tracers(value) else value


def asarray(value: Any, dtype: Any = None) -> Array:
    """An array from an array, a number or nested lists of them. Python numbers give float32 and int32."""
    dtype = default_dtype(*nested_items(value) or [0.0]) if dtype is None else to_dtype(dtype)
    if not _has_tracers(value):
        array = to_numpy(value, dtype)
        return lift(array) if is_tracing() else array
    if isinstance(value, TracedArray):
        return convert(value, dtype)
    return np.stack([asarray(item, dtype) for item in value])


def as_traced(value: Array) -> TracedArray:
    """Anything that NumPy takes for an array, as a strongly typed traced one."""
    return lift(strong(as_operand(value)))


def filled(shape: Shape, value: Array) -> Array:
    """`value` broadcast to `shape`. An ordinary result has memory of its own."""
    result = broadcast(value, shape)
    return result if is_tracing() else np.array(result)


def full(shape: Any, fill_value: Array, dtype: Any = None) -> Array:
    """An array of `shape`, whose sizes may be unknown, that is `fill_value` everywhere."""
    return filled(as_shape(shape), asarray(fill_value, dtype))


def zeros(shape: Any, dtype: Any = np.float32) -> Array:
    """Zeros of `shape`, whose sizes may be unknown."""
    return full(shape, np.zeros((), to_dtype(dtype)))


def ones(shape: Any, dtype: Any = np.float32) -> Array:
    """Ones of `shape`, whose sizes may be unknown."""
    return full(shape, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Array:
    """As `np.arange`, where a bound may be an unknown size. It gives int32 or float32."""
    start, stop = (0, start) if stop is None else (start, stop)
    if not isinstance(step, int | float | np.number) or step == 0:
        raise shape_error(f"the step of a range must be a number other than 0, found {step!r}")
    if not _has_tracers([start, stop]):
        values = np.arange(start, stop, cast(Any, step))
        if dtype is None and values.dtype.kind != "f" and values.size:
            to_numpy([int(values[0]), int(values[-1])], np.int32)  # It raises where a cast would wrap.
        return asarray(values, dtype or (np.float32 if values.dtype.kind == "f" else np.int32))
    count = dims.maximum(0, -((as_dim(start) - as_dim(stop)) // as_dim(step)))
    return convert(strong(start) + iota(count, np.int32) * step, dtype or np.int32)
