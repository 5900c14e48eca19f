"""Operators that make a tensor from sizes and numbers, and Python's arithmetic on those."""

import operator
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule, cast


def _full(size: list[Any], value: Array, *, dtype: Any) -> Array:
    return ft.ops.full(size, value, dtype)


def _filled_with(value: int, name: str) -> dict[str, Rule]:
    return {
        name: lambda size, *, dtype: _full(size, value, dtype=dtype),
        f"new_{name}": lambda x, size, *, dtype: _full(size, value, dtype=dtype),
        f"{name}_like": lambda x, *, dtype: _full(x.shape, value, dtype=dtype),
    }


def _full_like(x: Array, value: Array, *, dtype: Any) -> Array:
    return _full(x.shape, value, dtype=dtype)


def _arange(start: Any, stop: Any = None, step: Any = 1, *, dtype: Any) -> Array:
    return ft.ops.arange(start, stop, step, dtype)


def _eye(rows: Any, columns: Any = None) -> Array:
    return ft.ops.arange(rows)[:, None] == ft.ops.arange(rows if columns is None else columns)


_ON_NUMBERS: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_")},
    "getitem": operator.getitem,
    "neg": operator.neg,
    "sym_float": lambda n: n * 1.0,
    "sym_max": np.maximum,
    "sym_min": np.minimum,
    "sym_not": np.logical_not,
    "sym_sum": sum,
    "_sym_sqrt": lambda n: n**0.5,
}

RULES: dict[str, Rule] = {
    **{f"python.{name}": rule for name, rule in _ON_NUMBERS.items()},
    **_filled_with(0, "empty"),
    **_filled_with(0, "zeros"),
    **_filled_with(1, "ones"),
    "arange": _arange,
    "copy": lambda x, source, *, dtype: np.broadcast_to(cast(source, dtype), x.shape),
    "eye": _eye,
    "fill": _full_like,
    "full": _full,
    "full_like": _full_like,
    "linspace.default": lambda start, end, steps: np.linspace(start, end, steps),
    "new_full": lambda x, size, value, *, dtype: _full(size, value, dtype=dtype),
    "scalar_tensor": lambda value: value,
    "sym_numel": lambda x: x.size,
    "sym_size": lambda x, dim: x.shape[dim],
    "zero": lambda x: np.zeros_like(x),
}
