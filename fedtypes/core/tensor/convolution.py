"""Convolutions of sequences and images, which have their channels last."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.functions import as_array, as_floats
from fedtypes.core.tensor.numpy_api.joining import pad_with
from fedtypes.core.tensor.operands import apply, dims_of, shape_error
from fedtypes.core.tensor.primitives.convolution import CONV, CONV_INPUT_GRADIENT
from fedtypes.core.tensor.primitives.layout import ensure_shape, surely_differ
from fedtypes.core.tensor.promotion import common_dtype, common_size, convert

Pair = tuple[int, int]
Padding = str | int | Sequence[int | Pair]

# By the number of spatial axes, what an input is called, and the names of those axes.
_LAYOUTS = {1: ("sequences", "steps"), 2: ("images", "rows, columns")}


def _are_integers(values: Sequence[Any], least: int) -> bool:
    return all(isinstance(value, int | np.integer) and value >= least for value in values)


def _repeated(value: Any, count: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,) * count


def per_axis(value: Any, rank: int, name: str, least: int = 1) -> tuple[int, ...]:
    """An integer for each of `rank` axes, from one for all or one for each."""
    values = _repeated(value, rank)
    if len(values) != rank or not _are_integers(values, least):
        kind = "a positive integer" if least else "an integer of at least 0"
        raise FedtypesValueError(
            f"{name} must be {kind}{' or a pair of them' * (rank == 2)}, found {value!r}"
        )
    return tuple(map(int, values))


def same_padding(length: Dim, size: int, step: int) -> tuple[Dim, Dim]:
    """The padding before and after an axis, with which there is a window for every `step` positions."""
    total = dims.maximum(0, ((length + step - 1) // step - 1) * step + size - length)
    return total // 2, total - total // 2


def to_padding(padding: Any, rank: int, modes: Sequence[str]) -> str | tuple[Pair, ...]:
    """One of `modes`, or what comes before and after each axis. Of one axis, `(1, 2)` is those two."""
    if isinstance(padding, str) and padding.lower() in modes:
        return padding.lower()
    axes = _repeated(padding, rank)
    pairs = [axes] if rank == 1 and len(axes) == 2 else [_repeated(axis, 2) for axis in axes]
    if len(pairs) != rank or not all(len(pair) == 2 and _are_integers(pair, 0) for pair in pairs):
        raise FedtypesValueError(
            f"padding must be {', '.join(map(repr, modes))}, a number of zeros, "
            f"or a pair (before, after) for each axis, found {padding!r}"
        )
    return tuple((int(before), int(after)) for before, after in pairs)


def _shared_params(rank: int, strides: Any, dilation: Any, groups: Any) -> dict[str, Any]:
    if not _are_integers([groups], 1):
        raise FedtypesValueError(f"groups must be a positive integer, found {groups!r}")
    steps, gaps = per_axis(strides, rank, "strides"), per_axis(dilation, rank, "dilation")
    return {"steps": steps, "dilation": gaps, "groups": int(groups)}


def _extents(kernel: Shape, dilation: tuple[int, ...]) -> list[int]:
    window = per_axis(kernel[:-2], len(dilation), "a kernel's size")
    return [(size - 1) * gap + 1 for size, gap in zip(window, dilation)]


def _check_input(shape: Shape, rank: int) -> None:
    if len(shape) != rank + 2:
        raise shape_error("{} must be [batch, {}, channels]".format(*_LAYOUTS[rank]), shape)


def _check_groups(filters: Dim, groups: int) -> None:
    if dims.divide(filters, groups) is None:
        raise shape_error(f"a kernel's last axis must be a known multiple of the {groups} groups", (filters,))


def convolve(
    rank: int, x: Array, kernel: Array, strides: Any, padding: Any, dilation: Any, groups: Any
) -> Array:
    """`conv1d` or `conv2d`, by the number of spatial axes."""
    x, kernel = as_array(x), as_array(kernel)
    shape, own, params = dims_of(x), dims_of(kernel), _shared_params(rank, strides, dilation, groups)
    groups, (inputs, axes) = params["groups"], _LAYOUTS[rank]
    if len(own) != rank + 2 or (shape and surely_differ(shape[-1], own[-2] * groups)):
        channels = f"the {inputs}' channels" + f" / {groups} groups" * (groups > 1)
        raise shape_error(f"a kernel must be [{axes}, {channels}, filters]", shape, own)
    _check_input(shape, rank)
    _check_groups(own[-1], groups)

    extents = _extents(own, params["dilation"])
    pairs: Any = to_padding(padding, rank, ("same", "valid", "causal") if rank == 1 else ("same", "valid"))
    if pairs == "same":
        pairs = list(map(same_padding, shape[1:-1], extents, params["steps"]))
    else:
        pairs = [(0, 0)] * rank if pairs == "valid" else [(extents[0] - 1, 0)] if pairs == "causal" else pairs
        if any(
            isinstance(n, int) and n + sum(pair) < size for n, pair, size in zip(shape[1:], pairs, extents)
        ):
            raise shape_error(f"a window of {extents} is larger than the {inputs[:-1]}", shape)

    dtype = common_dtype(x, kernel)
    x, kernel = (convert(operand, np.int64 if dtype.kind == "b" else dtype) for operand in (x, kernel))
    per_group = common_size([shape[-1] // groups, own[-2]])
    x = ensure_shape(x, (*shape[:-1], per_group * groups))
    kernel = ensure_shape(kernel, (*own[:-2], per_group, own[-1]))
    before, after = zip(*pairs)
    return convert(apply(CONV, x, kernel, before=before, after=after, **params), dtype)


def conv1d(
    x: Array,
    kernel: Array,
    strides: int = 1,
    padding: Padding = "valid",
    *,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    """Correlates sequences with a kernel of `[steps, channels / groups, filters]`.

    It takes the arguments of `conv2d`. With the padding `"causal"`, no output depends on a later step.
    """
    return convolve(1, x, kernel, strides, padding, dilation, groups)


def conv2d(
    x: Array,
    kernel: Array,
    strides: int | Pair = 1,
    padding: Padding = "valid",
    *,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Array:
    """Correlates images with a kernel of `[rows, columns, channels / groups, filters]`.

    Args:
        x: `[batch, rows, columns, channels]`.
        kernel: The filters of one group lie side by side.
        strides: The distance between two windows.
        padding: `"valid"`, `"same"`, the number of zeros on every side, or for each axis a number or a pair
            (before, after).
        dilation: The distance between two cells of a window.
        groups: Channels and filters are split into so many groups, and a filter sees only its own.
    """
    return convolve(2, x, kernel, strides, padding, dilation, groups)


def _crop(padding: Any, extent: int, step: int, extra: int | None) -> Pair:
    """What a transposed convolution cuts from both ends of an axis. Below 0, it adds zeros."""
    if padding == "valid":
        return 0, -(max(step - extent, 0) if extra is None else extra)
    if padding != "same":
        return padding[0], padding[1] - (extra or 0)
    total = extent - step if extra is None else extent // 2 * 2 - extra
    return max(total // 2, 0), total - max(total // 2, 0)


def convolve_transposed(
    rank: int,
    x: Array,
    kernel: Array,
    strides: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: Any,
) -> Array:
    """`conv1d_transpose` or `conv2d_transpose`, by the number of spatial axes."""
    x, kernel = as_floats(x), as_floats(kernel)
    shape, own, params = dims_of(x), dims_of(kernel), _shared_params(rank, strides, dilation, groups)
    _check_input(shape, rank)
    if len(own) != rank + 2 or surely_differ(shape[-1], own[-1]):
        inputs, axes = _LAYOUTS[rank]
        raise shape_error(f"a kernel must be [{axes}, filters / groups, the {inputs}' channels]", shape, own)
    channels = common_size([shape[-1], own[-1]])
    _check_groups(channels, params["groups"])

    extents, steps = _extents(own, params["dilation"]), params["steps"]
    given = to_padding(padding, rank, ("same", "valid"))
    extras = [None] * rank if output_padding is None else per_axis(output_padding, rank, "output_padding", 0)
    before, ends = zip(
        *map(_crop, [given] * rank if isinstance(given, str) else given, extents, steps, extras)
    )
    after = tuple(max(end, 0) for end in ends)
    lengths = [
        (n - 1) * step + size - a - b for n, step, size, a, b in zip(shape[1:], steps, extents, before, after)
    ]
    if any(isinstance(length, int) and length < 0 for length in lengths):
        raise shape_error(f"the padding {padding!r} is larger than the result", shape, own)

    dtype = common_dtype(x, kernel)
    x, kernel = (ensure_shape(convert(y, dtype), (*dims_of(y)[:-1], channels)) for y in (x, kernel))
    result_shape = (shape[0], *lengths, own[-2] * params["groups"])
    x = ensure_shape(x, (shape[0], *(dims.maximum(0, n) for n in shape[1:-1]), channels))
    result = apply(CONV_INPUT_GRADIENT, x, kernel, shape=result_shape, before=before, after=after, **params)
    return pad_with(result, [(0, 0), *((0, max(-end, 0)) for end in ends), (0, 0)])


def conv1d_transpose(
    x: Array,
    kernel: Array,
    strides: int = 1,
    padding: Padding = "valid",
    *,
    output_padding: int | None = None,
    dilation: int = 1,
    groups: int = 1,
) -> Array:
    """As `conv2d_transpose`, of sequences, with a kernel of `[steps, filters / groups, channels]`."""
    return convolve_transposed(1, x, kernel, strides, padding, output_padding, dilation, groups)


def conv2d_transpose(
    x: Array,
    kernel: Array,
    strides: int | Pair = 1,
    padding: Padding = "valid",
    *,
    output_padding: int | Pair | None = None,
    dilation: int | Pair = 1,
    groups: int = 1,
) -> Array:
    """The transpose of `conv2d`, with a kernel of `[rows, columns, filters / groups, channels]`.

    `"same"` makes images `strides` times as large, and `"valid"` cuts nothing off, as in Keras. Explicit
    padding is cut from the result's edges, and `output_padding` is added at the end, as in PyTorch.
    """
    return convolve_transposed(2, x, kernel, strides, padding, output_padding, dilation, groups)
