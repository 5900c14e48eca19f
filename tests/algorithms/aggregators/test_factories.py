import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.algorithms.aggregators import (
    DifferentiallyPrivateFactory,
    HadamardTransformFactory,
    MeanFactory,
    PrivateQuantileEstimationProcess,
    SecureSumFactory,
    StochasticQuantizationFactory,
    SumFactory,
    TopKFactory,
    clipping_factory,
    zeroing_factory,
)

NAN = np.float32(np.nan)


def once(factory, values, weights=None):
    types = ft.type_from_tensors(values[0]), *([] if weights is None else [np.float32])
    process = factory.create(*types)
    return process.next(process.initialize(), values, *([] if weights is None else [weights]))


def results(process, values, rounds):
    state, found = process.initialize(), []
    for _ in range(rounds):
        state, result, _ = process.next(state, values)
        found.append(result)
    return np.array(found)


def test_means_at_the_edges():
    assert once(MeanFactory(), [NAN, 3.0], [0, 2]).result == 3
    assert np.isnan(once(MeanFactory(), [3.0], [0]).result)
    assert once(MeanFactory(no_nan_division=True), [3.0], [0]).result == 0
    half = once(MeanFactory(), [np.float16(1000)] * 2, [600, 700]).result
    assert (half, half.dtype) == (1000, np.float16)


def test_a_client_of_weight_zero_counts_in_measurements_and_quantiles():
    factory = clipping_factory(PrivateQuantileEstimationProcess.no_noise(1.0, 0.8, 1.0), MeanFactory())
    process = factory.create(np.float32, np.float32)
    state, result, measurements = process.next(process.initialize(), [0.5, 9.0], [1, 0])
    assert (result, measurements["clipped_count"]) == (0.5, 1)
    for _ in range(2):  # A round without clients leaves the estimate alone.
        state, _, measurements = process.next(state, [], [])
        assert measurements["clipping_norm"] == pytest.approx(np.exp(0.3))


@pytest.mark.parametrize(
    "factory", [clipping_factory(1.0, SumFactory()), DifferentiallyPrivateFactory.gaussian_fixed(0, 1, 1.0)]
)
def test_clipping_zero_and_huge_values(factory, backend):
    np.testing.assert_array_equal(once(factory, [np.zeros(2, "f4")]).result, 0)
    np.testing.assert_allclose(once(factory, [np.float32([3e30, -4e30])]).result, [0.6, -0.8], rtol=1e-6)


@pytest.mark.parametrize(("order", "total"), [(1, 0), (2, 3), (np.inf, 7)])
def test_zeroing_by_each_norm(order, total):
    values = list(np.float32([[3, 3], [4, 4], [np.nan, 0], [np.inf, 0]]))
    assert once(zeroing_factory(5.0, SumFactory(), order), values).result[0] == total


def test_factories_nest():
    inner = MeanFactory(HadamardTransformFactory(SecureSumFactory(100.0)), SecureSumFactory(100.0, 0.0))
    factory = zeroing_factory(50.0, clipping_factory(5.0, inner))
    _, result, measurements = once(factory, list(np.float32([[6, 8], [1, 0], [99, 0]])), [1, 2, 1])
    np.testing.assert_allclose(result, [1.25, 1], atol=1e-5)
    assert (measurements["zeroed_count"], measurements["zeroing"]["clipped_count"]) == (1, 1)


def test_fixed_clip_norm_mean():
    first = {"kernel": np.arange(10, dtype="f4").reshape(2, 5), "bias": np.arange(5, dtype="f4")}
    second, update_type = ft.tree_map(lambda x: x + 10, first), ft.type_from_tensors(first)
    process = aggregators.build_fixed_clip_norm_mean_process(clip_norm=20.0, model_update_type=update_type)
    _, result, measurements = process.next(process.initialize(), deltas=[first, second], weights=[1.0, 3.0])
    assert isinstance(measurements, aggregators.NormClippedAggregationMetrics)
    assert (measurements.max_global_norm, measurements.num_clipped) == pytest.approx((53.99074, 1))
    np.testing.assert_allclose(
        result["bias"], (first["bias"] + 3 * second["bias"] * 20 / 53.99074) / 4, rtol=1e-6
    )
    value = "<kernel=float32[2,5],bias=float32[5]>"
    assert str(process.next.type_signature) == (
        f"(<state=<>@SERVER,deltas={{{value}}}@CLIENTS,weights={{float32}}@CLIENTS> -> <state=<>@SERVER,"
        f"result={value}@SERVER,measurements=<max_global_norm=float32,num_clipped=int32>@SERVER>)"
    )


@pytest.mark.parametrize("bound", [aggregators.clipping_factory, aggregators.zeroing_factory])
def test_a_bounding_factory_is_of_the_kind_of_its_inner_one(bound):
    kinds = aggregators.WeightedAggregationFactory, aggregators.UnweightedAggregationFactory
    assert [isinstance(bound(1.0, aggregators.MeanFactory()), kind) for kind in kinds] == [True, False]
    assert [isinstance(bound(1.0, SumFactory()), kind) for kind in kinds] == [False, True]


def test_modular_clipping_sum():
    factory = aggregators.ModularClippingSumFactory(-5, 10)
    assert [once(factory, [x]).result for x in (20, 5, -15, 10)] == [5, 5, 0, -5]
    assert once(factory, [9, 9, 2**31 - 1]).result == (18 + 2**31 - 1 + 5) % 15 - 5
    assert str(factory.create(np.int32).next.type_signature) == (
        "(<state=<>@SERVER,value={int32}@CLIENTS>"
        " -> <state=<>@SERVER,result=int32@SERVER,measurements=<agg_process=<>>@SERVER>)"
    )


def test_a_modular_sum_wraps_where_int32_would_overflow():
    factory = aggregators.ModularClippingSumFactory(0, 2**30 + 1)
    assert once(factory, [2**30 - 1] * 40).result == 40 * (2**30 - 1) % (2**30 + 1)


def test_a_modular_sum_goes_through_its_inner_factory():
    output = once(aggregators.ModularClippingSumFactory(-5, 10, SecureSumFactory(7)), [24, 9, 3])
    assert output.result == 7 + 7 + 3 - 15
    assert output.measurements["agg_process"]["secure_upper_clipped_count"] == 2


def test_masked_mean():
    mean = aggregators.build_federated_mean_masked("float32[4]", np.float32)
    values = [[0, 1, 1, 0], [1, 3, 0, 0], [NAN] * 4]
    np.testing.assert_array_equal(mean(values, [1, 3, 0]), [1, 2.5, 1, 0])
    assert (
        str(mean.type_signature)
        == "(<value={float32[4]}@CLIENTS,weight={float32}@CLIENTS> -> float32[4]@SERVER)"
    )


def test_secure_sums_of_integers_and_of_what_does_not_fit():
    result = once(SecureSumFactory(10, -3), [np.int8(x) for x in (-7, 4, 99)]).result
    assert (result, result.dtype) == (11, np.int8)
    with pytest.raises(ValueError, match="overflows int8"):
        once(SecureSumFactory(100), [np.int8(100)] * 2)
    with pytest.raises(ValueError, match=r"client 1: .*NaN"):
        once(SecureSumFactory(1.0), [0.5, NAN])


def test_private_noise_has_its_variance_and_differs_by_round_leaf_and_seed(backend):
    def noise(seed):
        factory = DifferentiallyPrivateFactory.gaussian_fixed(2.0, 4, 3.0, seed=seed)
        return results(factory.create(["float32[5000]"] * 2), [], 2).reshape(4, -1)

    draws = np.concatenate([noise(0), noise(1)])
    np.testing.assert_allclose(np.cov(draws) / 1.5**2, np.eye(8), atol=0.07)
    np.testing.assert_array_equal(noise(0), draws[:4])


def test_a_private_sum_drops_what_is_not_finite():
    assert once(DifferentiallyPrivateFactory.gaussian_fixed(0, 2, 1.0), [0.5, NAN, np.inf]).result == 0.25


def test_adaptive_privacy_splits_its_noise_between_the_two_queries():
    factory = DifferentiallyPrivateFactory.gaussian_adaptive(
        1.0, 10, 2.0, learning_rate=1, clipped_count_stddev=2
    )
    process = factory.create(np.float32)
    state, bounds = process.initialize(), []
    for _ in range(300):
        state, _, measurements = process.next(state, [])
        bounds.append(measurements["clipping_norm"])
    assert measurements["noise_stddev"] / bounds[-1] == pytest.approx((1 - 4.0**-2) ** -0.5)
    assert np.std(np.diff(np.log(bounds))) == pytest.approx(2 / 10, rel=0.12)


def test_the_private_bound_finds_the_median():
    process = DifferentiallyPrivateFactory.gaussian_adaptive(0, 4, 1.0, learning_rate=1).create(np.float32)
    bound = np.exp(3 * 0.25)  # After three steps half of the values are within it.
    assert results(process, [1.0, 2.0, 3.0, 40.0], 8)[-1] == pytest.approx((1 + 2 + 2 * bound) / 4)


@pytest.mark.parametrize(
    ("restart", "draws"), [(None, [1, 1, 2, 1, 2, 2, 3, 1]), (3, [1, 1, 2, 3, 3, 4, 5, 5])]
)
def test_tree_noise_totals_one_draw_for_each_binary_digit(restart, draws, backend):
    factory = DifferentiallyPrivateFactory.tree_aggregation(0.5, 1, 2.0, restart_every=restart)
    totals = np.cumsum(results(factory.create("float32[5000]"), [], 8), axis=0)
    np.testing.assert_allclose(np.var(totals, axis=1), draws, rtol=0.07)


VECTOR = np.random.default_rng(0).normal(size=1001).astype("f4")


@pytest.mark.parametrize("bits", [1, 3, np.int64(4), 8, 12])
def test_quantization_is_unbiased_and_within_a_step(bits):
    process, step = (
        StochasticQuantizationFactory(bits).create("float32[1001]"),
        np.ptp(VECTOR) / (2**bits - 1),
    )
    first, second = results(process, [VECTOR], 2)
    assert np.abs(first - VECTOR).max() <= 1.001 * step
    assert len(np.unique(first)) <= 2**bits
    assert not np.array_equal(first, second)
    assert np.abs(results(process, [VECTOR] * 100, 1) / 100 - VECTOR).max() < step / 4


@pytest.mark.parametrize(
    "factory", [StochasticQuantizationFactory(4), TopKFactory(1), HadamardTransformFactory()], ids=repr
)
def test_compression_keeps_structure_and_passes_on_nan(factory, backend):
    value = {"flat": np.full((3, 700), 2, "f4"), "scalar": np.float64(3), "none": np.zeros(0, "f4")}
    result = once(factory, [value, value]).result
    assert ft.type_from_tensors(result) == ft.type_from_tensors(value)
    ft.tree_map(lambda found, x: np.testing.assert_allclose(found, 2 * x, rtol=1e-5), result, value)
    assert np.isnan(once(factory, [{**value, "scalar": np.float64(np.nan)}]).result["scalar"])


def test_rotation_tames_an_outlier():
    value, plain = np.append(VECTOR, np.float32(300)), StochasticQuantizationFactory(4)
    errors = [
        np.linalg.norm(once(f, [value]).result - value) for f in (plain, HadamardTransformFactory(plain))
    ]
    assert errors[1] < errors[0] / 4


def test_top_k(backend):
    values = list(np.float32([[1, -5, 2, 4, 0], [3, 1, 0, -9, 2]]))
    np.testing.assert_array_equal(once(TopKFactory(0.3), values).result, [3, -5, 0, -5, 0])


@pytest.mark.parametrize(("fraction", "count"), [(1e-9, 1), (0.01, 11), (0.2, 201), (0.9, 901)])
def test_top_k_of_a_long_vector(fraction, count):
    expected = np.where(np.abs(VECTOR) >= np.sort(np.abs(VECTOR))[-count], VECTOR, 0)
    np.testing.assert_array_equal(once(TopKFactory(fraction), [VECTOR]).result, expected)


def test_top_k_of_a_vector_that_is_searched_and_not_sorted(backend):
    rng = np.random.default_rng(0)
    spread = (rng.normal(size=20_000) * 10.0 ** rng.uniform(-44, 37, 20_000)).astype("f4")
    spread[:3] = np.nan, np.inf, -np.inf
    for x in (spread, rng.integers(-20, 21, 20_000).astype("f4"), np.eye(1, 20_000, 7, "f4")[0]):
        found = once(TopKFactory(0.05), [x]).result
        np.testing.assert_array_equal(found, np.where(found == 0, 0, x))
        np.testing.assert_array_equal(np.sort(np.abs(found))[-1001:], [0, *np.sort(np.abs(x))[-1000:]])


def krum(rows, byzantine, selected):
    distances = np.sort(np.sum((rows[:, None] - rows) ** 2, -1), 1)
    return rows[np.argsort(distances[:, 1 : len(rows) - byzantine - 1].sum(1))[:selected]].mean(0)


ROBUST = [
    (aggregators.CoordinateMedianFactory(), lambda rows: np.median(rows, 0)),
    (aggregators.TrimmedMeanFactory(0.3), lambda rows: np.sort(rows, 0)[2:-2].mean(0)),
    (aggregators.KrumFactory(2), lambda rows: krum(rows, 2, 1)),
    (aggregators.KrumFactory(1, 3), lambda rows: krum(rows, 1, 3)),
]


@pytest.mark.parametrize(("factory", "rule"), ROBUST)
def test_robust_aggregators(factory, rule, backend):
    def aggregate(rows, weights=None):
        result = once(factory, [{"w": row[:4].reshape(2, 2), "b": row[4]} for row in rows], weights).result
        return np.append(result["w"], result["b"])

    rows = VECTOR[:40].reshape(8, 5)
    np.testing.assert_allclose(aggregate(rows), rule(rows), atol=1e-6)
    np.testing.assert_allclose(aggregate(rows, [0, 1, 2, 3, 4, 5, 6, 99]), rule(rows[1:]), atol=1e-6)
    np.testing.assert_array_equal(aggregate(rows, [0] * 8), 0)
    spoilt = aggregate([rows[0] * NAN, *rows[1:]])
    np.testing.assert_allclose(spoilt, rule(np.array([np.full(5, 1e9), *rows[1:]])), atol=1e-6)


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: clipping_factory(0, SumFactory()), ValueError),
        (lambda: clipping_factory(float("nan"), SumFactory()), ValueError),
        (lambda: clipping_factory(1, "mean"), TypeError),
        (lambda: clipping_factory(1, SumFactory()).create(np.float32, np.float32), TypeError),
        (lambda: clipping_factory(1, MeanFactory()).create(np.float32), TypeError),
        (lambda: zeroing_factory(1, SumFactory(), 3), ValueError),
        (lambda: MeanFactory(MeanFactory()), TypeError),
        (lambda: MeanFactory().create(np.int32, np.float32), TypeError),
        (lambda: MeanFactory().create(np.float32, "float32[2]"), TypeError),
        (lambda: SumFactory().create("float32[?]"), TypeError),
        (lambda: SumFactory().create("{float32}@CLIENTS"), TypeError),
        (lambda: SecureSumFactory(1.0, 1.0), ValueError),
        (lambda: aggregators.ModularClippingSumFactory(3, 3), ValueError),
        (lambda: aggregators.ModularClippingSumFactory(0, 3).create(np.int64), TypeError),
        (lambda: aggregators.TrimmedMeanFactory(0.5), ValueError),
        (lambda: StochasticQuantizationFactory(0), ValueError),
        (lambda: TopKFactory(10), ValueError),
        (lambda: PrivateQuantileEstimationProcess.no_noise(1.0, 1.5, 0.2), ValueError),
        (lambda: DifferentiallyPrivateFactory.gaussian_fixed(-1, 10, 1), ValueError),
        (lambda: DifferentiallyPrivateFactory.gaussian_fixed(1, 0, 1), ValueError),
        (lambda: DifferentiallyPrivateFactory.gaussian_adaptive(1, 10, clipped_count_stddev=0.5), ValueError),
    ],
)
def test_bad_arguments(make, error):
    with pytest.raises(error) as caught:
        make()
    assert isinstance(caught.value, ft.FedtypesError)
