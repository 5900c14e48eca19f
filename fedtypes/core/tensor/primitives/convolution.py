"""Convolution over any number of spatial axes, and its two transposes. Each one's gradient is the other two.

Inputs are `[batch, spatial..., channels]`, and kernels `[window..., channels / groups, filters]`. The
filters of one group lie side by side, as its channels do. The kernel is not flipped.
"""

from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dtype_error, ranked, same_dtype, shape_error
from fedtypes.core.tensor.primitives.layout import (
    SLICE,
    Mapped,
    broadcast,
    embed_in_zeros,
    ensure_shape,
    reshape,
    sizes_error,
)
from fedtypes.core.tensor.primitives.products import (
    CONTRACT,
    OVERLAP_ADD,
    WINDOWS,
    on_joined_batch,
    swap_groups,
    window_count,
)

_MANY_GROUPS = 8


@attrs.frozen
class Geometry:
    """The shapes of one convolution's input and kernel, and the params that the three ops share.

    Attributes:
        steps: The stride along each spatial axis.
        dilation: The distance between two cells of the window, along each.
        before: How many zeros pad the start of each.
        after: How many pad its end.
    """

    input: Shape
    kernel: Shape
    steps: tuple[int, ...]
    dilation: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.steps)

    @property
    def window(self) -> tuple[Any, ...]:
        return self.kernel[:-2]

    @property
    def extent(self) -> tuple[int, ...]:
        """How far the dilated window reaches."""
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.window, self.dilation))

    @property
    def padded(self) -> Shape:
        """The shape of the input with its padding."""
        return (self.input[0], *map(sum, zip(self.before, self.input[1:-1], self.after)), self.input[-1])

    @property
    def output(self) -> Shape:
        counts = map(window_count, self.padded[1:-1], self.extent, self.steps)
        return (self.input[0], *counts, self.kernel[-1])

    @property
    def filters_per_group(self) -> Dim:
        return self.kernel[-1] // self.groups

    def checked(self) -> "Geometry":
        """Itself, unless no convolution has these shapes and params."""
        counts = {
            len(self.input) - 2,
            len(self.kernel) - 2,
            *map(len, (self.dilation, self.before, self.after)),
        }
        if counts != {self.rank} or not self.rank:
            raise shape_error("the ranks of a convolution do not fit its params", self.input, self.kernel)
        if not all(
            isinstance(n, int) and n > 0 for n in (*self.window, *self.steps, *self.dilation, self.groups)
        ):
            raise shape_error("a window, steps, dilation and groups must be known and positive", self.kernel)
        if any(isinstance(n, int) and n < 0 for n in (*self.input, *self.kernel, *self.before, *self.after)):
            raise shape_error("sizes and padding cannot be negative", self.input, self.before, self.after)
        if (
            self.input[-1] != self.kernel[-2] * self.groups
            or dims.divide(self.kernel[-1], self.groups) is None
        ):
            message = f"the channels and filters do not fit a convolution in {self.groups} groups"
            raise shape_error(message, self.input, self.kernel)
        return self


# Type rules


def _dtype(kinds: str, *operands: Shaped) -> np.dtype[Any]:
    if operands[0].dtype.kind not in kinds:
        raise dtype_error(f"this convolution needs {'floats' if kinds == 'f' else 'numbers'}", *operands)
    return same_dtype("a convolution", operands)


def _check_cotangent(g: Shaped, geometry: Geometry) -> None:
    if ranked(g) != geometry.checked().output:
        raise shape_error("the first shape is not that of the convolution's result", g.shape, geometry.output)


def _conv_type(x: Shaped, kernel: Shaped, **params: Any) -> Shaped:
    return Shaped(_dtype("iuf", x, kernel), Geometry(ranked(x), ranked(kernel), **params).checked().output)


def _input_gradient_type(g: Shaped, kernel: Shaped, *, shape: Shape, **params: Any) -> Shaped:
    _check_cotangent(g, Geometry(shape, ranked(kernel), **params))
    return Shaped(_dtype("f", g, kernel), shape)


def _kernel_gradient_type(x: Shaped, g: Shaped, *, shape: Shape, **params: Any) -> Shaped:
    _check_cotangent(g, Geometry(ranked(x), shape, **params))
    return Shaped(_dtype("f", x, g), shape)


# References. For each cell of the window, a convolution is one matrix product for each group.


def _actual(input_shape: Any, kernel_shape: Any, params: dict[str, Any]) -> Any:
    """The geometry once all sizes are known."""
    geometry = Geometry(input_shape, kernel_shape, **params)
    if min(*input_shape, *kernel_shape, *params["before"], *params["after"]) < 0:
        raise sizes_error(f"a size or a padding cannot be negative: found {dims.show(input_shape)}")
    return geometry


def _cells(geometry: Any) -> Iterator[tuple[tuple[int, ...], tuple[slice, ...]]]:
    """Each cell of the window, and the positions in the padded input that it passes over."""
    for cell in np.ndindex(*geometry.window):
        axes = zip(cell, geometry.dilation, geometry.output[1:], geometry.steps)
        yield cell, (slice(None), *(slice(i * gap, i * gap + n * step, step) for i, gap, n, step in axes))


def _matrices(x: np.ndarray, groups: int) -> np.ndarray:
    """From `[..., channels]` to `[groups, all other axes, channels / groups]`."""
    return x.reshape(int(np.prod(x.shape[:-1])), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _from_matrices(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return x.swapaxes(0, 1).reshape(shape)


def _zero_padded(x: np.ndarray, geometry: Any) -> np.ndarray:
    return np.pad(x, [(0, 0), *zip(geometry.before, geometry.after), (0, 0)])


def _conv(x: np.ndarray, kernel: np.ndarray, **params: Any) -> np.ndarray:
    geometry = _actual(x.shape, kernel.shape, params)
    x, groups = _zero_padded(x, geometry), geometry.groups
    total: Any = sum(
        _matrices(x[at], groups) @ _matrices(kernel[cell], groups) for cell, at in _cells(geometry)
    )
    return _from_matrices(total, geometry.output)


def _input_gradient(g: np.ndarray, kernel: np.ndarray, *, shape: Any, **params: Any) -> np.ndarray:
    geometry = _actual(shape, kernel.shape, params)
    total, rows = np.zeros(geometry.padded, g.dtype), _matrices(g, geometry.groups)
    for cell, at in _cells(geometry):
        total[at] += _from_matrices(rows @ _matrices(kernel[cell], geometry.groups).mT, total[at].shape)
    return total[(slice(None), *(slice(start, start + n) for start, n in zip(geometry.before, shape[1:])))]


def _kernel_gradient(x: np.ndarray, g: np.ndarray, *, shape: Any, **params: Any) -> np.ndarray:
    geometry = _actual(x.shape, shape, params)
    x, rows, total = _zero_padded(x, geometry), _matrices(g, geometry.groups), np.zeros(shape, g.dtype)
    for cell, at in _cells(geometry):
        total[cell] = _from_matrices(_matrices(x[at], geometry.groups).mT @ rows, shape[-2:])
    return total


# Expansions into windows and products


def _embedded(x: Array, starts: Shape, shape: Shape, steps: tuple[int, ...], copy: bool = False) -> Array:
    """Zeros of `shape`, with `x` at these starts and steps along the spatial axes."""
    if shape == x.dims and not any(starts) and not copy:
        return x
    return embed_in_zeros(x, (0, *starts, 0), shape, (1, *steps, 1))


def _cropped(x: Array, starts: Shape, shape: Shape) -> Array:
    if shape == x.dims and not any(starts):
        return x
    return apply(SLICE, x, starts=(0, *starts, 0), shape=shape, steps=(1,) * x.ndim)


def _windows_of(x: Array, geometry: Geometry, copy: bool = False) -> Array:
    """What the kernel meets at each position: `[batch, positions..., window..., channels]`.

    With `copy`, they slide over a copy of `x` even without padding, in which its channels lie side by side.
    """
    ones = (1,) * geometry.rank
    x = _embedded(x, geometry.before, (*geometry.padded[:-1], x.dims[-1]), ones, copy)
    windows = apply(WINDOWS, x, sizes=geometry.extent, steps=geometry.steps)
    if geometry.extent == geometry.window:
        return windows
    shape = (*geometry.output[:-1], *geometry.window, x.dims[-1])
    return apply(
        SLICE, windows, starts=(0,) * len(shape), shape=shape, steps=(1, *ones, *geometry.dilation, 1)
    )


def _split_groups(x: Array, groups: int) -> Array:
    """From `[..., channels]` to `[..., groups, channels / groups]`."""
    return reshape(x, (*x.dims[:-1], groups, x.dims[-1] // groups))


def _join_groups(x: Array) -> Array:
    return reshape(x, (*x.dims[:-2], x.dims[-2] * x.dims[-1]))


def _product(a: Array, b: Array, groups: int, summed: int, swap_a: int = 0, swap_b: int = 0) -> Array:
    """The product within each group of the last axes. A factor's first `swap` axes go to its end before."""
    if groups == 1:
        return apply(CONTRACT, swap_groups(a, 0, swap_a), swap_groups(b, 0, swap_b), batch=0, summed=summed)
    a, b = (np.moveaxis(_split_groups(x, groups), -2, 0) for x in (a, b))
    product = apply(CONTRACT, swap_groups(a, 1, swap_a), swap_groups(b, 1, swap_b), batch=1, summed=summed)
    return _join_groups(np.moveaxis(product, 0, -2))


def _is_narrow(groups: int, inputs: Dim, outputs: Dim) -> bool:
    """Whether groups of so many channels are too small for matrix products, as depthwise ones are.

    They multiply elementwise instead, so that a vector can span several groups.
    """
    return groups > 1 and (inputs == 1 or (outputs in (1, 2) and groups >= _MANY_GROUPS))


def _for_each_output(x: Array, groups: int, outputs: Dim) -> Array:
    """Gives each of a group's `outputs` a copy of its channels: `[..., channels / groups, all outputs]`."""
    grouped = _split_groups(x, groups).mT
    return _join_groups(broadcast(grouped[..., None], (*grouped.dims, outputs)))


def _narrow_windows(x: Array, geometry: Geometry) -> Array:
    """What each filter meets: `[batch, positions..., window..., channels / groups, filters]`."""
    copies = _for_each_output(x, geometry.groups, geometry.filters_per_group)
    windows = _windows_of(_join_groups(copies), geometry, copy=geometry.kernel[-2:] != (1, geometry.groups))
    return reshape(windows, (*windows.dims[:-1], *copies.dims[-2:]))


def _with_axes(x: Array, position: int, count: int) -> Array:
    """Inserts `count` axes of size 1."""
    return reshape(x, (*x.dims[:position], *(1,) * count, *x.dims[position:]))


def _swap_roles(kernel: Array, groups: int) -> Array:
    """From `[..., channels / groups, filters]` to `[..., filters / groups, channels]`."""
    return _join_groups(np.swapaxes(_split_groups(kernel, groups), -1, -3))


def _expand_conv(x: Array, kernel: Array, **params: Any) -> Array:
    geometry = Geometry(x.dims, kernel.dims, **params)
    if _is_narrow(geometry.groups, kernel.dims[-2], geometry.filters_per_group):
        return np.sum(_narrow_windows(x, geometry) * kernel, tuple(range(-kernel.ndim, -1)), x.dtype)
    return _product(_windows_of(x, geometry), kernel, geometry.groups, geometry.rank + 1)


def _expand_kernel_gradient(x: Array, g: Array, *, shape: Shape, **params: Any) -> Array:
    geometry = Geometry(x.dims, shape, **params)
    summed = geometry.rank + 1
    if _is_narrow(geometry.groups, shape[-2], geometry.filters_per_group):
        return np.sum(_narrow_windows(x, geometry) * _with_axes(g, -1, summed), tuple(range(summed)))
    return _product(_windows_of(x, geometry), g, geometry.groups, summed, swap_a=summed)


def _expand_input_gradient(g: Array, kernel: Array, *, shape: Shape, **params: Any) -> Array:
    geometry = Geometry(shape, kernel.dims, **params)
    groups, channels = geometry.groups, kernel.dims[-2]
    is_narrow = _is_narrow(groups, geometry.filters_per_group, channels)
    if geometry.extent != geometry.window or (is_narrow and max(geometry.steps) == 1):
        return _convolve_flipped(g, kernel, geometry)
    if is_narrow:
        copies = _with_axes(_for_each_output(g, groups, channels), -2, geometry.rank)
        windows = np.sum(copies * _swap_roles(kernel, groups), -2)
    else:
        windows = _product(g, kernel, groups, 1, swap_b=geometry.rank + 1)
    padded = apply(OVERLAP_ADD, windows, shape=geometry.padded, sizes=geometry.window, steps=geometry.steps)
    return _cropped(padded, geometry.before, shape)


def _convolve_flipped(g: Array, kernel: Array, geometry: Geometry) -> Array:
    """The input's gradient as a convolution, which needs no array of windows.

    It slides the flipped kernel over `g`, which has zeros for the positions that the steps leave out.
    """
    rank, margins = geometry.rank, tuple(extent - 1 for extent in geometry.extent)

    def with_margins(shape: Shape) -> Shape:
        return (shape[0], *(size + margin for size, margin in zip(shape[1:], margins)), g.dims[-1])

    spread = _embedded(g, margins, with_margins(geometry.padded), geometry.steps)
    swapped = _swap_roles(np.flip(kernel, tuple(range(rank))), geometry.groups)
    spread = _cropped(spread, geometry.before, with_margins(geometry.input))
    plain = {"steps": (1,) * rank, "before": (0,) * rank, "after": (0,) * rank}
    result = _expand_conv(spread, swapped, dilation=geometry.dilation, groups=geometry.groups, **plain)
    return ensure_shape(result, geometry.input)


def _with_shared_kernel(op: Op, mapped: Mapped, x: Array, kernel: Array, **params: Any) -> Array:
    """The batching rule. A kernel for each row is left to the expansion, where it gives a batched product."""
    return None if mapped[1] else on_joined_batch(op, x, kernel, **params)


CONV: Op = Op(
    "conv",
    _conv_type,
    _conv,
    lambda g, out, x, kernel, **params: [
        apply(CONV_INPUT_GRADIENT, g, kernel, shape=x.dims, **params),
        apply(CONV_KERNEL_GRADIENT, x, g, shape=kernel.dims, **params),
    ],
    expand=_expand_conv,
    batch=lambda *args, **params: _with_shared_kernel(CONV, *args, **params),
)
# From the result's cotangent and the kernel. This is also the transposed convolution.
CONV_INPUT_GRADIENT: Op = Op(
    "conv_input_gradient",
    _input_gradient_type,
    _input_gradient,
    lambda seed, out, g, kernel, *, shape, **params: [
        apply(CONV, seed, kernel, **params),
        apply(CONV_KERNEL_GRADIENT, seed, g, shape=kernel.dims, **params),
    ],
    expand=_expand_input_gradient,
    batch=lambda *args, **params: _with_shared_kernel(CONV_INPUT_GRADIENT, *args, **params),
)
# From the input and the result's cotangent.
CONV_KERNEL_GRADIENT: Op = Op(
    "conv_kernel_gradient",
    _kernel_gradient_type,
    _kernel_gradient,
    lambda seed, out, x, g, *, shape, **params: [
        apply(CONV_INPUT_GRADIENT, g, seed, shape=x.dims, **params),
        apply(CONV, x, seed, **params),
    ],
    expand=_expand_kernel_gradient,
)
