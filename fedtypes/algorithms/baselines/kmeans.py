"""Federated k-means, as mini-batch k-means (Sculley 2010) whose batch is a round's cohort."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.aggregators import SumFactory
from fedtypes.algorithms.aggregators.factory import check_unweighted, to_value_type
from fedtypes.algorithms.placement import first_key, initializer, measured, member_type, named_fields
from fedtypes.algorithms.rounds.composition import compose_learning_process
from fedtypes.algorithms.rounds.parts import (
    ClientResult,
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    build_broadcast_process,
)
from fedtypes.algorithms.rounds.process import LearningProcess
from fedtypes.core.checks import check_integer


def build_fed_kmeans(
    num_clusters: int,
    data_shape: Sequence[int],
    random_seed: int | tuple[int, int] = 0,
    distributor: DistributionProcess | None = None,
    sum_aggregator: Any = None,
    *,
    metrics_aggregator: Any = None,
) -> LearningProcess:
    """Clusters the clients' points, which are unbatched float32 tensors of `data_shape`.

    The model is the array of centroids, at first standard normal. Each is the mean of all points that were
    ever nearest to it, among which its first value counts as one. `sum_aggregator` is a factory for each
    client's sums and counts. The metrics are `num_examples`, `inertia` (the total of the squared distances
    to the nearest centroids) and `non_finite_clients`. `metrics_aggregator` is a factory for their sums, and
    what it measures, such as the clients that a secure sum had to cut, joins them under that name.
    """
    check_integer("num_clusters", num_clusters, 1)
    first, *others = random_seed if isinstance(random_seed, tuple) and random_seed else [random_seed]
    key = first_key(check_integer("random_seed", first), "kmeans")
    for other in others:
        key = ft.ops.random.fold_in(key, check_integer("random_seed", other))
    sum_aggregator = SumFactory() if sum_aggregator is None else sum_aggregator
    check_unweighted("sum_aggregator", sum_aggregator)
    metrics_aggregator = SumFactory() if metrics_aggregator is None else metrics_aggregator
    check_unweighted("metrics_aggregator", metrics_aggregator)
    point_type: Any = to_value_type(ft.TensorType(np.float32, data_shape))
    shape = (num_clusters, *point_type.shape)
    centroids_type = ft.TensorType(np.float32, shape)
    update_type = ft.to_type((centroids_type, ft.TensorType(np.float32, [num_clusters])))
    return compose_learning_process(
        ft.numpy_computation(lambda: ft.ops.random.normal(key, shape)),
        distributor or build_broadcast_process(centroids_type),
        _build_client_work(centroids_type, point_type, metrics_aggregator),
        sum_aggregator.create(update_type),
        _build_finalizer(centroids_type, update_type),
    )


def _assign_points(centroids: Any, points: Any) -> Any:
    def add(state: Any, point: Any) -> Any:
        sums, counts, inertia = state
        distances = np.sum(np.square(centroids - point), axis=tuple(range(1, centroids.ndim)))
        nearest = np.argmin(distances)
        sums = ft.ops.scatter_add(sums, nearest, point)
        return sums, ft.ops.scatter_add(counts, nearest, 1), inertia + np.min(distances)

    totals = points.reduce((np.zeros_like(centroids), ft.ops.zeros(centroids.shape[:1], np.int64), 0.0), add)
    is_finite = trees.all_finite(totals)
    sums, counts, inertia = trees.zero_unless(is_finite, totals)
    metrics = {
        "inertia": inertia,
        "num_examples": np.sum(counts),
        "non_finite_clients": (~is_finite).astype(np.int32),
    }
    return ClientResult((sums, counts.astype(np.float32)), np.sum(counts).astype(np.float32)), metrics


def _build_client_work(centroids_type: ft.Type, point_type: ft.Type, factory: Any) -> ClientWorkProcess:
    members = centroids_type, ft.SequenceType(point_type)
    assign = ft.numpy_computation(_assign_points, *members)
    summer = factory.create(assign.type_signature.result[1])

    def client_work(state: Any, centroids: Any, points: Any) -> Any:
        result, metrics = ft.federated_map(assign, (centroids, points))
        state, totals, measurements = summer.next(state, metrics)
        if not structs.is_empty(member_type(ft.type_from_tensors(measurements))):
            totals = {**named_fields(totals), "metrics_aggregator": measurements}
        return measured(state, result, totals)

    types = summer.initialize.type_signature.result, *map(ft.type_at_clients, members)
    return ClientWorkProcess(summer.initialize, ft.federated_computation(client_work, *types))


def _move_centroids(sizes: Any, centroids: Any, update: Any) -> Any:
    sums, counts = update
    sizes, column = sizes + np.maximum(counts, 0), (-1,) + (1,) * (centroids.ndim - 1)
    return sizes, centroids + (sums - counts.reshape(column) * centroids) / sizes.reshape(column)


def _build_finalizer(centroids_type: Any, update_type: ft.Type) -> FinalizerProcess:
    def finalize(state: Any, centroids: Any, update: Any) -> Any:
        return measured(*ft.federated_map(_move_centroids, (state, centroids, update)))

    initialize = initializer(lambda: ft.ops.ones(centroids_type.shape[:1]))
    types = initialize.type_signature.result, *map(ft.type_at_server, (centroids_type, update_type))
    return FinalizerProcess(initialize, ft.federated_computation(finalize, *types))
