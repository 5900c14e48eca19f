"""Aggregators that a minority of arbitrary values cannot drag away. They collect all values at the server."""

import abc
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.algorithms import trees
from fedtypes.algorithms.aggregators.factory import Aggregator, WeightedAggregationFactory, to_value_type
from fedtypes.algorithms.placement import measured
from fedtypes.core.checks import integer_in, number_in

_ALL_CLIENTS = 2**31 - 1
_FAR = 1e200  # The distance to a value that is not finite. Many of them still have a finite sum.


class _RobustFactory(WeightedAggregationFactory):
    @abc.abstractmethod
    def _combine(self, stacked: Any, count: Any) -> Any:
        """The result, from a struct whose tensors have one row for each of `count` clients, at least one."""

    def create(self, value_type: Any, weight_type: Any = None) -> ft.AggregationProcess:
        """A process that gives zeros without clients.

        Weights are optional. One of 0 leaves its client out and all others count alike, since a client
        could claim any weight.
        """
        value_type = to_value_type(value_type)

        def combine(values: Any) -> Any:
            def step(_: Any, stacked: Any) -> Any:
                return self._combine(stacked, ft.ops.asarray(ft.tree_leaves(stacked)[0].shape[0]))

            return values.batch(_ALL_CLIENTS).reduce(trees.zeros(value_type), step)

        def combine_weighted(pairs: Any) -> Any:
            return combine(pairs.filter(lambda pair: pair[1] > 0).map(lambda pair: pair[0]))

        def next_fn(state: Any, value: Any, weight: Any = None) -> Any:
            if weight is None:
                return measured(state, ft.federated_map(combine, ft.federated_collect(value)))
            return measured(state, ft.federated_map(combine_weighted, ft.federated_collect((value, weight))))

        return Aggregator(tuple, next_fn, value_type, weight_type)


def _mean_of_rows(x: Any, is_kept: Any) -> Any:
    kept = np.where(np.expand_dims(is_kept, tuple(range(1, x.ndim))), x, 0)
    return np.sum(kept / np.sum(is_kept).astype(x.dtype), axis=0)


def _trimmed_mean(stacked: Any, cut: Any) -> Any:
    def leaf(x: Any) -> Any:
        rank = ft.ops.arange(x.shape[0])
        return _mean_of_rows(np.sort(x, axis=0), (cut <= rank) & (rank < x.shape[0] - cut))

    return ft.tree_map(leaf, stacked)


@attrs.frozen
class CoordinateMedianFactory(_RobustFactory):
    """The median of each coordinate (Yin et al. 2018). NaN counts as the largest value."""

    def _combine(self, stacked: Any, count: Any) -> Any:
        return _trimmed_mean(stacked, (count - 1) // 2)


@attrs.frozen
class TrimmedMeanFactory(_RobustFactory):
    """Each coordinate's mean without `floor(fraction·n)` values at either end (Yin et al. 2018)."""

    fraction: float = attrs.field(default=0.1, validator=number_in("[0, 0.5)"))

    def _combine(self, stacked: Any, count: Any) -> Any:
        # In floating point 0.29 * 100 is just below 29.
        cut = np.floor(np.float64(self.fraction) * count + 1e-9).astype(np.int32)
        return _trimmed_mean(stacked, np.minimum(cut, (count - 1) // 2))


@attrs.frozen
class KrumFactory(_RobustFactory):
    """The value closest to its `n - num_byzantine - 2` nearest neighbours (Blanchard et al. 2017).

    With `num_selected` it is Multi-Krum, the mean of that many best values. The guarantee needs
    `n > 2·num_byzantine + 2`. A cohort that leaves no neighbour to count raises.
    """

    num_byzantine: int = attrs.field(validator=integer_in(0))
    num_selected: int = attrs.field(default=1, validator=integer_in(1))

    def _combine(self, stacked: Any, count: Any) -> Any:
        least = int(self.num_byzantine) + 3
        ft.ops.check(count >= least, f"Krum needs at least {least} clients with an update")
        rows = [x.astype(np.float64) for x in ft.tree_leaves(stacked)]

        def score(_: Any, own: Any) -> Any:
            distances: Any = sum(
                np.sum(np.square(others - x), axis=tuple(range(1, others.ndim)))
                for others, x in zip(rows, own)
            )
            # The nearest is the value itself, at distance 0.
            is_near = ft.ops.arange(distances.shape[0]) <= count - least + 1
            nearest = np.sort(np.where(np.isfinite(distances), distances, _FAR))
            return (), np.sum(np.where(is_near, nearest, 0))

        ranks = np.argsort(np.argsort(ft.ops.scan(score, (), rows)[1], stable=True))
        return ft.tree_map(lambda x: _mean_of_rows(x, ranks < self.num_selected), stacked)
