"""Convolution, pooling and resizing in one dimension or two, with the channels moved to the end."""

import functools
import math
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast, require_defaults, scale_and_shift
from fedtypes.learning.frameworks.source import Unconvertible

Pair = tuple[Any, Any]


def _channels_last(rank: int, function: Rule) -> Rule:
    """Lets a function of `[batch, *rank axes, channels]` take PyTorch's layout, batched or not."""

    def rule(x: Array, *args: Any) -> Array:
        if x.ndim == rank + 1:
            return rule(x[None], *args)[0]
        return np.moveaxis(function(np.moveaxis(x, 1, -1), *args), -1, 1)

    return rule


def _each_axis(value: Any, x: Array) -> tuple[Any, ...]:
    """A setting for each spatial axis of `x`, from one for all."""
    values = tuple(value) if isinstance(value, list) else (value,)
    return values * (x.ndim - 2) if len(values) == 1 else values


def _kernel(weight: Array) -> Array:
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def _convolve(
    x: Array, weight: Array, bias: Array, stride: Any, padding: Any, dilation: Any, groups: int
) -> Array:
    convolve: Rule = ft.ops.conv1d if x.ndim == 3 else ft.ops.conv2d
    margins = padding if isinstance(padding, str) else [(n, n) for n in _each_axis(padding, x)]
    options = {"dilation": _each_axis(dilation, x), "groups": groups}
    return scale_and_shift(
        convolve(x, _kernel(weight), _each_axis(stride, x), margins, **options), None, bias
    )


def _convolve_transposed(
    x: Array, weight: Array, bias: Array, stride: Any, padding: Any, extra: Any, groups: int, dilation: Any
) -> Array:
    convolve: Rule = ft.ops.conv1d_transpose if x.ndim == 3 else ft.ops.conv2d_transpose
    margins = [(n, n) for n in _each_axis(padding, x)]
    options = {"output_padding": _each_axis(extra, x), "dilation": _each_axis(dilation, x), "groups": groups}
    return scale_and_shift(
        convolve(x, _kernel(weight), _each_axis(stride, x), margins, **options), None, bias
    )


def _pooled(pool: Rule, x: Array, window: Any, steps: Any, margins: list[Pair], fill: float) -> Array:
    if any(not isinstance(n, int) or n for pair in margins for n in pair):
        x = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    return pool(x, window, steps) if x.ndim == 4 else pool(x[:, None], (1, *window), (1, *steps))[:, 0]


def _windows(x: Array, size: Any, stride: Any, padding: Any, ceil_mode: bool) -> tuple[Any, Any, list[Pair]]:
    """The window, the steps and the padding. With `ceil_mode`, that has room for a last, partial window."""
    window, steps, margins = _each_axis(size, x), _each_axis(stride or size, x), []
    for length, width, step, margin in zip(x.shape[1:], window, steps, _each_axis(padding, x)):
        after = margin
        if ceil_mode:
            # A window must start before the padding at the end does.
            last = _least((length + 2 * margin - width + step - 1) // step, (length + margin - 1) // step)
            after = -_least(0, length + margin - width - last * step)
        margins.append((margin, after))
    return window, steps, margins


def _least(a: Any, b: Any) -> Any:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else np.minimum(a, b)


def _max_pool(x: Array, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Array:
    require_defaults(dilation=(dilation, 1))
    return _pooled(ft.ops.max_pool2d, x, *_windows(x, size, stride, padding, ceil_mode), -math.inf)


def _avg_pool(
    x: Array, size: Any, stride: Any, padding: Any, ceil_mode: bool, count_padding: bool, divisor: Any = None
) -> Array:
    window, steps, margins = _windows(x, size, stride, padding, ceil_mode)
    means = _pooled(ft.ops.avg_pool2d, x, window, steps, margins, 0)
    if divisor is not None:
        return means * (math.prod(window) / divisor)
    if count_padding and not ceil_mode:
        return means
    # The share of each window that counts, found by pooling an image of ones.
    sizes = list(x.shape[1:-1])
    if count_padding:
        sizes = [n + before + _least(before, after) for n, (before, after) in zip(sizes, margins)]
        margins = [(0, after - _least(before, after)) for before, after in margins]
    return means / _pooled(ft.ops.avg_pool2d, ft.ops.ones((1, *sizes, 1), x.dtype), window, steps, margins, 0)


def _adaptive_pool(reduce: Rule, pool: Rule, x: Array, output_size: Any) -> Array:
    counts, lengths = _each_axis(output_size, x), x.shape[1:-1]
    if all(isinstance(count, int) and count == 1 for count in counts):
        return reduce(x, tuple(range(1, x.ndim - 1)), keepdims=True)
    if not all(isinstance(size, int) for size in (*counts, *lengths)):
        raise Unconvertible("the windows depend on a size that the input type leaves unknown")
    if not any(length % count for length, count in zip(lengths, counts)):
        window = tuple(length // count for length, count in zip(lengths, counts))
        return _pooled(pool, x, window, window, [], 0)
    for axis, (length, count) in enumerate(zip(lengths, counts), 1):
        bounds = [slice(i * length // count, -(-(i + 1) * length // count)) for i in range(count)]
        x = np.stack([reduce(x[(slice(None),) * axis + (part,)], axis) for part in bounds], axis)
    return x


def _first_max(x: Array, axis: Any, keepdims: bool = False) -> Array:
    """As `np.max`, except that the first of equal elements gets all of the gradient."""
    for each in sorted(np.atleast_1d(axis).tolist(), reverse=True):
        x = np.take_along_axis(x, np.argmax(x, each, keepdims=True), each)
    return x if keepdims else np.squeeze(x, axis)


def _resize(resample: Rule, x: Array, output_size: Any, *settings: Any) -> Array:
    """Resamples one axis after the other. The last setting is the list of scale factors, if it was given."""
    *options, factors = settings
    for axis in range(1, x.ndim - 1):
        length, factor = x.shape[axis], None if factors is None else factors[axis - 1]
        if factor is None:
            size = output_size[axis - 1]
        else:
            size = length * int(factor) if factor == int(factor) else math.floor(length * factor)
        step = cast(length, np.float32) / cast(size, np.float32) if factor is None else np.float32(1 / factor)
        x = resample(x, axis, size, step, *options)
    return x


def _nearest(x: Array, axis: int, size: Any, step: Array, offset: float = 0) -> Array:
    if isinstance(size, int) and isinstance(x.shape[axis], int) and size == 2 * x.shape[axis]:
        return np.repeat(x, 2, axis)
    sources = ((ft.ops.arange(size, dtype=np.float32) + offset) * step).astype(np.int64)
    return ft.ops.gather(x, np.minimum(sources, x.shape[axis] - 1), axis)


def _linear(x: Array, axis: int, size: Any, step: Array, align_corners: bool) -> Array:
    targets, last = ft.ops.arange(size, dtype=np.float32), x.shape[axis] - 1
    if align_corners:
        sources = targets * (cast(last, np.float32) / np.maximum(cast(size - 1, np.float32), 1))
    else:
        sources = np.maximum((targets + 0.5) * step - 0.5, 0)
    below = np.minimum(sources.astype(np.int64), last)
    share = (sources - below.astype(np.float32)).astype(x.dtype)[(..., *[None] * (x.ndim - 1 - axis))]
    return (1 - share) * ft.ops.gather(x, below, axis) + share * ft.ops.gather(
        x, np.minimum(below + 1, last), axis
    )


def _rules(rank: int) -> dict[str, Rule]:
    rules: dict[str, Rule] = {
        f"adaptive_avg_pool{rank}d": functools.partial(_adaptive_pool, np.mean, ft.ops.avg_pool2d),
        f"avg_pool{rank}d": _avg_pool,
        f"conv{rank}d": _convolve,
        f"conv_transpose{rank}d": _convolve_transposed,
        f"max_pool{rank}d": _max_pool,
        f"upsample_nearest{rank}d.vec": functools.partial(_resize, _nearest),
        f"_upsample_nearest_exact{rank}d.vec": functools.partial(
            _resize, functools.partial(_nearest, offset=0.5)
        ),
        f"upsample_{'bi' * (rank - 1)}linear{rank}d.vec": functools.partial(_resize, _linear),
    }
    largest = _channels_last(rank, functools.partial(_adaptive_pool, _first_max, ft.ops.max_pool2d))
    return {name: _channels_last(rank, rule) for name, rule in rules.items()} | {
        f"adaptive_max_pool{rank}d": lambda x, size: [largest(x, size)]  # The indices would come second.
    }


RULES: dict[str, Rule] = _rules(1) | _rules(2)
