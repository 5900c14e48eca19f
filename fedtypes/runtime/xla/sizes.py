"""Unknown sizes in programs whose shapes are fixed.

An axis of unknown size is padded at its end up to a bound, and its true size is data. Padding may hold
anything, NaN included, so whatever combines the elements of such an axis masks it first.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Call, Dim, Symbol

T = TypeVar("T")
Interval = tuple[int, int]


class Size(NamedTuple):
    """`value` is an int if it is known while compiling, and otherwise a traced int64 of at most `bound`."""

    bound: int
    value: Any

    @property
    def is_exact(self) -> bool:
        return isinstance(self.value, int)


Extent = tuple[Size, ...]  # The sizes of an array's axes.


def exact(size: int) -> Size:
    return Size(max(0, size), size)


def bounds_of(extent: Extent) -> tuple[int, ...]:
    return tuple(size.bound for size in extent)


def evaluate_size(dim: Dim, known: Mapping[Symbol, Size]) -> Size:
    """Equal polynomials get equal bounds, so arrays of one type have one padded shape."""
    if isinstance(dim, int):
        return exact(dim)
    low, high = _fold(dim, lambda symbol: _interval_of(known[symbol]), _call_interval, _sum_interval)
    if low == high:
        return exact(low)
    return Size(max(0, high), _fold(dim, lambda symbol: known[symbol].value, _call_value, _sum_value))


def _fold(
    dim: Dim,
    of_symbol: Callable[[Symbol], T],
    of_call: Callable[[str, T, T], T],
    of_terms: Callable[[list[tuple[int, list[T]]]], T],
) -> T:
    done: dict[Call, T] = {}

    def total(size: Dim) -> T:
        return of_terms(
            [
                (coefficient, [done[x] if isinstance(x, Call) else of_symbol(x) for x in monomial])
                for monomial, coefficient in dims.terms(size)
            ]
        )

    for call in dims.calls(dim):
        done[call] = of_call(call.function, total(call.left), total(call.right))
    return total(dim)


def _interval_of(size: Size) -> Interval:
    return (size.value, size.value) if size.is_exact else (0, size.bound)


def _sum_interval(terms: list[tuple[int, list[Interval]]]) -> Interval:
    low = high = 0
    for coefficient, factors in terms:
        product = (coefficient, coefficient)
        for factor in factors:
            corners = [a * b for a, b in itertools.product(product, factor)]
            product = (min(corners), max(corners))
        low, high = low + product[0], high + product[1]
    return low, high


def _call_interval(function: str, left: Interval, right: Interval) -> Interval:
    # A quotient is extreme at the ends of the divisor's interval, or next to zero.
    divisors = [*right, *(x for x in (-1, 0, 1) if right[0] < x < right[1])]
    corners: list[Any] = [dims.FUNCTIONS[function](a, b) for a in left for b in divisors]
    return min(corners), max(corners)


def _sum_value(terms: list[tuple[int, list[Any]]]) -> Any:
    if len(terms) == 1 and terms[0][0] == 1 and len(terms[0][1]) == 1:
        return terms[0][1][0]
    return sum(coefficient * math.prod(factors) for coefficient, factors in terms)


def _call_value(function: str, left: Any, right: Any) -> Any:
    if function == "floordiv":
        return jnp.where(right == 0, 0, jnp.floor_divide(left, right))
    return (jnp.minimum if function == "min" else jnp.maximum)(left, right)


def is_inside(extent: Extent, axes: Iterable[int] | None = None) -> Any:
    """True for each element that is no padding along `axes`, or None if there is no padding."""
    inside = None
    for axis in range(len(extent)) if axes is None else axes:
        if not extent[axis].is_exact:
            own = lax.broadcasted_iota(np.int64, (extent[axis].bound,), 0) < extent[axis].value
            own = lax.broadcast_in_dim(own, bounds_of(extent), (axis,))
            inside = own if inside is None else inside & own
    return inside


def masked(x: Any, extent: Extent, axes: Iterable[int] | None, fill: Any) -> Any:
    """`x` with `fill` as its padding along `axes`, or along all."""
    inside = is_inside(extent, axes)
    return x if inside is None else lax.select(inside, x, lax.full(x.shape, fill, x.dtype))


def fit(x: Any, shape: tuple[int, ...]) -> Any:
    """`x` with more or less padding."""
    if x.shape == shape:
        return x
    return lax.pad(x, np.zeros((), x.dtype), [(0, new - old, 0) for old, new in zip(x.shape, shape)])


def take(x: Any, index: Any, axis: int = 0) -> Any:
    """`np.take`, which gives any element for an index that is out of range."""
    if 0 in x.shape:
        return jnp.zeros((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]), x.dtype)
    return jnp.take(x, index, axis, mode="clip")
