"""Made-up inputs and weights, on which a model of another framework is tried."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.types.leaves import map_type, replace_leaves, tensor_types
from fedtypes.learning.weights import ModelWeights

# The ranges of large inputs, widest first. Tokens meet a vocabulary of unknown size.
_FLOAT_RANGES = ((-50, 50), (0, 50), (0, 1))
_INTEGER_RANGES = ((-(2**16), 2**16), (0, 2**14), (0, 255), (0, 15), (0, 4))


def made_up(type_: ft.Type) -> Any:
    """Arrays of a type whose sizes are known. Integers are 0 or 1, which any vocabulary has."""
    rng = np.random.default_rng(0)

    def draw(leaf: Any) -> np.ndarray:
        values = rng.uniform(-1, 1, leaf.shape)
        return np.asarray(values if leaf.dtype.kind == "f" else values > -0.5, leaf.dtype)

    return map_type(draw, type_)


def sized(type_: ft.Type, rows: int, length: Callable[[int], int]) -> ft.Type:
    """The type in which an unknown size is `rows` on the first axis, and `length(axis)` on another."""

    def known(leaf: Any) -> ft.Type:
        sizes = [(length(axis) if axis else rows) if n is None else n for axis, n in enumerate(leaf.shape)]
        return ft.TensorType(leaf.dtype, sizes)

    return replace_leaves(known, type_)


def first_row(x: Any, x_type: ft.Type) -> Any:
    """A batch of the first row of `x`. An array whose first size is known has no rows, and stays whole."""
    batched = [(leaf.shape or (0,))[0] is None for leaf in tensor_types(x_type)]
    return tree_like(x, (leaf[:1] if is_open else leaf for leaf, is_open in zip(ft.tree_leaves(x), batched)))


def large_values(like: np.ndarray) -> Iterator[np.ndarray]:
    """Arrays of the same type, with values from ever smaller ranges."""
    rng = np.random.default_rng(0)
    if like.dtype.kind == "f":
        yield from (rng.uniform(*bounds, like.shape).astype(like.dtype) for bounds in _FLOAT_RANGES)
    elif like.dtype.kind in "iu":
        info = np.iinfo(like.dtype)
        for low, high in _INTEGER_RANGES:
            yield rng.integers(max(low, info.min), min(high, info.max), like.shape, like.dtype, endpoint=True)


def without_zeros(weights: ModelWeights) -> ModelWeights:
    """Puts noise into trainable arrays of zeros, such as LoRA's, which would hide all that they multiply."""
    rng = np.random.default_rng(0)

    def filled(array: np.ndarray) -> np.ndarray:
        return array if array.any() else np.asarray(rng.uniform(-0.02, 0.02, array.shape), array.dtype)

    return ModelWeights(ft.tree_map(filled, weights.trainable), weights.non_trainable)


def jittered(struct: Any, amount: float) -> Any:
    """The same arrays, with each float changed at random by about `amount` of its value."""
    rng = np.random.default_rng(0)

    def change(array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "f":
            return array
        return np.asarray(array * (1 + amount * rng.standard_normal(array.shape, np.float32)), array.dtype)

    return ft.tree_map(change, struct)
