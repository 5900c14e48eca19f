"""Reductions, running sums and orderings."""

import math
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast


def _axes(dim: Any) -> Any:
    """An empty list stands for all axes."""
    return (tuple(dim) or None) if isinstance(dim, list) else dim


def _reduction(function: Rule) -> Rule:
    return lambda x, dim=None, keepdim=False: function(x, _axes(dim) if x.ndim else None, keepdims=keepdim)


def _accumulation(function: Rule) -> Rule:
    """The operand takes the dtype of the result first."""
    return lambda x, *args, dtype: function(cast(x, dtype), *args)


def _with_index(find: Rule) -> Rule:
    """The gradient goes to the one element whose index is given, even at a tie."""

    def rule(x: Array, dim: int, keepdim: bool) -> list[Array]:
        index = find(x, dim, keepdims=True)
        is_chosen = np.moveaxis(ft.ops.one_hot(np.squeeze(index, dim), x.shape[dim], bool), -1, dim)
        value = np.sum(np.where(is_chosen, x, np.zeros((), x.dtype)), dim, keepdims=keepdim)
        return [value, index if keepdim else np.squeeze(index, dim)]

    return rule


def _spread(function: Rule) -> dict[str, Rule]:
    def corrected(x: Array, dim: Any, correction: Any = None, keepdim: bool = False) -> Array:
        return function(x, _axes(dim), ddof=1 if correction is None else correction, keepdims=keepdim)

    def with_mean(x: Array, dim: Any, correction: Any = None, keepdim: bool = False) -> list[Array]:
        return [corrected(x, dim, correction, keepdim), np.mean(x, _axes(dim), keepdims=keepdim)]

    name = function.__name__
    return {
        f"{name}_mean.correction": with_mean,
        f"{name}_mean.dim": lambda x, dim, unbiased, keepdim: with_mean(x, dim, int(unbiased), keepdim),
        f"{name}.correction": corrected,
        f"{name}.default": lambda x, unbiased: corrected(x, None, int(unbiased)),
        f"{name}.dim": lambda x, dim, unbiased, keepdim: corrected(x, dim, int(unbiased), keepdim),
    }


def _norm(x: Array, order: Any = None, dim: Any = None, keepdim: bool = False) -> Array:
    return np.linalg.vector_norm(x, axis=_axes(dim), keepdims=keepdim, ord=2 if order is None else order)


def _logsumexp(x: Array, dim: Any, keepdim: bool) -> Array:
    largest = ft.ops.stop_gradient(np.max(x, _axes(dim), keepdims=True))
    shift = np.where(np.abs(largest) == math.inf, 0, largest)
    total = np.log(np.sum(np.exp(x - shift), _axes(dim), keepdims=True)) + shift
    return total if keepdim else np.squeeze(total, _axes(dim))


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool = True) -> list[Array]:
    if descending:  # Reversed twice, so that equal elements keep their order.
        order = x.shape[dim] - 1 - np.flip(np.argsort(np.flip(x, dim), dim, kind="stable"), dim)
    else:
        order = np.argsort(x, dim, kind="stable")
    return [np.take_along_axis(x, order, dim), order]


def _topk(x: Array, k: int, dim: int, largest: bool, sorted: bool) -> list[Array]:
    return [np.take(part, ft.ops.arange(k), dim) for part in _sort(x, dim, largest)]


RULES: dict[str, Rule] = {
    **{name: _reduction(getattr(np, name)) for name in ("all", "any", "amax", "amin", "argmax", "argmin")},
    **{name: _accumulation(_reduction(getattr(np, name))) for name in ("mean", "prod", "sum")},
    **{name: _accumulation(getattr(np, name)) for name in ("cumprod", "cumsum")},
    **dict.fromkeys(("softmax", "_softmax"), _accumulation(lambda x, dim, *_: ft.ops.softmax(x, dim))),
    **dict.fromkeys(
        ("log_softmax", "_log_softmax"), _accumulation(lambda x, dim, *_: ft.ops.log_softmax(x, dim))
    ),
    **dict.fromkeys(("linalg_vector_norm", "norm"), _accumulation(_norm)),
    **_spread(np.std),
    **_spread(np.var),
    "argsort": lambda x, *args, **kwargs: _sort(x, *args, **kwargs)[1],
    "logsumexp": _accumulation(_logsumexp),
    "max.default": _reduction(np.max),
    "max.dim": _with_index(np.argmax),
    "min.default": _reduction(np.min),
    "min.dim": _with_index(np.argmin),
    "sort": _sort,
    "topk": _topk,
}
