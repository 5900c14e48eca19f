"""Attention as users call it: operands are promoted and broadcast for the op."""

import math
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.graph.dims import Shape
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.functions import as_array, as_floats
from fedtypes.core.tensor.operands import apply, dims_of, dtype_error, shape_error
from fedtypes.core.tensor.primitives.attention import ATTENTION
from fedtypes.core.tensor.primitives.layout import broadcast, ensure_shape, reshape, surely_differ
from fedtypes.core.tensor.promotion import common_dtype, common_shape, common_size, convert


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
) -> Array:
    """`softmax(scale * query @ key.mT + mask) @ value`, as PyTorch's `scaled_dot_product_attention`.

    Args:
        query: `[..., heads, queries, depth]`. The axes before the last two broadcast.
        key: `[..., heads, keys, depth]`.
        value: `[..., heads, keys, width]`.
        mask: It broadcasts to `[..., heads, queries, keys]`. Booleans are true where a query may attend to a
            key, and floats are added to the scores. A query that may attend to nothing gives zeros.
        is_causal: Query `i` attends to no key after key `i`, whatever the mask allows.
        scale: By default `1 / sqrt(depth)`.
    """
    operands = [as_floats(x) for x in (query, key, value)]
    q, k, v = map(dims_of, operands)
    if min(map(len, (q, k, v))) < 2 or surely_differ(q[-1], k[-1]) or surely_differ(k[-2], v[-2]):
        message = "attention takes [..., queries, depth], [..., keys, depth] and [..., keys, width]"
        raise shape_error(message, q, k, v)
    dtype, batch = common_dtype(*operands), common_shape(q[:-2], k[:-2], v[:-2])
    depth, keys = common_size([q[-1], k[-1]]), common_size([k[-2], v[-2]])
    matrices = (q[-2], depth), (keys, depth), (keys, v[-1])
    query, key, value = (
        broadcast(ensure_shape(convert(x, dtype), (*dims_of(x)[:-2], *matrix)), (*batch, *matrix))
        for x, matrix in zip(operands, matrices)
    )
    masks = [] if mask is None else [_fitted(as_array(mask), (*batch, q[-2], keys), dtype)]
    factor: Any = scale
    if scale is None:
        factor = (
            1 / math.sqrt(depth or 1) if isinstance(depth, int) else np.maximum(query.shape[-1], 1) ** -0.5
        )
    if isinstance(factor, TracedArray):
        query, factor = query * convert(factor, dtype), 1.0
    if np.ndim(factor) or np.result_type(np.asarray(factor)).kind not in "iuf" or not math.isfinite(factor):
        raise FedtypesValueError(f"scale must be a finite number, found {scale!r}")
    return apply(ATTENTION, query, key, value, *masks, is_causal=bool(is_causal), scale=float(factor))


def _fitted(mask: Array, scores: Shape, dtype: np.dtype[Any]) -> Array:
    """`mask` with the rank of the scores."""
    if mask.dtype.kind not in "bf":
        hint = "write `mask != 0` if 1 marks the keys to attend to"
        raise dtype_error("a mask is boolean, or floats to add to the scores", mask.dtype, hint=hint)
    own = (1,) * (len(scores) - mask.ndim) + dims_of(mask)
    if len(own) > len(scores) or any(a != 1 and surely_differ(a, b) for a, b in zip(own, scores)):
        raise shape_error("the mask does not broadcast to [..., queries, keys]", dims_of(mask), scores)
    mask = ensure_shape(reshape(mask, own), tuple(1 if a == 1 else b for a, b in zip(own, scores)))
    return mask if mask.dtype == bool else convert(mask, dtype)
