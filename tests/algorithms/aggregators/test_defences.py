"""Bulyan, the geometric median, centered clipping and nearest-neighbour mixing, against plain NumPy."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.algorithms.aggregators import (
    BulyanFactory,
    CenteredClippingFactory,
    CoordinateMedianFactory,
    GeometricMedianFactory,
    KrumFactory,
    NearestNeighborMixingFactory,
    TrimmedMeanFactory,
)
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import CLIENTS, MODEL, SIZES, START, assert_weights, iterates, run

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
WORKED = np.float32([[0, 0], [1, 0], [0, 3], [3, 2], [5, 6], [8, 3], [40, -30]])
ROWS = np.random.default_rng(0).normal(size=(12, 5)).astype(np.float32)
WEIGHTS = np.float32([2, 0, *range(1, 11)])


def outputs(factory, rows, weights=None, rounds=1):
    """The output of each round. A value is a struct, of a row's first entry and the rest."""
    value_type = {"first": np.float32, "rest": ft.TensorType(np.float32, [rows.shape[1] - 1])}
    process = factory.create(value_type, None if weights is None else np.float32)
    arguments = [[{"first": row[0], "rest": row[1:]} for row in rows]]
    state, found = process.initialize(), []
    for _ in range(rounds):
        output = process.next(state, *arguments, *([] if weights is None else [list(weights)]))
        state = output.state
        found.append(output._replace(result=np.append(output.result["first"], output.result["rest"])))
    return found


def result(factory, rows, weights=None):
    return outputs(factory, rows, weights)[0].result


def distances(rows):
    return np.sum(np.square(rows[:, None].astype(np.float64) - rows), axis=2)


def bulyan(rows, f):
    left, picked = list(range(len(rows))), []
    while len(picked) < len(rows) - 2 * f:
        scores = np.sort(distances(rows[left]))[:, 1 : 1 + max(len(left) - f - 2, 1)].sum(1)
        picked.append(left.pop(np.argmin(scores)))
    return [
        np.mean(sorted(column, key=lambda x: abs(x - np.median(column)))[: len(rows) - 4 * f])
        for column in rows[picked].T
    ]


def geometric_median(rows, weights, steps=4):
    center = np.average(rows, 0, weights)
    for _ in range(steps):
        center = np.average(rows, 0, weights / np.maximum(1e-6, np.linalg.norm(rows - center, axis=1)))
    return center


def centered_clipping(rows, bound, steps, center=0):
    for _ in range(steps):
        center = center + np.mean([x * min(1, bound / np.linalg.norm(x)) for x in rows - center], 0)
    return center


def mixed(rows, f):
    return rows[np.argsort(distances(rows), stable=True)[:, : len(rows) - f]].mean(1)


@pytest.mark.parametrize(
    ("factory", "expected"),
    [
        (BulyanFactory(1), [[0.333333, 1.666667]]),
        (GeometricMedianFactory(), [[2.962284, 1.93992]]),
        (GeometricMedianFactory(60), [[3, 2]]),
        (CenteredClippingFactory(2.0), [[1.05959, 0.592584], [1.678765, 1.000568]]),
        (NearestNeighborMixingFactory(1, CoordinateMedianFactory()), [[2.833333, 2.333333]]),
        (NearestNeighborMixingFactory(1, TrimmedMeanFactory(0)), [[(17 + 9.5) / 7, (14 - 3.166667) / 7]]),
    ],
)
def test_worked_values(factory, expected):
    found = [output.result for output in outputs(factory, WORKED, rounds=len(expected))]
    np.testing.assert_allclose(found, expected, atol=2e-5)


RULES = [
    (BulyanFactory(2), lambda rows, _: bulyan(rows, 2)),
    (GeometricMedianFactory(2), lambda rows, weights: geometric_median(rows, weights, 2)),
    (CenteredClippingFactory(2.0, 2), lambda rows, _: centered_clipping(rows, 2, 2)),
    (
        NearestNeighborMixingFactory(3, GeometricMedianFactory(1)),
        lambda rows, weights: geometric_median(mixed(rows, 3), weights, 1),
    ),
]


@pytest.mark.parametrize(("factory", "rule"), RULES)
def test_against_numpy_where_one_client_has_no_weight(factory, rule, backend):
    rows = np.where(WEIGHTS[:, None] > 0, ROWS, np.nan)
    expected = rule(ROWS[WEIGHTS > 0], WEIGHTS[WEIGHTS > 0])
    np.testing.assert_allclose(result(factory, rows, WEIGHTS), expected, atol=2e-6)


@pytest.mark.parametrize(("factory", "rule"), RULES)
def test_weights_are_optional(factory, rule):
    np.testing.assert_allclose(result(factory, ROWS), rule(ROWS, np.ones(12)), atol=2e-6)


@pytest.mark.parametrize("factory", [factory for factory, _ in RULES])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_does_no_harm(factory, value):
    rows = ROWS.copy()
    rows[0, 2] = value
    (output,) = outputs(factory, rows)
    assert np.all(np.abs(output.result) < 1)
    assert output.measurements.get("non_finite_count", 1) == 1


@pytest.mark.parametrize("factory", [factory for factory, _ in RULES])
@pytest.mark.parametrize("count", [0, 3])
def test_without_clients_that_count_it_gives_zeros_and_says_so(factory, count):
    with ft.LocalExecutor(backend="numpy", num_clients=count):
        (output,) = outputs(factory, ROWS[:count], np.zeros(count, np.float32))
    assert (output.result.tolist(), output.measurements["too_few_clients"]) == ([0] * 5, 1)


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: NearestNeighborMixingFactory(0, inner)])
def test_the_centre_outlasts_an_empty_round(wrap):
    process = wrap(CenteredClippingFactory(1.0)).create(np.float32, np.float32)
    state, found = process.initialize(), []
    for weight in (1, 0, 1):
        state, value, _ = process.next(state, [9.0], [weight])
        found.append(value)
    assert found == [1, 0, 2]


@pytest.mark.parametrize(
    ("factory", "count", "words"),
    [
        (BulyanFactory(2), 10, "Bulyan skipped a round: it needs at least 11"),
        (BulyanFactory(2), 1, "Bulyan skipped a round"),
        (NearestNeighborMixingFactory(2, CoordinateMedianFactory()), 2, "mixing skipped a round"),
        (NearestNeighborMixingFactory(1, BulyanFactory(1)), 6, "Bulyan skipped a round"),
    ],
)
def test_too_few_clients_give_zeros_and_a_warning(factory, count, words):
    with pytest.warns(ft.FedtypesWarning, match=words):
        (output,) = outputs(factory, ROWS[:count])
    assert (output.result.tolist(), output.measurements["too_few_clients"]) == ([0] * 5, 1)


def test_mixing_warns_if_attackers_may_be_the_majority():
    with pytest.warns(ft.FedtypesWarning, match="needs 5 clients"):
        found = result(NearestNeighborMixingFactory(2, CoordinateMedianFactory()), ROWS[:4])
    np.testing.assert_allclose(found, np.median(mixed(ROWS[:4], 2), 0), atol=1e-6)


def test_krum_after_mixing_names_a_position_in_the_cohort():
    (output,) = outputs(NearestNeighborMixingFactory(4, KrumFactory(4)), ROWS, WEIGHTS)
    (position,) = output.measurements["selected"]
    np.testing.assert_allclose(
        output.result, mixed(ROWS[WEIGHTS > 0], 4)[position - (position > 1)], atol=1e-6
    )


def test_mixing_takes_only_a_robust_aggregator():
    with pytest.raises(TypeError, match="must be one of the robust aggregators"):
        NearestNeighborMixingFactory(1, aggregators.MeanFactory())


@pytest.mark.parametrize(
    ("factory", "trips", "down"), [(GeometricMedianFactory(), 5, 4), (CenteredClippingFactory(1.0), 1, 1)]
)
def test_the_centres_stream(factory, trips, down):
    traffic = ft.analyze_traffic(factory.create("float32[1000]", np.float32).next)
    assert (traffic.round_trips, traffic.download, traffic.upload) == (trips, 4000 * down, 4008 * trips)


def test_the_geometric_median_of_a_round_weighs_by_examples():
    process = ft.algorithms.build_weighted_fed_avg(
        MODEL, build_sgdm(0.1), model_aggregator=GeometricMedianFactory()
    )
    trained = np.array([iterates(START, batches, 0.1)[-1] for batches in CLIENTS])
    assert_weights(process, run(process, CLIENTS)[0], geometric_median(trained, np.array(SIZES)))


def test_the_masked_mean_serves_as_model_aggregator():
    masked = aggregators.build_federated_mean_masked(
        ft.type_from_tensors(MODEL.initial_weights.trainable), "float32"
    )
    process = ft.algorithms.build_weighted_fed_avg(MODEL, build_sgdm(0.1), model_aggregator=masked)
    blind = [{"x": np.zeros((5, 3), "f4"), "y": np.zeros((5, 2), "f4")}]  # Its update is all zeros.
    assert_weights(process, run(process, [blind, CLIENTS[0]])[0], iterates(START, CLIENTS[0], 0.1)[-1])
    with pytest.raises(TypeError, match="must take a value, and perhaps a weight, at CLIENTS"):
        ft.algorithms.build_weighted_fed_avg(MODEL, build_sgdm(0.1), model_aggregator=process.next)
