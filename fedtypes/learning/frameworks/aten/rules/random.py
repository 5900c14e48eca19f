"""Dropout and other random draws."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule, require_defaults

# What every uniform and every normal draw gives in a trial, here and in PyTorch. A Bernoulli draw gives 1.
FIXED_UNIFORM, FIXED_NORMAL = 0.71875, 0.40625


class Draws:
    """The random numbers of one forward pass. Without a key they are the fixed values of a trial."""

    def __init__(self, key: Array | None) -> None:
        self._key, self._count = key, 0

    def _next_key(self) -> Array:
        self._count += 1
        return ft.ops.random.fold_in(self._key, self._count)

    def bernoulli(self, shape: Any, p: Array) -> Array:
        if self._key is None:
            return ft.ops.ones(shape, bool)
        return ft.ops.random.bernoulli(self._next_key(), p, shape)

    def uniform(self, shape: Any, dtype: Any) -> Array:
        if self._key is None:
            return ft.ops.full(shape, FIXED_UNIFORM, dtype)
        return ft.ops.random.uniform(self._next_key(), shape, dtype)

    def normal(self, shape: Any, dtype: Any) -> Array:
        if self._key is None:
            return ft.ops.full(shape, FIXED_NORMAL, dtype)
        return ft.ops.random.normal(self._next_key(), shape, dtype)


def dropout(x: Array, p: float, train: bool, shape: Any = None, *, draws: Draws) -> Array:
    """Zeroes elements with probability `p`, by a mask of `shape`, and scales the others to keep the mean."""
    if not train or p == 0:
        return x
    if p == 1:
        return x * 0
    return np.where(draws.bernoulli(x.shape if shape is None else shape, 1 - p), x * (1 / (1 - p)), 0)


def _channel_dropout(x: Array, p: float, train: bool, *, draws: Draws) -> Array:
    return dropout(x, p, train, (*x.shape[:2], *[1] * (x.ndim - 2)), draws=draws)


def _bernoulli(x: Array, p: Array = None, *, draws: Draws, generator: Any = None) -> Array:
    require_defaults(generator=(generator, None))
    return draws.bernoulli(x.shape, x if p is None else p)


def _uniform(x: Array, low: float = 0, high: float = 1, *, draws: Draws, dtype: Any) -> Array:
    return low + (high - low) * draws.uniform(x.shape, dtype)


def _normal(x: Array, mean: float = 0, std: float = 1, *, draws: Draws, dtype: Any) -> Array:
    return mean + std * draws.normal(x.shape, dtype)


RULES: dict[str, Rule] = {
    "bernoulli": _bernoulli,
    "dropout": dropout,
    "feature_dropout": _channel_dropout,
    "normal.default": _normal,
    "rand": lambda shape, *, draws, dtype: draws.uniform(shape, dtype),
    "rand_like": _uniform,
    "randn": lambda shape, *, draws, dtype: draws.normal(shape, dtype),
    "randn_like": _normal,
    "uniform": _uniform,
}
