"""Operators that arrange, split, join and pad."""

import itertools
import math
from typing import Any

import numpy as np

from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import to_axis
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast, is_one
from fedtypes.learning.frameworks.aten.rules.indexing import narrow

_PAD_MODES = {"circular": "wrap", "reflect": "reflect", "replicate": "edge"}


def _flatten(x: Array, start_dim: int, end_dim: int) -> Array:
    start, stop = to_axis(start_dim, max(x.ndim, 1)), to_axis(end_dim, max(x.ndim, 1)) + 1
    return x.reshape([*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]])


def _unflatten(x: Array, dim: int, sizes: list[Any]) -> Array:
    axis = to_axis(dim, x.ndim)
    return _reshape(x, [*x.shape[:axis], *sizes, *x.shape[axis + 1 :]])


def _reshape(x: Array, shape: list[Any]) -> Array:
    return np.reshape(x, tuple(shape))


def _squeeze(x: Array, dim: Any = None) -> Array:
    # An unknown size stays, whereas PyTorch would drop the batch axis of a single row.
    axes = range(x.ndim) if dim is None or not x.ndim else dim if isinstance(dim, list) else [dim]
    return np.squeeze(x, tuple(axis for axis in axes if is_one(x.shape[axis])))


def _expand(x: Array, sizes: list[Any], implicit: bool = False) -> Array:
    old = [1] * (len(sizes) - x.ndim) + list(x.shape)
    return np.broadcast_to(x, [was if isinstance(n, int) and n == -1 else n for was, n in zip(old, sizes)])


def _repeat_interleave(x: Array, repeats: int, dim: int | None, output_size: Any = None) -> Array:
    return np.repeat(x, repeats, dim)


def _split(x: Array, sizes: Any, dim: int) -> list[Array]:
    if not isinstance(sizes, list):
        count, rest = divmod(x.shape[dim], sizes)
        sizes = [sizes] * count + [rest] * (rest > 0)
    return [narrow(x, dim, start, size) for start, size in zip(itertools.accumulate([0, *sizes]), sizes)]


def _cat(tensors: list[Array], dim: int, *, dtype: Any) -> Array:
    # PyTorch skips a tensor of the shape [0], whatever the rank of the others.
    kept = [x for x in tensors if not (x.ndim == 1 and isinstance(x.shape[0], int) and x.shape[0] == 0)]
    parts = [cast(x, dtype) for x in kept or tensors]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, dim)


def _pad(x: Array, amounts: list[Any], mode: str = "constant", value: Any = None) -> Array:
    """The amounts come in pairs from the last axis backwards, and a negative one cuts."""
    pairs = [(0, 0)] * (x.ndim - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2]))[::-1]
    widths = [[max(n, 0) if isinstance(n, int) else np.maximum(n, 0) for n in pair] for pair in pairs]
    if any(not isinstance(n, int) or n for pair in widths for n in pair):
        options = {"constant_values": value or 0} if mode == "constant" else {"mode": _PAD_MODES[mode]}
        x = np.pad(x, widths, **options)
    for axis, ((before, after), (added_before, added_after)) in enumerate(zip(pairs, widths)):
        cut_before, cut_after = added_before - before, added_after - after
        x = narrow(x, axis, cut_before, x.shape[axis] - cut_before - cut_after)
    return x


RULES: dict[str, Rule] = {
    **dict.fromkeys(("_unsafe_view", "reshape", "view.default"), _reshape),
    **dict.fromkeys(("reshape_as", "view_as"), lambda x, other: _reshape(x, other.shape)),
    **dict.fromkeys(("broadcast_to", "expand"), _expand),
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("moveaxis", "movedim"), np.moveaxis),
    **dict.fromkeys(("numpy_T", "t"), np.transpose),
    **dict.fromkeys(("repeat", "tile"), np.tile),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), _split),
    **dict.fromkeys(("chunk", "unsafe_chunk"), lambda x, n, dim: _split(x, -(-x.shape[dim] // n), dim)),
    **dict.fromkeys(("swapaxes", "swapdims", "transpose"), np.swapaxes),
    "constant_pad_nd": lambda x, amounts, value: _pad(x, amounts, "constant", value),
    "diagonal": np.diagonal,
    "expand_as": lambda x, other: _expand(x, other.shape),
    "flatten": _flatten,
    "flip": lambda x, dims: np.flip(x, tuple(dims)),
    "mT": lambda x: np.swapaxes(x, -1, -2),
    "pad": _pad,
    "permute": np.transpose,
    "repeat_interleave.self_int": _repeat_interleave,
    "roll": lambda x, shifts, dims: np.roll(x, tuple(shifts), tuple(dims)) if dims else np.roll(x, shifts[0]),
    "squeeze": _squeeze,
    "stack": lambda tensors, dim, *, dtype: np.stack([cast(x, dtype) for x in tensors], dim),
    "tril": np.tril,
    "triu": np.triu,
    "unbind": lambda x, dim: list(np.moveaxis(x, dim, 0)),
    "unflatten": _unflatten,
    "unsqueeze": np.expand_dims,
}
