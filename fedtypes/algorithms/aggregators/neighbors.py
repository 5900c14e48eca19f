"""Robust aggregators that judge each value by its distances to the others."""

from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms.aggregators.robust import (
    SELECTED,
    TOO_FEW_CLIENTS,
    RobustFactory,
    along_rows,
    count_rows,
    mean_of_rows,
    middle_mean,
)
from fedtypes.core.checks import integer_in
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.tensor.primitives.effects import warn_unless

_FAR = 1e200  # The distance to a value that is not finite. Many of them still have a finite sum.


def _squared_distances(rows: Any) -> Any:
    """The matrix of the squared L2 distances between the rows."""
    leaves = [x.astype(np.float64) for x in ft.tree_leaves(rows)]

    def from_one(_: Any, own: Any) -> Any:
        distances: Any = sum(
            np.sum(np.square(others - x), axis=tuple(range(1, others.ndim))) for others, x in zip(leaves, own)
        )
        return (), np.where(np.isfinite(distances), distances, _FAR)

    return ft.ops.scan(from_one, (), leaves)[1]


def _krum_scores(distances: Any, neighbors: Any) -> Any:
    """Each row's sum over that many nearest neighbours. The very nearest is itself, at distance 0."""
    is_near = ft.ops.arange(distances.shape[1]) <= neighbors
    return np.sum(np.where(is_near, np.sort(distances, axis=1), 0), axis=1)


def _ranks(x: Any, axis: int = -1) -> Any:
    """Each entry's place in ascending order, the first first on ties."""
    return np.argsort(np.argsort(x, axis=axis, stable=True), axis=axis)


def _warn_of_skipping(name: str, count: Any, least: int) -> None:
    message = f"{name} skipped a round: it needs at least {least} clients with an update"
    warn_unless((count == 0) | (count >= least), message, Code.UNPROTECTED)


@attrs.frozen
class KrumFactory(RobustFactory):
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

    def _measurements_without_clients(self) -> Any:
        return {SELECTED: np.full(self.num_selected, -1, np.int32), TOO_FEW_CLIENTS: np.int32(1)}

    def _warn_of_size(self, count: Any) -> None:
        attackers, least = int(self.num_byzantine), self._least_clients
        safe = max(2 * attackers + 3, attackers + int(self.num_selected)) if attackers else least
        _warn_of_skipping("Krum", count, least)
        unsafe = (
            f"Krum may select an attacker: its guarantee with `num_byzantine={attackers}` and "
            f"`num_selected={self.num_selected}` needs {safe} clients with an update, and a round had fewer"
        )
        warn_unless((count < least) | (count >= safe), unsafe, Code.UNPROTECTED)

    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        count = count_rows(rows)
        is_enough = count >= self._least_clients
        scores = _krum_scores(_squared_distances(rows), count - self._least_clients + 1)
        order, places = np.argsort(scores, stable=True), np.arange(self.num_selected)
        is_kept = np.argsort(order) < self.num_selected
        mean = ft.tree_map(lambda x: mean_of_rows(x, is_kept), rows)
        best = np.where((places < count) & is_enough, order[np.minimum(places, count - 1)], -1)
        found = {SELECTED: best.astype(np.int32), TOO_FEW_CLIENTS: (~is_enough).astype(np.int32)}
        return state, trees.zero_unless(is_enough, mean), found


@attrs.frozen
class BulyanFactory(RobustFactory):
    """Repeated Krum, and then a mean around each coordinate's median (El Mhamdi et al. 2018).

    With `f = num_byzantine`, Krum picks `n - 2f` values one after another, the first on ties. Each
    coordinate is the mean of the `n - 4f` picked entries that are nearest to their median. With fewer than
    `4f + 3` clients it warns, and gives zeros and the measurement `too_few_clients`, on which a learning
    process skips its step.
    """

    num_byzantine: int = attrs.field(validator=integer_in(0))

    @property
    def _least_clients(self) -> int:
        return 4 * int(self.num_byzantine) + 3

    def _measurements_without_clients(self) -> Any:
        return {TOO_FEW_CLIENTS: np.int32(1)}

    def _warn_of_size(self, count: Any) -> None:
        _warn_of_skipping("Bulyan", count, self._least_clients)

    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        count, attackers = count_rows(rows), int(self.num_byzantine)
        order, picked = self._order_of_picks(_squared_distances(rows)), count - 2 * attackers
        is_picked = ft.ops.arange(order.shape[0]) < picked

        def around_median(x: Any) -> Any:
            x = np.where(along_rows(is_picked, x), x[order], np.nan)  # NaN is sorted last.
            gaps = np.abs(x - middle_mean(x, picked, (picked - 1) // 2))
            nearest = np.take_along_axis(x, np.argsort(gaps, axis=0, stable=True), axis=0)
            return mean_of_rows(nearest, ft.ops.arange(x.shape[0]) < np.maximum(picked - 2 * attackers, 1))

        is_enough = count >= self._least_clients
        result = trees.zero_unless(is_enough, ft.tree_map(around_median, rows))
        return state, result, {TOO_FEW_CLIENTS: (~is_enough).astype(np.int32)}

    def _order_of_picks(self, distances: Any) -> Any:
        """All rows, in the order in which Krum picks them from those that are left."""
        numbers = ft.ops.arange(distances.shape[0])

        def pick(is_left: Any, _: Any) -> Any:
            neighbors = np.maximum(np.sum(is_left) - int(self.num_byzantine) - 2, 1)
            scores = _krum_scores(np.where(is_left, distances, _FAR), neighbors)
            winner = np.argmin(np.where(is_left, scores, np.inf))
            return is_left & (numbers != winner), winner

        return ft.ops.scan(pick, numbers >= 0, numbers)[1]


def _check_robust(_: Any, field: Any, inner: Any) -> None:
    if not isinstance(inner, RobustFactory):
        raise FedtypesTypeError(
            f"`{field.name}` must be one of the robust aggregators, found {inner!r}",
            hint="`TrimmedMeanFactory(0.0)` is the plain mean, and a bound goes outside the mixing",
        )


@attrs.frozen
class NearestNeighborMixingFactory(RobustFactory):
    """Replaces each value by the mean of its `n - num_byzantine` nearest, itself included, and then
    aggregates by the robust aggregator `inner` (Allouah et al. 2023).

    It warns outside its guarantee, which needs `n > 2·num_byzantine`. With no more clients than attackers
    it gives zeros and the measurement `too_few_clients`, on which a learning process skips its step.
    The other measurements, and the state, are those of `inner`.
    """

    num_byzantine: int = attrs.field(validator=integer_in(0))
    inner: RobustFactory = attrs.field(validator=_check_robust)

    def _first_state(self, value_type: ft.Type) -> Any:
        return self.inner._first_state(value_type)

    def _measurements_without_clients(self) -> Any:
        return {**dict(self.inner._measurements_without_clients()), TOO_FEW_CLIENTS: np.int32(1)}

    def _warn_of_size(self, count: Any) -> None:
        attackers = int(self.num_byzantine)
        _warn_of_skipping("nearest-neighbour mixing", count, attackers + 1)
        unsafe = (
            f"attackers may be the majority: nearest-neighbour mixing with `num_byzantine={attackers}` "
            f"needs {2 * attackers + 1} clients with an update, and a round had fewer"
        )
        warn_unless((count <= attackers) | (count > 2 * attackers), unsafe, Code.UNPROTECTED)
        self.inner._warn_of_size(count)

    def _combine(self, state: Any, rows: Any, weights: Any) -> tuple[Any, Any, Any]:
        neighbors = count_rows(rows) - int(self.num_byzantine)

        def mix(_: Any, is_near: Any) -> Any:
            return (), ft.tree_map(lambda x: mean_of_rows(x, is_near), rows)

        _, mixed = ft.ops.scan(mix, (), _ranks(_squared_distances(rows)) < np.maximum(neighbors, 1))
        new_state, result, found = self.inner._combine(state, mixed, weights)
        found = dict(found)
        found.setdefault(TOO_FEW_CLIENTS, np.int32(0))
        is_enough = neighbors > 0
        return (
            trees.where(is_enough, new_state, state),
            trees.zero_unless(is_enough, result),
            trees.where(is_enough, found, self._measurements_without_clients()),
        )
