"""Clipping and zeroing: bounds on each client's norm. The bound comes from the state, so both stream."""

import math
from typing import Any, overload

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import (
    Aggregator,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    check_factory,
    is_weighted,
    to_value_type,
)
from fedtypes.algorithms.aggregators.quantile import to_bound_process
from fedtypes.algorithms.aggregators.secure import count_true, is_secure
from fedtypes.algorithms.placement import measured
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, mechanism_of
from fedtypes.core.checks import check_number
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError


@attrs.frozen
class _BoundingFactory:
    """Applies `limit(value, norm, bound) -> (value, was_beyond)` at each client, and then `inner`."""

    name: str
    count_name: str
    limit: Any = attrs.field(repr=False)
    bound: ft.EstimationProcess = attrs.field(repr=False)
    is_adaptive: bool
    norm_order: float
    inner: Any

    @property
    def is_weighted(self) -> bool:
        return is_weighted(self.inner)

    @property
    def mechanism(self) -> PrivacyMechanism | None:
        if (inner := mechanism_of(self.inner)) is None:
            return None
        flaw = f"the adaptive {self.name} norm is learnt from the clients outside the private mechanism"
        return inner.with_leaks((self.count_name,), (flaw,) if self.is_adaptive else ())

    def create(self, value_type: Any, weight_type: Any = None) -> ft.AggregationProcess:
        """A process that takes a weight if the inner one does."""
        value_type, norm_name = to_value_type(value_type), f"{self.name}_norm"
        if weight_type is not None and not self.is_weighted:
            raise FedtypesTypeError(f"{self.inner!r} takes no weight", Code.SIGNATURE)
        inner = self.inner.create(value_type, *[weight_type] * self.is_weighted)

        def limit(value: Any, bound: Any) -> Any:
            norm = trees.norm(value, self.norm_order)
            limited, was_beyond = self.limit(value, norm, bound)
            return limited, norm, was_beyond.astype(np.int32)

        def next_fn(state: Any, value: Any, weight: Any = None) -> Any:
            bound = self.bound.report(state[norm_name])
            limited, norm, was_beyond = ft.federated_map(limit, (value, ft.federated_broadcast(bound)))
            output = inner.next(state.inner_agg, limited, *[weight] * self.is_weighted)
            return measured(
                {norm_name: self.bound.next(state[norm_name], norm), "inner_agg": output.state},
                output.result,
                {
                    self.name: output.measurements,
                    norm_name: bound,
                    self.count_name: count_true(was_beyond, secure=is_secure(inner)),
                },
            )

        def first_state() -> Any:
            return {norm_name: self.bound.initialize(), "inner_agg": inner.initialize()}

        return Aggregator(first_state, next_fn, value_type, weight_type, self.mechanism)


class _WeightedBounding(_BoundingFactory, WeightedAggregationFactory):
    pass


class _UnweightedBounding(_BoundingFactory, UnweightedAggregationFactory):
    pass


def _bounding(name: str, count_name: str, limit: Any, bound: Any, norm_order: float, inner: Any) -> Any:
    check_factory("inner", inner)
    process = to_bound_process(f"{name}_norm", bound)
    kind = _WeightedBounding if is_weighted(inner) else _UnweightedBounding
    return kind(name, count_name, limit, process, process is bound, norm_order, inner)


def _clip(value: Any, norm: Any, bound: Any) -> Any:
    return ft.ops.clip_by_global_norm(value, bound, norm)[0], norm > bound


def _zero(value: Any, norm: Any, bound: Any) -> Any:
    return trees.zero_unless(norm <= bound, value), ~(norm <= bound)


@overload
def clipping_factory(
    clipping_norm: float | ft.EstimationProcess, inner: WeightedAggregationFactory
) -> WeightedAggregationFactory: ...
@overload
def clipping_factory(
    clipping_norm: float | ft.EstimationProcess, inner: UnweightedAggregationFactory
) -> UnweightedAggregationFactory: ...
@overload
def clipping_factory(clipping_norm: float | ft.EstimationProcess, inner: object) -> Any: ...
def clipping_factory(clipping_norm: float | ft.EstimationProcess, inner: Any) -> Any:
    """Scales each client's value down to an L2 norm of at most `clipping_norm`, then aggregates by `inner`.

    The norm is a number, or a process such as `PrivateQuantileEstimationProcess` that adapts it.
    The measurements are `clipping` (the inner ones), `clipping_norm` and `clipped_count`, which is
    summed securely if `inner` is secure.
    """
    return _bounding("clipping", "clipped_count", _clip, clipping_norm, 2, inner)


@overload
def zeroing_factory(
    zeroing_norm: float | ft.EstimationProcess, inner: WeightedAggregationFactory, norm_order: float = ...
) -> WeightedAggregationFactory: ...
@overload
def zeroing_factory(
    zeroing_norm: float | ft.EstimationProcess, inner: UnweightedAggregationFactory, norm_order: float = ...
) -> UnweightedAggregationFactory: ...
@overload
def zeroing_factory(
    zeroing_norm: float | ft.EstimationProcess, inner: object, norm_order: float = ...
) -> Any: ...
def zeroing_factory(
    zeroing_norm: float | ft.EstimationProcess, inner: Any, norm_order: float = math.inf
) -> Any:
    """Replaces each value whose norm is above `zeroing_norm`, or NaN, by zeros, then aggregates by `inner`.

    The norm's order is 1, 2 or infinity. A zeroed client keeps its weight.
    The measurements are `zeroing` (the inner ones), `zeroing_norm` and `zeroed_count`, which is
    summed securely if `inner` is secure.
    """
    if norm_order not in (1, 2, math.inf, "inf"):
        raise FedtypesValueError(f"`norm_order` must be 1, 2 or infinity, found {norm_order!r}")
    return _bounding("zeroing", "zeroed_count", _zero, zeroing_norm, float(norm_order), inner)


@attrs.frozen
class NormClippedAggregationMetrics:
    """The largest norm before clipping, and the number of clients strictly above the bound."""

    max_global_norm: Any
    num_clipped: Any


def build_fixed_clip_norm_mean_process(*, clip_norm: float, model_update_type: Any) -> ft.AggregationProcess:
    """The weighted mean of values clipped to an L2 norm, which measures `NormClippedAggregationMetrics`."""
    check_number("clip_norm", clip_norm, "(0, inf]")

    def clip(delta: Any) -> Any:
        norm = trees.norm(delta)
        clipped, was_beyond = _clip(delta, norm, np.float32(clip_norm))
        return clipped, norm, was_beyond.astype(np.int32)

    def next_fn(state: Any, deltas: Any, weights: Any) -> Any:
        clipped, norm, was_beyond = ft.federated_map(clip, deltas)
        # Unlike `federated_max`, a fold from 0 has a result without clients.
        largest = ft.federated_aggregate(norm, np.float32(0), _larger, _larger, lambda norm: norm)
        metrics = NormClippedAggregationMetrics(largest, ft.federated_sum(was_beyond))
        return measured(state, ft.federated_mean(clipped, weights), metrics)

    return Aggregator(tuple, next_fn, to_value_type(model_update_type), np.float32)


def _larger(a: Any, b: Any) -> Any:
    return np.maximum(a, b)
