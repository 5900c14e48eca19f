"""Layers that pad, crop, mirror and transpose images. They keep the dtype, so they can work on bytes."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_integer, integer_in, look_up
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.learning.layers import spatial
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class

# The axes that each mode mirrors, with the channels last.
_FLIPPED_AXES = {"horizontal": (2,), "vertical": (1,), "horizontal_and_vertical": (2, 1)}


def _images(layer: Layer, x: Array, data_format: str) -> Array:
    """`x` with its channels last."""
    if x.ndim != 4:
        raise shape_error(
            f"{type(layer).__name__} needs a batch of images with rows, columns and channels",
            dims_of(x),
            hint="load them with `flatten=False`, or put a `Reshape` first",
        )
    return spatial.to_channels_last(x, data_format)


def _own_key(layer: Layer, key: Array, seed: int | None) -> Array:
    if key is None:
        raise FedtypesTypeError(f"{type(layer).__name__} needs a key in training", hint="pass `key=`")
    return key if seed is None else ft.ops.random.fold_in(key, seed)


def _as_pair(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, list | tuple):
        return value, value
    if len(value) != 2:
        raise FedtypesValueError(f"`padding` must be a number, a pair, or a pair of pairs, found {value!r}")
    return value[0], value[1]


def _to_widths(padding: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(check_integer("padding", n, 0) for n in _as_pair(axis)) for axis in _as_pair(padding))


@layer_class
class ZeroPadding2D(Layer):
    """Pads images with zeros: by a number, `(rows, columns)` or `((top, bottom), (left, right))`."""

    padding: Any = attrs.field(default=(1, 1), converter=_to_widths)
    data_format: str = attrs.field(default=None, converter=spatial.to_data_format)

    def call(self, weights: Weights, x: Array) -> Array:
        padded = np.pad(_images(self, x, self.data_format), [(0, 0), *self.padding, (0, 0)])
        return spatial.from_channels_last(padded, self.data_format)


@layer_class
class RandomCrop(Layer):
    """Cuts `height` by `width` pixels out of each image: in training at a random place, otherwise centered.

    Each image of a batch has its own place, and none is resized. After `ZeroPadding2D(4)`, a crop of the
    original size shifts an image by up to 4 pixels in training, and gives it back unchanged in inference.
    """

    height: int = attrs.field(validator=integer_in(1))
    width: int = attrs.field(validator=integer_in(1))
    seed: int | None = attrs.field(default=None, validator=attrs.validators.optional(integer_in()))
    data_format: str = attrs.field(default=None, converter=spatial.to_data_format)

    def _depends_on_mode(self) -> bool:
        return True

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        x = _images(self, x, self.data_format)
        rows, columns = dims_of(x)[1:3]
        if (
            not (isinstance(rows, int) and isinstance(columns, int))
            or rows < self.height
            or columns < self.width
        ):
            problem = f"RandomCrop needs images of a known size, at least {self.height} by {self.width}"
            raise shape_error(problem, dims_of(x))
        if training:
            crops = self._at_random(x, _own_key(self, key, self.seed))
        else:
            top, left = (rows - self.height) // 2, (columns - self.width) // 2
            crops = x[:, top : top + self.height, left : left + self.width]
        return LayerOutput(spatial.from_channels_last(crops, self.data_format))

    def _at_random(self, x: Array, key: Array) -> Array:
        count, rows, columns, channels = x.shape
        places = np.array([rows - self.height + 1, columns - self.width + 1], np.float32)
        corners = ft.ops.random.uniform(key, (count, 2), maxval=places).astype(np.int64)
        # One gather of whole pixels, numbered through the batch, serves all images.
        starts = (ft.ops.arange(count, dtype=np.int64) * rows + corners[:, 0]) * columns + corners[:, 1]
        window = np.arange(self.height)[:, None] * columns + np.arange(self.width)
        return ft.ops.gather(x.reshape(count * rows * columns, channels), starts[:, None, None] + window)


@layer_class
class RandomFlip(Layer):
    """In training, mirrors each image with probability 1/2 in each direction of `mode`.

    `mode` is `"horizontal"` (left to right), `"vertical"` or `"horizontal_and_vertical"`.
    """

    mode: str = attrs.field(
        default="horizontal_and_vertical", validator=lambda _, __, mode: look_up(_FLIPPED_AXES, mode, "mode")
    )
    seed: int | None = attrs.field(default=None, validator=attrs.validators.optional(integer_in()))
    data_format: str = attrs.field(default=None, converter=spatial.to_data_format)

    def _depends_on_mode(self) -> bool:
        return True

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        x = _images(self, x, self.data_format)
        if training:
            key = _own_key(self, key, self.seed)
            for axis in _FLIPPED_AXES[self.mode]:
                flips = ft.ops.random.bernoulli(ft.ops.random.fold_in(key, axis), 0.5, (x.shape[0], 1, 1, 1))
                x = np.where(flips, np.flip(x, axis), x)
        return LayerOutput(spatial.from_channels_last(x, self.data_format))


def _to_order(dims: Any) -> tuple[int, ...]:
    if not isinstance(dims, list | tuple) or set(dims) != set(range(1, len(dims) + 1)):
        raise FedtypesValueError(f"`dims` must hold each axis of an example once, from 1: found {dims!r}")
    return tuple(map(int, dims))


@layer_class
class Permute(Layer):
    """Reorders the axes of each example, which count from 1. `(3, 1, 2)` puts an image's channels first."""

    dims: tuple[int, ...] = attrs.field(converter=_to_order)

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        if x.ndim != len(self.dims) + 1:
            raise shape_error(f"an example's axes cannot take the order {list(self.dims)}", dims_of(x)[1:])
        return LayerOutput(np.transpose(x, (0, *self.dims)))
