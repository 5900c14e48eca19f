"""What the robust aggregators share, and those that work coordinate by coordinate."""

import abc
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import Aggregator, WeightedAggregationFactory, to_value_type
from fedtypes.algorithms.placement import measured
from fedtypes.core.checks import number_in

TOO_FEW_CLIENTS = "too_few_clients"
"""The measurement by which an aggregator tells a learning process to skip its step."""
SELECTED = "selected"
"""The measurement that holds positions in the cohort."""

_ALL_CLIENTS = 2**31 - 1


class RobustFactory(WeightedAggregationFactory):
    """An aggregator that a minority of arbitrary values cannot drag away, as a function of all values."""

    @abc.abstractmethod
    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        """The next state, the result and the measurements.

        Each tensor of `rows`, and `weights`, has a row for each client that counts. There is at least one.
        """

    def _first_state(self, value_type: ft.Type) -> Any:
        return ()

    def _measurements_without_clients(self) -> Any:
        return ()

    def _warn_of_size(self, count: Any) -> None:
        """Warns if the guarantee does not hold for `count` clients."""

    def create(self, value_type: Any, weight_type: Any = None) -> ft.AggregationProcess:
        """A process that collects all values at the server, and gives zeros without clients.

        Weights are optional. One of 0 leaves its client out and all others count alike, since a client
        could claim any weight.
        """
        value_type = to_value_type(value_type)

        def aggregate(state: Any, pairs: Any) -> Any:
            def combine(stacked: Any) -> Any:
                return self._combine(state, *stacked), count_rows(stacked)

            nothing = state, trees.zeros_like(value_type), self._measurements_without_clients()
            output, count = _of_all(pairs, combine, (nothing, np.int32(0)))
            self._warn_of_size(count)
            return output

        def aggregate_unweighted(state: Any, values: Any) -> Any:
            return aggregate(state, values.map(lambda value: (value, np.float32(1))))

        def aggregate_weighted(state: Any, pairs: Any) -> Any:
            state, result, found = aggregate(state, pairs.filter(lambda pair: pair[1] > 0))
            if SELECTED in found:
                is_counted, numbers = pairs.map(lambda pair: pair[1] > 0), found[SELECTED]
                found[SELECTED] = _of_all(is_counted, lambda flags: _positions(numbers, flags), numbers)
            return state, result, found

        def next_fn(state: Any, value: Any, weight: Any = None) -> Any:
            if weight is None:
                return measured(*ft.federated_map(aggregate_unweighted, (state, ft.federated_collect(value))))
            pairs = ft.federated_collect((value, weight))
            return measured(*ft.federated_map(aggregate_weighted, (state, pairs)))

        return Aggregator(lambda: self._first_state(value_type), next_fn, value_type, weight_type)


def _of_all(sequence: Any, function: Callable[[Any], Any], if_empty: Any) -> Any:
    """`function(stacked)`, where each tensor of `stacked` has a row for each element."""
    return sequence.batch(_ALL_CLIENTS).reduce(if_empty, lambda _, stacked: function(stacked))


def _positions(numbers: Any, is_counted: Any) -> Any:
    """Where the clients stand in the cohort that have these `numbers` among those that count. -1 stays."""
    before = np.sum(np.cumsum(is_counted.astype(np.int32)) <= numbers[:, None], axis=1)
    return np.where(numbers < 0, -1, before).astype(np.int32)


def count_rows(rows: Any) -> Any:
    """The number of rows, as an int32."""
    return ft.ops.asarray(ft.tree_leaves(rows)[0].shape[0], np.int32)


def along_rows(vector: Any, x: Any) -> Any:
    """`vector`, with an entry for each row of `x`, in a shape that broadcasts against `x`."""
    return np.expand_dims(vector, tuple(range(1, x.ndim)))


def mean_of_rows(x: Any, is_kept: Any) -> Any:
    """The mean of the rows that are kept. The others may be NaN."""
    kept = np.where(along_rows(is_kept, x), x, 0)
    return np.sum(kept / np.sum(is_kept).astype(x.dtype), axis=0)


def middle_mean(x: Any, count: Any, cut: Any) -> Any:
    """Each coordinate's mean over its `count` least values, without `cut` of them at either end."""
    rank = ft.ops.arange(x.shape[0])
    return mean_of_rows(np.sort(x, axis=0), (cut <= rank) & (rank < count - cut))


@attrs.frozen
class CoordinateMedianFactory(RobustFactory):
    """The median of each coordinate (Yin et al. 2018). NaN counts as the largest value."""

    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        count = count_rows(rows)
        return state, ft.tree_map(lambda x: middle_mean(x, count, (count - 1) // 2), rows), ()


@attrs.frozen
class TrimmedMeanFactory(RobustFactory):
    """Each coordinate's mean without `floor(fraction·n)` values at either end (Yin et al. 2018)."""

    fraction: float = attrs.field(default=0.1, validator=number_in("[0, 0.5)"))

    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        count = count_rows(rows)
        # In floating point 0.29 * 100 is just below 29.
        cut = np.floor(np.float64(self.fraction) * count + 1e-9).astype(np.int32)
        cut = np.minimum(cut, (count - 1) // 2)
        return state, ft.tree_map(lambda x: middle_mean(x, count, cut), rows), ()
