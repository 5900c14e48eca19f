"""Sums and means."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import (
    Aggregator,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    check_unweighted,
    stateless_aggregator,
    to_value_type,
    to_weight_type,
)
from fedtypes.algorithms.placement import measured
from fedtypes.algorithms.privacy.mechanism import mechanism_of
from fedtypes.core.errors import Code, FedtypesTypeError


@attrs.frozen
class SumFactory(UnweightedAggregationFactory):
    """The plain sum."""

    def create(self, value_type: Any) -> ft.AggregationProcess:
        def next_fn(state: Any, value: Any) -> Any:
            return measured(state, ft.federated_sum(value))

        return Aggregator(tuple, next_fn, to_value_type(value_type, "iuf"))


def _to_sum(factory: Any) -> Any:
    factory = SumFactory() if factory is None else factory
    check_unweighted("sum_factory", factory)
    if mechanism_of(factory):
        message = "a differentially private aggregator cannot be a part of a mean"
        hint = (
            "use it alone: it is already a mean, and a weight or a count without noise would break its bound"
        )
        raise FedtypesTypeError(message, Code.PRIVACY, hint=hint)
    return factory


@attrs.frozen
class MeanFactory(WeightedAggregationFactory):
    """`Σ weight·value / Σ weight`, each sum by a factory of its own.

    A client of weight 0 adds nothing, even if its value is NaN. If the total weight is 0 the mean is NaN,
    or 0 with `no_nan_division`.
    """

    value_sum_factory: Any = attrs.field(default=None, converter=_to_sum)
    weight_sum_factory: Any = attrs.field(default=None, converter=_to_sum)
    no_nan_division: bool = False

    def create(self, value_type: Any, weight_type: Any) -> ft.AggregationProcess:
        value_type = to_value_type(value_type)
        weigh = ft.numpy_computation(_weigh, value_type, to_weight_type(weight_type))
        sums = (
            self.value_sum_factory.create(weigh.type_signature.result),
            self.weight_sum_factory.create(ft.to_type(weight_type)),
        )

        def next_fn(state: Any, value: Any, weight: Any) -> Any:
            values = sums[0].next(state.value_sum_process, ft.federated_map(weigh, (value, weight)))
            weights = sums[1].next(state.weight_sum_process, weight)
            return measured(
                {"value_sum_process": values.state, "weight_sum_process": weights.state},
                _divide(values.result, weights.result, value_type, self.no_nan_division),
                {"mean_value": values.measurements, "mean_weight": weights.measurements},
            )

        def first_state() -> Any:
            return {"value_sum_process": sums[0].initialize(), "weight_sum_process": sums[1].initialize()}

        return Aggregator(first_state, next_fn, value_type, weight_type)


@attrs.frozen
class UnweightedMeanFactory(UnweightedAggregationFactory):
    """`Σ value / n`, each sum by a factory of its own. It is NaN without clients."""

    value_sum_factory: Any = attrs.field(default=None, converter=_to_sum)
    count_sum_factory: Any = attrs.field(default=None, converter=_to_sum)

    def create(self, value_type: Any) -> ft.AggregationProcess:
        mean = MeanFactory(self.value_sum_factory, self.count_sum_factory).create(value_type, np.int32)

        def next_fn(state: Any, value: Any) -> Any:
            state, result, inner = mean.next(state, value, ft.federated_value(1, ft.CLIENTS))
            return measured(state, result, {"mean_value": inner.mean_value, "mean_count": inner.mean_weight})

        return Aggregator(mean.initialize, next_fn, ft.to_type(value_type))


def _weigh(value: Any, weight: Any) -> Any:
    # Half floats would overflow once weighted, so they are summed as float32.
    wide = ft.tree_map(lambda x: x.astype(np.promote_types(x.dtype, np.float32)), value)
    return trees.zero_unless(weight != 0, trees.scale(wide, weight))


def _divide(total: Any, weight: Any, value_type: ft.Type, no_nan_division: bool) -> Any:
    def divide(total: Any, weight: Any) -> Any:
        def leaf(type_: Any, x: Any) -> Any:
            mean = ft.ops.divide_no_nan(x, weight.astype(x.dtype))
            return (mean if no_nan_division else np.where(weight == 0, np.nan, mean)).astype(type_.dtype)

        return ft.tree_map(leaf, value_type, total)

    return ft.federated_map(divide, (total, weight))


def build_federated_mean_masked(value_type: Any, weight_type: Any) -> ft.Computation:
    """`(<value={T}@CLIENTS,weight={W}@CLIENTS> -> T@SERVER)`: a mean in which zeros do not count.

    Each coordinate is the weighted mean over the clients at which it is not 0, and 0 if there are none.
    """
    value_type = to_value_type(value_type)

    def weigh(value: Any, weight: Any) -> Any:
        mask = ft.tree_map(lambda x: (x != 0).astype(x.dtype), value)
        return _weigh((value, mask), weight)

    def divide(totals: Any, weights: Any) -> Any:
        means = ft.tree_map(ft.ops.divide_no_nan, totals, weights)
        return ft.tree_map(lambda type_, x: x.astype(type_.dtype), value_type, means)

    def federated_mean_masked(value: Any, weight: Any) -> Any:
        return ft.federated_map(divide, ft.federated_sum(ft.federated_map(weigh, (value, weight))))

    types = ft.type_at_clients(value_type), ft.type_at_clients(to_weight_type(weight_type))
    computation: ft.Computation = ft.federated_computation(federated_mean_masked, *types)
    return computation


@attrs.frozen
class MaskedMeanFactory(WeightedAggregationFactory):
    """A weighted mean in which zeros do not count: `build_federated_mean_masked` as a factory."""

    def create(self, value_type: Any, weight_type: Any) -> ft.AggregationProcess:
        return stateless_aggregator(build_federated_mean_masked(value_type, weight_type))
