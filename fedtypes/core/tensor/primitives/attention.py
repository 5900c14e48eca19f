"""Scaled dot-product attention, and its gradient.

The operands are a query `[batch..., queries, depth]`, a key `[batch..., keys, depth]`, a value
`[batch..., keys, width]` and perhaps a mask. That has the rank of the scores, `[batch..., queries, keys]`,
and size 1 along the axes that share it. It is boolean, and true where attention is allowed, or is added to
the scores. Each op's meaning is written once, for ordinary arrays and for traced ones.
"""

from typing import Any

import numpy as np

from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import apply, dims_of, dtype_error, ranked, same_dtype, shape_error
from fedtypes.core.tensor.primitives.layout import all_mapped, iota
from fedtypes.core.tensor.primitives.softmax import largest, softmax_gradient


def _attention_type(
    query: Shaped, key: Shaped, value: Shaped, mask: Shaped | None = None, *, is_causal: bool, scale: float
) -> Shaped:
    q, k, v = map(ranked, (query, key, value))
    if min(map(len, (q, k, v))) < 2 or q[:-2] != k[:-2] or q[-1] != k[-1] or k[:-1] != v[:-1]:
        raise shape_error("the query, key and value do not fit", q, k, v)
    dtype = same_dtype("attention", [query, key, value])
    if dtype.kind != "f":
        raise dtype_error("attention needs floats", query)
    if mask is not None:
        scores = (*q[:-1], k[-2])
        if len(ranked(mask)) != len(scores) or any(a not in (1, b) for a, b in zip(mask.shape, scores)):
            raise shape_error("the mask does not broadcast to the scores", mask.shape, scores)
        if mask.dtype not in (np.dtype(bool), dtype):
            raise dtype_error("a mask is boolean, or has the dtype of the query", mask, query)
    return Shaped(dtype, (*q[:-1], v[-1]))


def _gradient_type(g: Shaped, *operands: Shaped, is_causal: bool, scale: float) -> list[Shaped]:
    result = _attention_type(*operands, is_causal=is_causal, scale=scale)
    if g != result:
        raise shape_error(f"a {g} is not the cotangent of a {result}")
    return [x for x in operands if x.dtype.kind == "f"]


def _positions(like: Array, count: Any) -> Array:
    return iota(count, np.int32) if isinstance(like, TracedArray) else np.arange(count)


def attention_probabilities(scaled_query: Array, key: Array, mask: Array, is_causal: bool) -> Array:
    """How much each query attends to each key."""
    scores = scaled_query @ key.mT
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if is_causal:
        queries, keys = (_positions(scores, count) for count in dims_of(scores)[-2:])
        scores = np.where(keys <= queries[:, None], scores, -np.inf)
    # A query that may attend to no key has only scores of -inf, and gets probabilities of 0.
    last = (scores.ndim - 1,)
    shift = largest(scores, last)
    exponentials = np.exp(scores - np.where(shift == -np.inf, 0, shift))
    total = np.sum(exponentials, last, keepdims=True)
    return exponentials * (1 / np.where(total == 0, 1, total))


def _attention(
    query: Array, key: Array, value: Array, mask: Array = None, *, is_causal: bool, scale: float
) -> Array:
    return attention_probabilities(query * scale, key, mask, is_causal) @ value


def _attention_gradient(
    g: Array, query: Array, key: Array, value: Array, mask: Array = None, *, is_causal: bool, scale: float
) -> list[Array]:
    # These are the very nodes of the forward pass, so that a compiler can compute them once.
    scaled = query * scale
    probabilities = attention_probabilities(scaled, key, mask, is_causal)
    of_scores = softmax_gradient(g @ value.mT, probabilities, (g.ndim - 1,))
    cotangents = [(of_scores @ key) * scale, of_scores.mT @ scaled, probabilities.mT @ g]
    if mask is None or mask.dtype == bool:
        return cotangents
    shared = tuple(axis for axis, size in enumerate(dims_of(mask)) if size != dims_of(of_scores)[axis])
    return [*cotangents, np.sum(of_scores, shared, keepdims=True) if shared else of_scores]


def _gradient(g: Array, out: Array, *operands: Array, **params: Any) -> list[Array]:
    cotangents = apply(ATTENTION_GRADIENT, g, *operands, **params)
    return [*cotangents, None][: len(operands)]


ATTENTION: Op = Op(
    "attention",
    _attention_type,
    _attention,
    _gradient,
    expand=_attention,
    batch=lambda mapped, *xs, **params: apply(ATTENTION, *all_mapped(mapped, xs), **params),
)
# From the result's cotangent and the operands, to the cotangents of those operands that are floats.
ATTENTION_GRADIENT: Op = Op(
    "attention_gradient",
    _gradient_type,
    _attention_gradient,
    multiple=True,
    expand=_attention_gradient,
    batch=lambda mapped, *xs, **params: apply(ATTENTION_GRADIENT, *all_mapped(mapped, xs), **params),
)
