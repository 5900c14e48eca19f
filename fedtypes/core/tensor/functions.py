"""What models need and NumPy lacks. Each works on traced and on ordinary arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_map
from fedtypes.core.tensor.array import Array, TracedArray, as_dim
from fedtypes.core.tensor.creation import as_operand, asarray
from fedtypes.core.tensor.numpy_api.indexing import scatter, setitem
from fedtypes.core.tensor.operands import apply, dims_of, dtype_error, operand, shape_error, to_axes, to_axis
from fedtypes.core.tensor.primitives import effects
from fedtypes.core.tensor.primitives.elementwise import ERF, RSQRT, SIGMOID, STOP_GRADIENT
from fedtypes.core.tensor.primitives.gathers import GATHER, check_index
from fedtypes.core.tensor.primitives.layout import iota
from fedtypes.core.tensor.primitives.softmax import LOG_SOFTMAX, SOFTMAX
from fedtypes.core.tensor.promotion import convert, is_weak, strong


def as_array(x: Array) -> Array:
    """An array with a dtype of its own, from an array, a number or a list."""
    return asarray(x) if isinstance(x, list | tuple) else operand(strong(x))


def as_floats(x: Array) -> Array:
    """As `as_array`, where integers and booleans become floats."""
    x = convert(x, np.float32) if is_weak(x) else as_array(x)
    return x if x.dtype.kind == "f" else convert(x, np.result_type(x.dtype, np.float32))


class _Probabilities(TracedArray):
    """Remembers its logits, from which a cross-entropy keeps its gradient where probabilities underflow."""

    __slots__ = ("function", "logits")

    def __init__(self, value: TracedArray, logits: Array, function: Callable[..., Array]) -> None:
        super().__init__(value.variable)
        self.logits, self.function = logits, function


def _with_logits(value: Array, logits: Array, function: Callable[..., Array]) -> Array:
    return _Probabilities(value, logits, function) if isinstance(value, TracedArray) else value


def logits_of(probabilities: Array, function: Callable[..., Array]) -> Array | None:
    """The argument of the traced `sigmoid`, or `softmax` over the last axis, that gave `probabilities`."""
    if isinstance(probabilities, _Probabilities) and probabilities.function is function:
        return probabilities.logits
    return None


def relu(x: Array) -> Array:
    """`max(x, 0)`, whose gradient at 0 is 0."""
    return np.maximum(as_array(x), 0)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, without overflow."""
    x = as_floats(x)
    return _with_logits(apply(SIGMOID, x), x, sigmoid)


def erf(x: Array) -> Array:
    """The error function."""
    return apply(ERF, as_floats(x))


def rsqrt(x: Array) -> Array:
    """`1 / sqrt(x)`."""
    return apply(RSQRT, as_floats(x))


def stop_gradient(x: Any) -> Any:
    """The same array or struct, through which no gradient flows."""
    return tree_map(lambda leaf: apply(STOP_GRADIENT, strong(leaf)), x)


def softmax(x: Array, axis: Any = -1) -> Array:
    """Probabilities from logits."""
    x = as_floats(x)
    result = apply(SOFTMAX, x, axes=tuple(sorted(to_axes(axis, x.ndim))))
    return _with_logits(result, x, softmax) if to_axes(axis, x.ndim) == (x.ndim - 1,) else result


def log_softmax(x: Array, axis: Any = -1) -> Array:
    """Log-probabilities from logits."""
    x = as_floats(x)
    return apply(LOG_SOFTMAX, x, axes=tuple(sorted(to_axes(axis, x.ndim))))


def one_hot(indices: Array, depth: int, dtype: Any = np.float32) -> Array:
    """Adds a last axis of `depth` that is 1 at each index. An index outside `[0, depth)` raises."""
    checked = convert(check_index(as_operand(indices), as_dim(depth)), np.int32)
    return convert(checked[..., None] == iota(as_dim(depth), np.int32), dtype)


def divide_no_nan(x: Array, y: Array) -> Array:
    """`x / y`, or 0 where `y` is 0. The gradient is 0 there too."""
    x, y = as_operand(x), as_operand(y)
    if is_weak(x) and is_weak(y):
        x = convert(x, np.float32)
    is_zero = np.equal(y, 0)
    # `np.where` would give a Python number a dtype of its own.
    divisor = (y or 1) if type(y) in (int, float) else np.where(is_zero, 1, y)
    return np.where(is_zero, 0, np.divide(x, divisor))


def _indexable(x: Array) -> Array:
    x = as_array(x)
    if not x.ndim:
        raise shape_error("a scalar cannot be indexed")
    return x


def gather(x: Array, indices: Array, axis: int = 0) -> Array:
    """As `np.take`, except that a negative index raises, as any index out of range does."""
    x = _indexable(x)
    axis = to_axis(axis, x.ndim)
    rows = check_index(as_operand(indices), dims_of(x)[axis])
    picked = apply(GATHER, np.moveaxis(x, axis, 0), rows)
    return np.moveaxis(picked, list(range(rows.ndim)), list(range(axis, axis + rows.ndim)))


def scatter_add(x: Array, indices: Array, updates: Array) -> Array:
    """A copy of `x` with each row of `updates` added to the row at its index. Repeats add up."""
    x = _indexable(x)
    return scatter(x, check_index(as_operand(indices), dims_of(x)[0]), updates, add=True)


def index_update(x: Array, index: Any, value: Array) -> Array:
    """A copy of `x` after `x[index] = value`. Write slices as `np.s_[:, 0]`."""
    return setitem(as_array(x), index, value)


def check(condition: Array, message: str) -> None:
    """Raises a `ValueError` with `message` when the computation runs, unless all of `condition` holds."""
    condition = as_array(condition)
    if condition.dtype != bool:
        raise dtype_error("a check takes booleans", condition.dtype)
    effects.check(condition, str(message))
