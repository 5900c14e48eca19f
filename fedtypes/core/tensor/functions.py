"""What models need and NumPy lacks. Each works on traced and on ordinary arrays."""

from typing import Any

import numpy as np

from fedtypes.core.containers import tree_leaves, tree_like, tree_map
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.tensor.array import Array, as_dim
from fedtypes.core.tensor.numpy_api.indexing import scatter
from fedtypes.core.tensor.operands import apply, dims_of, operand, shape_error, to_axis
from fedtypes.core.tensor.primitives.effects import DEBUG_PRINT
from fedtypes.core.tensor.primitives.elementwise import SIGMOID, STOP_GRADIENT
from fedtypes.core.tensor.primitives.gathers import GATHER, check_index
from fedtypes.core.tensor.primitives.layout import iota
from fedtypes.core.tensor.promotion import convert, strong


def _floats(x: Array) -> Array:
    x = operand(strong(x))
    return x if x.dtype.kind == "f" else convert(x, np.result_type(x.dtype, np.float32))


def relu(x: Array) -> Array:
    """`max(x, 0)`, whose gradient at 0 is 0."""
    return np.maximum(x, 0)


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`, without overflow."""
    return apply(SIGMOID, _floats(x))


def stop_gradient(x: Any) -> Any:
    """The same array or struct, through which no gradient flows."""
    return tree_map(lambda leaf: apply(STOP_GRADIENT, strong(leaf)), x)


def _shifted(x: Array, axis: Any) -> Array:
    x = _floats(x)
    return x - stop_gradient(np.max(x, axis, keepdims=True))


def softmax(x: Array, axis: Any = -1) -> Array:
    """Probabilities from logits."""
    exponentials = np.exp(_shifted(x, axis))
    return exponentials / np.sum(exponentials, axis, keepdims=True)


def log_softmax(x: Array, axis: Any = -1) -> Array:
    """Log-probabilities from logits."""
    shifted = _shifted(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def one_hot(indices: Array, depth: int, dtype: Any = np.float32) -> Array:
    """Adds a last axis of `depth` that is 1 at each index. An index outside `[0, depth)` raises."""
    checked = convert(check_index(indices, as_dim(depth)), np.int32)
    return convert(checked[..., None] == iota(as_dim(depth), np.int32), dtype)


def divide_no_nan(x: Array, y: Array) -> Array:
    """`x / y`, or 0 where `y` is 0. The gradient is 0 there too."""
    if type(y) in (int, float):
        return np.where(y == 0, 0, np.divide(strong(x), y or 1))
    return np.where(y == 0, 0, x / np.where(y == 0, 1, y))


def gather(x: Array, indices: Array, axis: int = 0) -> Array:
    """As `np.take`, except that a negative index raises, as any index out of range does."""
    shape, added = dims_of(x), len(dims_of(indices))
    axis = to_axis(axis, len(shape))
    picked = apply(GATHER, np.moveaxis(x, axis, 0), check_index(indices, shape[axis]))
    return np.moveaxis(picked, list(range(added)), list(range(axis, axis + added)))


def scatter_add(x: Array, indices: Array, updates: Array) -> Array:
    """A copy of `x` with each row of `updates` added to the row at its index. Repeats add up."""
    if not dims_of(x):
        raise shape_error("a scalar cannot be indexed")
    return scatter(x, check_index(indices, dims_of(x)[0]), updates, add=True)


def index_update(x: Array, index: Any, value: Array) -> Array:
    """A copy of `x` after `x[index] = value`. Write slices as `np.s_[:, 0]`."""
    return scatter(x, index, value, add=False)


def debug_print(*values: Any) -> None:
    """Prints values when the computation runs, after the position of the client that holds them.

    The first may be a text with a `{}` for each of the others.
    """

    class Hole:
        def __repr__(self) -> str:
            return "\0"

    def template(value: Any) -> str:
        text = value if isinstance(value, str) else repr(tree_like(value, iter(Hole, None)))
        return text.replace("{", "{{").replace("}", "}}").replace("\0", "{}")

    arrays = [leaf for value in values if not isinstance(value, str) for leaf in tree_leaves(value)]
    is_format = bool(arrays) and isinstance(values[0], str) and "{" in values[0]
    text = values[0] if is_format else " ".join(map(template, values))
    try:
        text.format(*[np.zeros((1,) * len(dims_of(x)), operand(x).dtype) for x in arrays])
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise FedtypesValueError(f"{text!r} cannot format these {len(arrays)} values: {error}") from None
    apply(DEBUG_PRINT, *arrays, template=text)
