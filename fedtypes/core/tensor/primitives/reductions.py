"""Primitives that work along axes."""

from typing import Any

import numpy as np

from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, dtype_error, ranked, shape_error, to_axes
from fedtypes.core.tensor.primitives.layout import broadcast


def identity_of(kind: str, dtype: np.dtype[Any]) -> Any:
    """The result of reducing nothing."""
    if kind in ("sum", "prod"):
        return dtype.type(kind == "prod")
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max)
    return dtype.type(kind == "min" if dtype.kind == "b" else -np.inf if kind == "max" else np.inf)


REDUCING_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _reduce_type(x: Shaped, *, kind: str, axes: tuple[int, ...]) -> Shaped:
    if x.dtype.kind not in ("iufb" if kind in ("max", "min") else "iuf") or kind not in REDUCING_UFUNCS:
        raise dtype_error(f"cannot take the {kind}", x)
    if to_axes(axes, len(ranked(x))) != tuple(sorted(axes)):
        raise shape_error(f"the axes {list(axes)} must be in order")
    return Shaped(x.dtype, tuple(1 if axis in axes else size for axis, size in enumerate(x.shape)))


def _reduce(x: np.ndarray, *, kind: str, axes: tuple[int, ...]) -> Any:
    return REDUCING_UFUNCS[kind].reduce(x, axes, x.dtype, keepdims=True, initial=identity_of(kind, x.dtype))


def _product_gradient(g: Array, x: Array, axes: tuple[int, ...]) -> Array:
    """`g` times the product of each element's others, without dividing by a zero.

    A lone zero among them stays a factor, for the sake of the second derivative. Two have no slope.
    """
    is_zero = x == 0
    safe, zeros = np.where(is_zero, 1, x), np.where(is_zero, x, 0)
    product = g * np.prod(safe, axes, keepdims=True) / safe
    other_zeros = np.sum(is_zero, axes, keepdims=True) - is_zero
    lone_zero = np.sum(zeros, axes, keepdims=True) - zeros
    slope = np.where((other_zeros == 1) & np.isfinite(product), product, 0)
    return np.where(other_zeros == 0, product, slope * lone_zero)


def _reduce_gradient(g: Array, out: Array, x: Array, *, kind: str, axes: tuple[int, ...]) -> list[Array]:
    if kind == "sum":
        return [broadcast(g, x.dims)]
    if kind == "prod":
        return [_product_gradient(g, x, axes)]
    ties = (x == out).astype(x.dtype)
    return [ties * (g / np.sum(ties, axes, keepdims=True))]


def after_mapped_axis(axes: tuple[int, ...]) -> tuple[int, ...]:
    """Where the axes of a row are, once `vmap` has put its own first."""
    return tuple(axis + 1 for axis in axes)


# The reduced axes stay, with size 1.
REDUCE: Op = Op(
    "reduce",
    _reduce_type,
    _reduce,
    _reduce_gradient,
    batch=lambda mapped, x, *, kind, axes: apply(REDUCE, x, kind=kind, axes=after_mapped_axis(axes)),
)


def _along_last_axis(x: Shaped, kinds: str, dtype: Any) -> Shaped:
    if not ranked(x):
        raise shape_error("this needs an axis", x.shape)
    if x.dtype.kind not in kinds:
        raise dtype_error("expected numbers", x)
    return Shaped(np.dtype(dtype), x.shape)


CUMSUM: Op = Op(
    "cumsum",
    lambda x: _along_last_axis(x, "iuf", x.dtype),
    lambda x: np.cumsum(x, -1, x.dtype),
    lambda g, out, x: [np.cumsum(g[..., ::-1], -1)[..., ::-1]],
    batch=lambda mapped, x: apply(CUMSUM, x),
)
ARGSORT: Op = Op(
    "argsort",
    lambda x: _along_last_axis(x, "iufbU", np.int64),
    lambda x: np.argsort(x, -1, kind="stable").astype(np.int64, copy=False),
    batch=lambda mapped, x: apply(ARGSORT, x),
)
