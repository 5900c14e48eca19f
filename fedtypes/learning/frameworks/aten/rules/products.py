"""Matrix products and attention."""

import math
import operator
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule, scale_and_shift
from fedtypes.learning.frameworks.aten.rules.random import Draws, dropout


def linear(x: Array, weight: Array, bias: Array | None) -> Array:
    """PyTorch keeps a row of `weight` for each output."""
    return scale_and_shift(x @ weight.T, None, bias)


def _add_product(bias: Array, left: Array, right: Array, beta: Any = 1, alpha: Any = 1) -> Array:
    product = left @ right if alpha == 1 else alpha * (left @ right)
    return product if beta == 0 else product + (bias if beta == 1 else beta * bias)


def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    dropout_p: float,
    is_causal: bool,
    *,
    draws: Draws,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Array:
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if scale is not None and not isinstance(scale, int | float):
        query, scale = query * scale, 1.0
    if not dropout_p:
        return ft.ops.attention(query, key, value, mask, is_causal=is_causal, scale=scale)
    # Dropout acts on the attention weights, which `ft.ops.attention` keeps to itself.
    scores = query @ np.swapaxes(key, -1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = np.tril(ft.ops.ones(scores.shape[-2:], bool))
    if mask is None:
        return dropout(ft.ops.softmax(scores), dropout_p, True, draws=draws) @ value
    is_allowed = mask if mask.dtype == bool else mask > -math.inf
    attends = np.any(is_allowed, -1, keepdims=True)  # A query that may attend to nothing gives zeros.
    offsets = np.where(attends, np.where(is_allowed, 0.0 if mask.dtype == bool else mask, -math.inf), 0.0)
    weights = ft.ops.softmax(scores + offsets.astype(scores.dtype))
    return np.where(attends, dropout(weights, dropout_p, True, draws=draws) @ value, 0)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("bmm", "dot", "matmul", "mm", "mv"), operator.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "bilinear": lambda x, y, weight, bias: scale_and_shift(
        np.einsum("...i,oij,...j->...o", x, weight, y), None, bias
    ),
    "einsum": lambda equation, tensors, path=None: np.einsum(equation, *tensors),
    "linear": linear,
    "outer": np.outer,
    "scaled_dot_product_attention": _attention,
}
