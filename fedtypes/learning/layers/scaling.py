"""Layers that scale their input by constants. They turn integers, such as pixels, into float32."""

from typing import Any

import attrs
import numpy as np

from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.learning.layers.base import Layer, Weights, as_floats, layer_class

_LEAST_DEVIATION = 1e-7  # Keras's epsilon.


def _to_constant(given: Any) -> Any:
    """A float or nested tuples of them, which unlike an array can be compared and hashed."""
    array = np.asarray(given)
    if array.dtype.kind not in "iuf" or not np.isfinite(array).all():
        raise FedtypesTypeError(f"expected a finite number or a list of them, found {given!r}")
    return tuple(map(_to_constant, array)) if array.ndim else float(array)


def _to_axes(axis: Any) -> tuple[int, ...]:
    axes = () if axis is None else tuple(axis) if isinstance(axis, list | tuple) else (axis,)
    if not all(isinstance(n, int | np.integer) for n in axes):
        raise FedtypesTypeError(f"`axis` must be an integer, a list of them or None, found {axis!r}")
    return axes


@layer_class
class Rescaling(Layer):
    """`x * scale + offset`. Lists of them run along the last axis."""

    scale: Any = attrs.field(converter=_to_constant)
    offset: Any = attrs.field(default=0.0, converter=_to_constant)

    def call(self, weights: Weights, x: Array) -> Array:
        x = as_floats(x)
        scale, offset = (_along(value, (-1,), x) for value in (self.scale, self.offset))
        return x * scale + offset


@layer_class
class Normalization(Layer):
    """`(x - mean) / sqrt(variance)`, or with `invert` its inverse.

    `mean` and `variance` are numbers, or have one for each position along `axis`. They are settings: the
    layer has no weights, and no `adapt`.
    """

    axis: Any = attrs.field(default=-1, converter=_to_axes)
    mean: Any = attrs.field(default=None, converter=attrs.converters.optional(_to_constant))
    variance: Any = attrs.field(default=None, converter=attrs.converters.optional(_to_constant))
    invert: bool = False

    def __attrs_post_init__(self) -> None:
        if self.mean is None or self.variance is None:
            raise FedtypesTypeError(
                "Normalization needs a `mean` and a `variance`", hint="compute them from the training data"
            )
        if np.any(np.less(self.variance, 0)):
            raise FedtypesValueError(f"`variance` cannot be negative, found {self.variance}")

    def call(self, weights: Weights, x: Array) -> Array:
        x = as_floats(x)
        mean = _along(self.mean, self.axis, x)
        deviation = _along(np.maximum(np.sqrt(self.variance), _LEAST_DEVIATION), self.axis, x)
        return x * deviation + mean if self.invert else (x - mean) / deviation


def _along(constant: Any, axes: tuple[int, ...], x: Array) -> np.ndarray:
    """The constant in the dtype of `x`, shaped to broadcast against it along `axes`."""
    values = np.asarray(constant, x.dtype)
    if not all(0 < abs(axis) < x.ndim for axis in axes) and values.size > 1:
        raise shape_error(f"the axes {list(axes)} are not all those of an example", dims_of(x))
    if values.size == 1:
        return values.reshape(())
    sizes = {axis % x.ndim: dims_of(x)[axis] for axis in axes}
    if values.shape != tuple(size for _, size in sorted(sizes.items())):
        raise shape_error(
            f"the constants do not fit the axes {list(axes)} of the input", values.shape, dims_of(x)
        )
    return values.reshape([values.shape[sorted(sizes).index(i)] if i in sizes else 1 for i in range(x.ndim)])
