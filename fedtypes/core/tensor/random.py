"""Counter-based random numbers. A key is a `uint64` scalar, and the same key gives the same numbers."""

import math
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Shape
from fedtypes.core.tensor.array import Array, as_dim, as_shape
from fedtypes.core.tensor.functions import as_array, as_floats, check, gather
from fedtypes.core.tensor.operands import apply, dims_of, dtype_error, operand, shape_error, to_axis
from fedtypes.core.tensor.primitives.elementwise import THREEFRY
from fedtypes.core.tensor.primitives.layout import broadcast, iota, reshape
from fedtypes.core.tensor.promotion import convert
from fedtypes.core.types.classes import to_dtype

# Each use of a key counts from its own origin, so that no key derived from it equals bits drawn from it.
_DRAWS, _SPLITS, _FOLDS = (np.uint64(use << 62) for use in range(3))


def _hash(key: Array, counters: Array, use: np.uint64) -> Array:
    key = operand(key)
    if key.dtype != np.uint64 or dims_of(key):
        found = f"{key.dtype}{dims.show(dims_of(key))}"
        raise dtype_error(
            "a key must be a uint64 scalar", found, hint="make one with `ft.ops.random.key(seed)`"
        )
    return apply(THREEFRY, key, counters ^ use)


def _as_uint64(value: Array, what: str) -> Array:
    value = np.uint64(value % 2**64) if type(value) is int else operand(value)
    if value.dtype.kind not in "iu" or dims_of(value):
        raise dtype_error(f"{what} must be one integer", f"{value.dtype}{dims.show(dims_of(value))}")
    return convert(value, np.uint64)


def _bits(key: Array, shape: Shape) -> Array:
    return reshape(_hash(key, iota(dims.product(shape), np.uint64), _DRAWS), shape)


def key(seed: Array) -> Array:
    """The key for an integer seed."""
    return _as_uint64(seed, "a seed")[()]


def split(key: Array, num: int = 2) -> Array:
    """An array of `num` independent keys."""
    return _hash(key, iota(as_dim(num), np.uint64), _SPLITS)


def fold_in(key: Array, data: Array) -> Array:
    """An independent key for each integer `data`, such as the number of a round."""
    return _hash(key, _as_uint64(data, "the data"), _FOLDS)


def _float_dtype(dtype: Any) -> np.dtype[Any]:
    if to_dtype(dtype).kind != "f":
        raise dtype_error("random reals must be floats", to_dtype(dtype))
    return to_dtype(dtype)


def _unit(bits: Array, dtype: Any) -> Array:
    """A float in [0, 1) from the highest of 64 bits."""
    precision = np.finfo(dtype).nmant + 1
    highest = convert(bits >> (64 - precision), np.int32 if precision < 32 else np.int64)
    return convert(highest, dtype) * 2.0**-precision


def uniform(
    key: Array, shape: Any = (), dtype: Any = np.float32, minval: Array = 0, maxval: Array = 1
) -> Array:
    """Floats drawn evenly from `[minval, maxval)`."""
    dtype = _float_dtype(dtype)
    low, high = convert(minval, dtype), convert(maxval, dtype)
    scaled = low + _unit(_bits(key, as_shape(shape)), dtype) * (high - low)
    return np.where(scaled < high, scaled, low)  # Rounding may reach the open end.


def normal(key: Array, shape: Any = (), dtype: Any = np.float32) -> Array:
    """Floats from the standard normal distribution, by the Box-Muller transform."""
    dtype, sizes = _float_dtype(dtype), as_shape(shape)
    if dtype == np.float64:
        first, second = (_unit(bits, dtype) for bits in _bits(key, (2, *sizes)))
    else:
        bits = _bits(key, sizes)
        first, second = _unit(bits, np.float32), _unit(bits << 32, np.float32)
    return convert(np.sqrt(-2 * np.log(1 - first)) * _sine(second - 0.5), dtype)


def _sine(half_turns: Array) -> Array:
    """`sin(pi * x)` on [-0.5, 0.5], by a series that every backend vectorises and rounds alike."""
    angle = half_turns * math.pi
    square, total = angle * angle, 0.0
    for n in reversed(range(12 if angle.dtype == np.float64 else 7)):
        total = total * square + (-1) ** n / math.factorial(2 * n + 1)
    return angle * total


def bernoulli(key: Array, p: Array = 0.5, shape: Any = None) -> Array:
    """Booleans that are true with probability `p`, in the shape of `p` unless one is given."""
    return _unit(_bits(key, dims_of(p) if shape is None else as_shape(shape)), np.float32) < p


def laplace(key: Array, shape: Any = (), dtype: Any = np.float32) -> Array:
    """Floats from the Laplace distribution around 0 with scale 1, whose variance is 2."""
    dtype, bits = _float_dtype(dtype), _bits(key, as_shape(shape))
    # In float32, the tails would end at 17 scales, which matters to noise that is added for privacy.
    size = -np.log1p(-_unit(bits, np.float64))
    return convert(np.where((bits & 1) == 1, size, -size), dtype)[()]


def randint(key: Array, shape: Any, minval: Array, maxval: Array, dtype: Any = np.int32) -> Array:
    """Integers drawn evenly from `[minval, maxval)`. The bounds may be arrays that broadcast to `shape`."""
    dtype, sizes = to_dtype(dtype), as_shape(shape)
    if dtype.kind not in "iu":
        raise dtype_error("`randint` gives integers", dtype, hint="`uniform` gives floats")
    low, high = (_bound(bound, sizes) for bound in (minval, maxval))
    check(low < high, "`randint` needs `minval` below `maxval`")
    limits, widest = np.iinfo(dtype), np.iinfo(np.int64)
    fits = (low >= limits.min) & (high - 1 <= min(limits.max, widest.max))
    check(fits, f"the range of `randint` does not fit {dtype}")
    start = convert(low, np.uint64)
    return convert(np.add(start, _below(key, sizes, np.subtract(convert(high, np.uint64), start))), dtype)[()]


def _bound(value: Array, shape: Shape) -> Array:
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise FedtypesValueError(f"the bounds of `randint` must fit int64, found {value}")
    value = np.int64(value) if type(value) is int else as_array(value)
    if value.dtype.kind not in "iu":
        raise dtype_error("the bounds of `randint` must be integers", value.dtype)
    return broadcast(convert(value, np.int64), shape)


def _below(key: Array, shape: Shape, span: Array) -> Array:
    """Integers in `[0, span)`, as the highest 64 bits of `span` times a random fraction of 128 bits.

    The remainder of 64 bits would favour small numbers when the span is large.
    """
    upper, lower = _bits(key, (2, *shape))
    low_word = np.multiply(upper, span)
    carry = np.add(low_word, _high_word(lower, span)) < low_word
    return _high_word(upper, span) + convert(carry, np.uint64)


def _high_word(a: Array, b: Array) -> Array:
    """The highest 64 bits of the product of two uint64, by long multiplication of their halves."""
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xFFFFFFFF)) >> 32)


def categorical(key: Array, logits: Array, axis: int = -1, shape: Any = None) -> Array:
    """int32 classes, drawn with the probabilities `softmax(logits, axis)`. A logit of `-inf` is never drawn.

    The result has the shape of `logits` without `axis`, or else `shape`, to which that must broadcast.
    """
    logits = as_floats(logits)
    logits = np.moveaxis(logits, to_axis(axis, logits.ndim), -1)
    if dims_of(logits)[-1] == 0:
        raise shape_error("`categorical` needs at least one class")
    if shape is not None:
        logits = broadcast(logits, (*as_shape(shape), dims_of(logits)[-1]))
    logits = convert(logits, np.float64)
    largest = np.max(logits, axis=-1, keepdims=True)
    check(np.isfinite(largest), "`categorical` needs logits without NaN or inf, and one above -inf")
    # The Gumbel-max trick. The draws lie strictly between 0 and 1, so that the noise is finite.
    draws = (convert(convert(_bits(key, dims_of(logits)) >> 12, np.int64), np.float64) + 0.5) * 2.0**-52
    return convert(np.argmax(logits - largest - np.log(-np.log(draws)), axis=-1), np.int32)[()]


def permutation(key: Array, x: Array) -> Array:
    """The rows of `x` in random order, or for a size `x` the int32 numbers below it."""
    is_size = not dims_of(x)
    order = np.argsort(_bits(key, (as_dim(x),) if is_size else dims_of(x)[:1]), kind="stable")
    return convert(order, np.int32) if is_size else gather(x, order)


def epoch_order(key: np.ndarray, length: int, epoch: int) -> np.ndarray:
    """The order in which a shuffled dataset gives its elements. It is never traced."""
    # NumPy promises that this generator's raw stream never changes.
    bits = np.random.Philox(key=np.array([key, epoch], np.uint64)).random_raw(length)
    return np.argsort(bits, kind="stable")
