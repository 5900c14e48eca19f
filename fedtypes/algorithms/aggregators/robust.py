"""Aggregators that a minority of arbitrary values cannot drag away. They collect all values at the server."""

import abc
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.factory import Aggregator, WeightedAggregationFactory, to_value_type
from fedtypes.algorithms.placement import measured
from fedtypes.core.checks import integer_in, number_in
from fedtypes.core.errors import Code
from fedtypes.core.tensor.primitives.effects import warn_unless

TOO_FEW_CLIENTS = "too_few_clients"
"""The measurement by which an aggregator tells a learning process to skip its step."""

_ALL_CLIENTS = 2**31 - 1
_FAR = 1e200  # The distance to a value that is not finite. Many of them still have a finite sum.


class _RobustFactory(WeightedAggregationFactory):
    @abc.abstractmethod
    def _aggregate(self, values: Any, weights: Any, zeros: Any) -> tuple[Any, Any]:
        """The result and the measurements, from the sequence of the values that count.

        `weights` is the sequence of all clients' weights, or None.
        """

    def create(self, value_type: Any, weight_type: Any = None) -> ft.AggregationProcess:
        """A process that gives zeros without clients.

        Weights are optional. One of 0 leaves its client out and all others count alike, since a client
        could claim any weight.
        """
        value_type = to_value_type(value_type)

        def combine(values: Any) -> Any:
            return self._aggregate(values, None, trees.zeros_like(value_type))

        def combine_weighted(pairs: Any) -> Any:
            values = pairs.filter(lambda pair: pair[1] > 0).map(lambda pair: pair[0])
            return self._aggregate(values, pairs.map(lambda pair: pair[1]), trees.zeros_like(value_type))

        def next_fn(state: Any, value: Any, weight: Any = None) -> Any:
            if weight is None:
                return measured(state, *ft.federated_map(combine, ft.federated_collect(value)))
            return measured(state, *ft.federated_map(combine_weighted, ft.federated_collect((value, weight))))

        return Aggregator(tuple, next_fn, value_type, weight_type)


def _of_all(sequence: Any, function: Callable[[Any, Any], Any], if_empty: Any) -> Any:
    """`function(stacked, count)`, where each tensor of `stacked` has a row for each of `count` elements."""

    def step(_: Any, stacked: Any) -> Any:
        return function(stacked, ft.ops.asarray(ft.tree_leaves(stacked)[0].shape[0]))

    return sequence.batch(_ALL_CLIENTS).reduce(if_empty, step)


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

    def _aggregate(self, values: Any, weights: Any, zeros: Any) -> tuple[Any, Any]:
        return _of_all(values, lambda stacked, count: _trimmed_mean(stacked, (count - 1) // 2), zeros), ()


@attrs.frozen
class TrimmedMeanFactory(_RobustFactory):
    """Each coordinate's mean without `floor(fraction·n)` values at either end (Yin et al. 2018)."""

    fraction: float = attrs.field(default=0.1, validator=number_in("[0, 0.5)"))

    def _aggregate(self, values: Any, weights: Any, zeros: Any) -> tuple[Any, Any]:
        return _of_all(values, self._combine, zeros), ()

    def _combine(self, stacked: Any, count: Any) -> Any:
        # In floating point 0.29 * 100 is just below 29.
        cut = np.floor(np.float64(self.fraction) * count + 1e-9).astype(np.int32)
        return _trimmed_mean(stacked, np.minimum(cut, (count - 1) // 2))


@attrs.frozen
class KrumFactory(_RobustFactory):
    """The value closest to its `n - num_byzantine - 2` nearest neighbours (Blanchard et al. 2017).

    With `num_selected` it is Multi-Krum, the mean of that many best values. It warns outside its guarantee,
    which needs `n > 2·num_byzantine + 2`. A cohort that leaves no neighbour to count gives zeros and the
    measurement `too_few_clients`, on which a learning process skips its step. The measurement `selected`
    has the chosen clients' positions in the cohort, the best first, and -1 in place of any that it lacks.
    """

    num_byzantine: int = attrs.field(validator=integer_in(0))
    num_selected: int = attrs.field(default=1, validator=integer_in(1))

    @property
    def _least_clients(self) -> int:
        return int(self.num_byzantine) + 3

    def _aggregate(self, values: Any, weights: Any, zeros: Any) -> tuple[Any, Any]:
        nobody = np.full(self.num_selected, -1, np.int32)
        result, selected, count = _of_all(values, self._choose, (zeros, nobody, np.int32(0)))
        self._warn_of_size(count)
        if weights is not None:
            selected = _of_all(weights, lambda stacked, _: _positions(selected, stacked > 0), nobody)
        return result, {"selected": selected, TOO_FEW_CLIENTS: (count < self._least_clients).astype(np.int32)}

    def _warn_of_size(self, count: Any) -> None:
        attackers, least = int(self.num_byzantine), self._least_clients
        safe = max(2 * attackers + 3, attackers + int(self.num_selected)) if attackers else least
        skipped = f"Krum skipped a round: it needs at least {least} clients with an update"
        warn_unless((count == 0) | (count >= least), skipped, Code.UNPROTECTED)
        unsafe = (
            f"Krum may select an attacker: its guarantee with `num_byzantine={attackers}` and "
            f"`num_selected={self.num_selected}` needs {safe} clients with an update, and a round had fewer"
        )
        warn_unless((count < least) | (count >= safe), unsafe, Code.UNPROTECTED)

    def _choose(self, stacked: Any, count: Any) -> tuple[Any, Any, Any]:
        """The mean of the best rows, their numbers, and `count`."""
        least = self._least_clients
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

        order = np.argsort(ft.ops.scan(score, (), rows)[1], stable=True)
        is_kept, places = np.argsort(order) < self.num_selected, np.arange(self.num_selected)
        mean = ft.tree_map(lambda x: _mean_of_rows(x, is_kept), stacked)
        best = np.where((places < count) & (count >= least), order[np.minimum(places, count - 1)], -1)
        return trees.zero_unless(count >= least, mean), best.astype(np.int32), count.astype(np.int32)


def _positions(numbers: Any, is_counted: Any) -> Any:
    """Where the clients stand in the cohort that have these `numbers` among those that count. -1 stays."""
    before = np.sum(np.cumsum(is_counted.astype(np.int32)) <= numbers[:, None], axis=1)
    return np.where(numbers < 0, -1, before).astype(np.int32)
