"""PyTorch's functions and tensor methods in native operations. Parameters keep PyTorch's names."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import to_axis
from fedtypes.learning import activations, layers
from fedtypes.learning.frameworks.source import Unconvertible
from fedtypes.learning.layers.normalization import moments, standardize

Rule = Callable[..., Any]


class Image:
    """A tensor of `[batch, channels, rows, columns]`, kept with its channels last.

    Native convolutions want them there, so a run of image operations transposes only at its two ends.
    """

    def __init__(self, channels_last: Array) -> None:
        self.channels_last = channels_last


def plain(value: Any) -> Any:
    """`value`, with any `Image` in it as an array in PyTorch's layout."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return np.moveaxis(value.channels_last, -1, 1) if isinstance(value, Image) else value


def on_channels_last(x: Any, function: Callable[[Array], Array]) -> Any:
    """Applies `function` to a tensor whose axis 1 is moved to the end, and moves it back."""
    result = function(x.channels_last if isinstance(x, Image) else np.moveaxis(x, 1, -1))
    return Image(result) if result.ndim == 4 else np.moveaxis(result, -1, 1)


def require_defaults(**settings: tuple[Any, Any]) -> None:
    """Raises unless each `name=(value, supported)` has its supported value, or is a tuple of that."""
    for name, (value, supported) in settings.items():
        if any(item != supported for item in (value if isinstance(value, list | tuple) else [value])):
            raise Unconvertible(f"fedtypes lacks {name}={value!r}")


def scale_and_shift(x: Array, weight: Array, bias: Array) -> Array:
    """`x * weight + bias`, where either may be None."""
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _elementwise(function: Rule) -> Rule:
    """Keeps images as they are, if all the arrays that `function` gets are images."""

    def rule(*args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        arrays = [arg for arg in (*args, *kwargs.values()) if getattr(arg, "ndim", 0)]
        if arrays or not any(isinstance(arg, Image) for arg in args):
            return _on_plain(function)(*args, **kwargs)
        return Image(
            function(*(arg.channels_last if isinstance(arg, Image) else arg for arg in args), **kwargs)
        )

    return rule


def _on_plain(function: Rule) -> Rule:
    return lambda *args, **kwargs: function(*plain(args), **{name: plain(v) for name, v in kwargs.items()})


def _pair(value: Any) -> tuple[int, int]:
    sizes = tuple(value) if isinstance(value, list | tuple) else (value,)
    return sizes[0], sizes[-1]


def _padded(x: Array, padding: Any, fill: float = 0) -> Array:
    rows, columns = _pair(padding)
    if not rows and not columns:
        return x
    return np.pad(x, [(0, 0), (rows, rows), (columns, columns), (0, 0)], constant_values=fill)


def _conv2d(
    x: Any,
    weight: Array,
    bias: Array = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    require_defaults(dilation=(dilation, 1), groups=(groups, 1))
    margin, mode = (0, padding) if isinstance(padding, str) else (padding, "valid")
    kernel = weight.transpose(2, 3, 1, 0)
    return on_channels_last(
        x,
        lambda x: scale_and_shift(ft.ops.conv2d(_padded(x, margin), kernel, _pair(stride), mode), None, bias),
    )


def _conv1d(
    x: Array, weight: Array, bias: Array = None, stride: Any = 1, padding: Any = 0, *more: Any, **kwargs: Any
) -> Array:
    padding = padding if isinstance(padding, str) else (_pair(padding)[0], 0)
    return plain(_conv2d(x[..., None], weight[..., None], bias, stride, padding, *more, **kwargs))[..., 0]


def _max_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    require_defaults(
        dilation=(dilation, 1), ceil_mode=(ceil_mode, False), return_indices=(return_indices, False)
    )
    window, steps = _pair(kernel_size), _pair(stride or kernel_size)
    return on_channels_last(x, lambda x: ft.ops.max_pool2d(_padded(x, padding, -math.inf), window, steps))


def _max_pool1d(
    x: Array, kernel_size: Any, stride: Any = None, padding: Any = 0, *more: Any, **kwargs: Any
) -> Array:
    window, steps, margin = (_pair(value)[0] for value in (kernel_size, stride or kernel_size, padding))
    return plain(_max_pool2d(x[..., None], (window, 1), (steps, 1), (margin, 0), *more, **kwargs))[..., 0]


def _avg_pool2d(
    x: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    require_defaults(
        ceil_mode=(ceil_mode, False),
        count_include_pad=(count_include_pad, True),
        divisor_override=(divisor_override, None),
    )
    window, steps = _pair(kernel_size), _pair(stride or kernel_size)
    return on_channels_last(x, lambda x: ft.ops.avg_pool2d(_padded(x, padding), window, steps))


def _adaptive_avg_pool2d(x: Any, output_size: Any) -> Any:
    def pool(x: Array) -> Array:
        if _pair(output_size) == (1, 1):
            return np.mean(x, (1, 2), keepdims=True)
        (rows, left), (columns, more_left) = map(divmod, x.shape[1:3], _pair(output_size))
        if left or more_left:
            raise Unconvertible(f"the image does not split evenly into {output_size}")
        return ft.ops.avg_pool2d(x, (rows, columns))

    return on_channels_last(x, pool)


def _group_norm(x: Any, num_groups: int, weight: Array = None, bias: Array = None, eps: float = 1e-5) -> Any:
    layer = layers.GroupNormalization(num_groups, epsilon=eps, center=False, scale=False)
    return on_channels_last(x, lambda x: scale_and_shift(layer({}, x), weight, bias))


def _layer_norm(
    x: Array, normalized_shape: Any, weight: Array = None, bias: Array = None, eps: float = 1e-5
) -> Array:
    axes = tuple(range(x.ndim - len(normalized_shape), x.ndim))
    return scale_and_shift(standardize(x, *moments(x, axes), eps), weight, bias)


def _embedding(
    x: Array,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    require_defaults(max_norm=(max_norm, None), scale_grad_by_freq=(scale_grad_by_freq, False))
    rows = ft.ops.gather(weight, x)
    if padding_idx is None:
        return rows
    return np.where((x == padding_idx % len(weight))[..., None], ft.ops.stop_gradient(rows), rows)


def dropout(key: Array, x: Array, p: float = 0.5, training: bool = True) -> Array:
    """PyTorch's `dropout`, drawn from `key`."""
    return layers.Dropout(p)({}, x, training=training, key=key)


def _dropout2d(key: Array, x: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    def drop(x: Array) -> Array:
        return x * dropout(
            key, ft.ops.ones((x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]), x.dtype), p, training
        )

    return on_channels_last(x, drop) if training else x


def _softplus(x: Array, beta: float = 1.0, threshold: float = 20.0) -> Array:
    return np.where(beta * x > threshold, x, activations.softplus(beta * x) / beta)


def _hardtanh(x: Array, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    return np.minimum(np.maximum(x, min_val), max_val)


def _flatten(x: Array, start_dim: int = 0, end_dim: int = -1) -> Array:
    start, stop = to_axis(start_dim, x.ndim), to_axis(end_dim, x.ndim) + 1
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


def _sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    """PyTorch takes sizes and axes either in one tuple or as separate arguments."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], list | tuple) else given


def _squeeze(x: Array, dim: int | None = None) -> Array:
    # The batch axis stays, whereas PyTorch would drop it for a batch of one.
    axes = range(x.ndim) if dim is None else [dim]
    return np.squeeze(
        x, tuple(axis for axis in axes if isinstance(x.shape[axis], int) and x.shape[axis] == 1)
    )


def _split(x: Array, split_size_or_sections: Any, dim: int = 0) -> list[Array]:
    if isinstance(split_size_or_sections, list | tuple):
        return np.split(x, np.cumsum(split_size_or_sections)[:-1].tolist(), dim)
    return np.split(x, list(range(split_size_or_sections, x.shape[dim], split_size_or_sections)), dim)


def _attribute(x: Array, name: str) -> Any:
    if name not in ("shape", "ndim", "T", "mT"):
        raise Unconvertible(f"fedtypes lacks the attribute `{name}`")
    return getattr(x, name)


def _over_classes(function: Rule) -> Rule:
    def rule(x: Array, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Array:
        require_defaults(dtype=(dtype, None))
        return function(x, (0 if x.ndim in (1, 3) else 1) if dim is None else dim)

    return rule


def _reduction(function: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False: function(
        x, tuple(dim) if isinstance(dim, list) else dim, keepdims=keepdim
    )


def _divide(x: Array, other: Array) -> Array:
    """PyTorch divides integers in float32, where NumPy takes float64."""
    return (x.astype(np.float32) if getattr(x, "ndim", 0) and x.dtype.kind != "f" else x) / other


_ELEMENTWISE: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "pow", "neg")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "log", "sin", "sqrt", "square", "tanh")},
    **{name: activations.get(name) for name in ("relu", "relu6", "sigmoid", "silu")},
    "clamp": lambda x, min=None, max=None: np.clip(x, min, max),
    "clone": lambda x: x,
    "contiguous": lambda x, memory_format=None: x,
    "detach": ft.ops.stop_gradient,
    "div": _divide,
    "elu": activations.elu,
    "float": lambda x: x.astype(np.float32),
    "gelu": lambda x, approximate="none": activations.gelu(x, approximate == "tanh"),
    "hardtanh": _hardtanh,
    "leaky_relu": lambda x, negative_slope=0.01: activations.leaky_relu(x, negative_slope),
    "long": lambda x: x.astype(np.int64),
    "softplus": _softplus,
    "truediv": _divide,
    "where": np.where,
}
_ON_IMAGES: dict[str, Rule] = {
    "adaptive_avg_pool2d": _adaptive_avg_pool2d,
    "avg_pool2d": _avg_pool2d,
    "conv2d": _conv2d,
    "group_norm": _group_norm,
    "max_pool2d": _max_pool2d,
}
_ON_ARRAYS: dict[str, Rule] = {
    **dict.fromkeys(("matmul", "mm", "bmm"), operator.matmul),
    **dict.fromkeys(("reshape", "view"), lambda x, *shape: x.reshape(_sizes(shape))),
    **dict.fromkeys(("cat", "concat"), lambda tensors, dim=0: np.concatenate(tensors, dim)),
    "amax": _reduction(np.max),
    "chunk": lambda x, chunks, dim=0: _split(x, -(-x.shape[dim] // chunks), dim),
    "conv1d": _conv1d,
    "dim": lambda x: x.ndim,
    "embedding": _embedding,
    "flatten": _flatten,
    "getattr": _attribute,
    "getitem": operator.getitem,
    "layer_norm": _layer_norm,
    "linear": lambda x, weight, bias=None: scale_and_shift(x @ weight.T, None, bias),
    "log_softmax": _over_classes(ft.ops.log_softmax),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "max_pool1d": _max_pool1d,
    "mean": _reduction(np.mean),
    "permute": lambda x, *dims: x.transpose(_sizes(dims)),
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "softmax": _over_classes(ft.ops.softmax),
    "split": _split,
    "squeeze": _squeeze,
    "stack": lambda tensors, dim=0: np.stack(tensors, dim),
    "sum": _reduction(np.sum),
    "t": np.transpose,
    "transpose": lambda x, dim0, dim1: np.swapaxes(x, dim0, dim1),
    "unsqueeze": lambda x, dim: np.expand_dims(x, dim),
}
_RULES = {
    **{name: _elementwise(function) for name, function in _ELEMENTWISE.items()},
    **{name: _on_plain(function) for name, function in _ON_ARRAYS.items()},
    **_ON_IMAGES,
}


def rule(name: str, key: Array) -> Rule:
    """The native form of the function or method called `name`, or of its in-place variant."""
    random: dict[str, Rule] = {
        "dropout": _elementwise(functools.partial(dropout, key)),
        "dropout2d": functools.partial(_dropout2d, key),
    }
    found = _RULES.get(name.removesuffix("_")) or random.get(name)
    if found is None:
        raise Unconvertible(f"fedtypes has no counterpart of `{name}`")
    return found
