"""Sums over the integers of a bounded range, as secure aggregation needs them."""

import functools
import math
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.aggregators.factory import (
    Aggregator,
    UnweightedAggregationFactory,
    check_unweighted,
    to_value_type,
)
from fedtypes.algorithms.aggregators.means import SumFactory
from fedtypes.algorithms.placement import measured, member_type
from fedtypes.core.checks import check_number, integer_in
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError

_LEVELS = 2**32 - 1


@attrs.frozen
class SecureSumFactory(UnweightedAggregationFactory):
    """A sum through `federated_secure_sum`, which is simulated in the clear.

    Each entry is clipped to the thresholds; the lower is the negated upper unless it is given. Floats are
    then rounded to one of 2³² levels. NaN raises. The measurements are the two thresholds, and the number
    of clients that had an entry beyond each.
    """

    upper_bound_threshold: float
    lower_bound_threshold: float | None = None

    def __attrs_post_init__(self) -> None:
        if self.lower_bound_threshold is None:
            check_number("upper_bound_threshold", self.upper_bound_threshold, "(0, inf)")
        else:
            check_number("lower_bound_threshold", self.lower_bound_threshold)
            check_number("upper_bound_threshold", self.upper_bound_threshold, f"({self._lower}, inf)")

    @property
    def _lower(self) -> float:
        return (
            -self.upper_bound_threshold if self.lower_bound_threshold is None else self.lower_bound_threshold
        )

    def _grid(self, dtype: np.dtype[Any]) -> tuple[float, int, int]:
        """The levels in one unit, and the lowest and the highest level."""
        low, high = float(self._lower), float(self.upper_bound_threshold)
        if dtype.kind == "f":
            scale = _LEVELS / (high - low)
            return scale, round(scale * low), round(scale * high)
        if high - low > _LEVELS:
            raise FedtypesValueError(
                f"the thresholds of integers must be less than 2**32 apart, found {self}"
            )
        return 1.0, int(np.ceil(low)), int(np.floor(high))

    def _rounding_norm(self, value_type: ft.Type) -> float:
        """The most by which rounding moves a value of floats, in the L2 norm."""
        entries = sum(math.prod(leaf.shape) for leaf in ft.tree_leaves(value_type))
        return math.sqrt(entries) / (2 * self._grid(np.dtype(np.float32))[0])

    def create(self, value_type: Any) -> ft.AggregationProcess:
        value_type = to_value_type(value_type, "iuf")

        def to_level(x: Any) -> Any:
            scale, lowest, highest = self._grid(x.dtype)
            level = np.clip(np.round(x.astype(np.float64) * scale), lowest, highest) - lowest
            ft.ops.check(~np.isnan(level), "a secure sum got NaN, which is outside any bounds")
            return level.astype(np.int64)

        def encode(value: Any) -> Any:
            def any_entry(compare: Any, threshold: float) -> Any:
                found = (np.any(compare(x, float(threshold))) for x in ft.tree_leaves(value))
                return functools.reduce(np.logical_or, found, np.False_).astype(np.int32)

            above, below = any_entry(np.greater, self.upper_bound_threshold), any_entry(np.less, self._lower)
            return ft.tree_map(to_level, value), (np.int32(1), above, below)

        def decode(levels: Any, clients: Any) -> Any:
            def leaf(type_: Any, total: Any) -> Any:
                scale, lowest, _ = self._grid(type_.dtype)
                if type_.dtype.kind == "f":
                    return ((total + clients * float(lowest)) / scale).astype(type_.dtype)
                total = total + clients.astype(np.int64) * lowest
                ft.ops.check(total.astype(type_.dtype) == total, f"the secure sum overflows {type_.dtype}")
                return total.astype(type_.dtype)

            return ft.tree_map(leaf, value_type, levels)

        def next_fn(state: Any, value: Any) -> Any:
            levels, flags = ft.federated_map(encode, value)
            # Rounding the two thresholds may put them one more level apart.
            total = ft.federated_secure_sum(levels, np.int64(_LEVELS + 1))
            clients, above, below = ft.federated_secure_sum(flags, 1)
            measurements = {
                "secure_upper_clipped_count": above,
                "secure_lower_clipped_count": below,
                "secure_upper_threshold": np.float32(self.upper_bound_threshold),
                "secure_lower_threshold": np.float32(self._lower),
            }
            return measured(state, ft.federated_map(decode, (total, clients)), measurements)

        return Aggregator(tuple, next_fn, value_type)


def is_secure(process: ft.AggregationProcess) -> bool:
    """Whether all that it sends to the server goes through secure sums."""
    return {flow.is_secure for flow in ft.analyze_flow(process.next)} == {True}


def count_true(flags: Any, *, secure: bool) -> Any:
    """The sum of an int32 that is 0 or 1 at each client. It is exact either way."""
    return ft.federated_secure_sum(flags, 1) if secure else ft.federated_sum(flags)


def sum_once(factory: Any, name: str, value: Any) -> Any:
    """The output of `factory`'s aggregator on `value`, for a caller that has no state to keep for it."""
    process = factory.create(value.type_signature.member)
    if not structs.is_empty(member_type(process.initialize.type_signature.result)):
        raise FedtypesTypeError(f"`{name}` must keep no state, as `SecureSumFactory` does, found {factory!r}")
    return process.next(process.initialize(), value)


def to_exact_sum(factory: Any) -> Any:
    """`factory`, or the plain sum for None. It must be one that never makes a client's value larger."""
    factory = SumFactory() if factory is None else factory
    check_unweighted("sum_factory", factory)
    is_centred = type(factory) is SecureSumFactory and factory._lower <= 0 <= factory.upper_bound_threshold
    if not (is_centred or type(factory) is SumFactory):
        message = f"`sum_factory` must keep the bound on each client's value, and {factory!r} may not"
        hint = "use `SumFactory()`, or a `SecureSumFactory` whose thresholds lie around 0"
        raise FedtypesValueError(message, Code.PRIVACY, hint=hint)
    return factory


@attrs.frozen
class ModularClippingSumFactory(UnweightedAggregationFactory):
    """Wraps int32 entries into `[lower, upper)`, sums them by `inner`, and wraps the sum again."""

    lower: int = attrs.field(validator=integer_in(-(2**31), 2**31 - 1))
    upper: int = attrs.field(validator=integer_in(-(2**31), 2**31))
    inner: Any = attrs.field(factory=SumFactory)

    def __attrs_post_init__(self) -> None:
        check_unweighted("inner", self.inner)
        if self.lower >= self.upper:
            raise FedtypesValueError(f"`lower` must be below `upper`, found {self.lower} and {self.upper}")

    def create(self, value_type: Any) -> ft.AggregationProcess:
        value_type = to_value_type(value_type, "i")
        if any(leaf.dtype != np.int32 for leaf in ft.tree_leaves(value_type)):
            raise FedtypesTypeError(f"a modular clipping sum needs int32, found {value_type}", Code.DTYPE)
        inner = self.inner.create(value_type)
        lower, width = int(self.lower), int(self.upper) - int(self.lower)

        def wrap(value: Any) -> Any:
            return ft.tree_map(
                lambda x: ((x.astype(np.int64) - lower) % width + lower).astype(np.int32), value
            )

        def add(a: Any, b: Any) -> Any:
            return wrap(ft.tree_map(lambda x, y: x.astype(np.int64) + y, a, b))

        def next_fn(state: Any, value: Any) -> Any:
            wrapped, measurements = ft.federated_map(wrap, value), ()
            if self.inner == SumFactory():  # It would overflow int32, unless each partial sum wraps.
                total = ft.federated_aggregate(wrapped, trees.zeros_like(value_type), add, add, lambda x: x)
            else:
                state, total, measurements = inner.next(state, wrapped)
            return measured(state, ft.federated_map(wrap, total), {"agg_process": measurements})

        return Aggregator(inner.initialize, next_fn, value_type)
