"""The parts that can send everything through secure sums, against their plain twins."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.algorithms.aggregators import DifferentiallyPrivateFactory as Private
from fedtypes.algorithms.aggregators import PrivateQuantileEstimationProcess as Quantile
from fedtypes.algorithms.aggregators import SecureSumFactory, SumFactory
from fedtypes.learning import layers, losses

VALUES = [[3.0, 4.0], [0.2, 0.0], [-0.1, 0.3]]
BATCH = dict.fromkeys("xy", "float32[?,1]")
SECURE = SecureSumFactory(100.0)


def assert_close(first, second):
    for a, b in zip(ft.tree_leaves(first), ft.tree_leaves(second), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda add: aggregators.clipping_factory(1.0, add),
        lambda add: aggregators.zeroing_factory(1.0, add),
        lambda add: aggregators.clipping_factory(Quantile.no_noise(0.25, 0.8, 0.2, sum_factory=add), add),
        lambda add: Private.gaussian_fixed(1.0, 3, 1.0, sum_factory=add),
        lambda add: Private.gaussian_adaptive(1.0, 3, 0.25, sum_factory=add),
        lambda add: Private.tree_aggregation(1.0, 3, 1.0, sum_factory=add),
    ],
)
def test_a_secure_aggregator_gives_what_its_plain_twin_does(make):
    plain, secure = (make(add).create("float32[2]") for add in (SumFactory(), SECURE))
    ft.testing.assert_policy(secure.next, secure_aggregation_only=True)
    assert (
        not any(flow.is_secure for flow in ft.analyze_flow(plain.next))
        and plain.mechanism == secure.mechanism
    )
    states = plain.initialize(), secure.initialize()
    for cohort in (VALUES, [], VALUES[:2]):
        first, second = plain.next(states[0], cohort), secure.next(states[1], cohort)
        states = first.state, second.state
        assert_close((first.state, first.result), (second.state, second.result))
        for name in {"clipped_count", "zeroed_count"} & set(first.measurements):
            assert first.measurements[name] == second.measurements[name]


def test_rounding_never_takes_a_private_value_beyond_its_clip():
    coarse = SecureSumFactory(2.0**25)  # Its levels are 1/64 apart.
    process = Private.gaussian_fixed(0.0, 1, 1.0, sum_factory=coarse).create("float32[16]")
    for value in np.random.default_rng(0).normal(size=(20, 16)):
        assert 0.9 < np.linalg.norm(process.next(process.initialize(), [value]).result) <= 1


@pytest.mark.parametrize("add", [aggregators.StochasticQuantizationFactory(1), SecureSumFactory(2.0, 1.0)])
def test_a_sum_that_could_enlarge_a_private_value_is_refused(add):
    with pytest.raises(ValueError, match="must keep the bound"):
        Private.gaussian_fixed(1.0, 3, 1.0, sum_factory=add)


@pytest.mark.parametrize("weighting", ["num_examples", "uniform"])
def test_secure_evaluation_is_right_or_raises(weighting):
    dense = layers.Dense(1, kernel_initializer="zeros")
    model = ft.learning.from_layers([dense], BATCH, losses.MeanSquaredError())
    evaluate = ft.algorithms.build_fed_eval(model, client_weighting=weighting, metrics_aggregator=SECURE)
    ft.testing.assert_policy(evaluate.next, secure_aggregation_only=True)
    data = [[{"x": np.ones((n, 1)), "y": np.full((n, 1), y)}] for n, y in ((1, 2.0), (3, 0.0), (1, 20.0))]
    found = evaluate(model.initial_weights, data[:2])
    assert_close((found["loss"], found["num_examples"]), (2 if weighting == "uniform" else 1, 4))
    with pytest.raises(ValueError, match="beyond the thresholds"):
        evaluate(model.initial_weights, data)


def test_evaluation_refuses_a_sum_whose_state_it_would_lose():
    class Counting:
        def create(self, value_type):
            start = ft.federated_computation(lambda: ft.federated_value(0, ft.SERVER))

            @ft.federated_computation("int32@SERVER", ft.type_at_clients(value_type))
            def step(calls, x):
                return ft.MeasuredProcessOutput(
                    ft.federated_map(lambda n: n + 1, calls), ft.federated_sum(x), calls
                )

            return ft.AggregationProcess(start, step)

    model = ft.learning.from_layers([layers.Dense(1)], BATCH, losses.MeanSquaredError())
    with pytest.raises(TypeError, match="keep no state"):
        ft.algorithms.build_fed_eval(model, metrics_aggregator=Counting())


def test_secure_kmeans_finds_the_same_centroids():
    points = [list(each) for each in np.random.default_rng(0).normal(size=(3, 5, 2))]
    plain = ft.algorithms.build_fed_kmeans(2, [2])
    secure = ft.algorithms.build_fed_kmeans(2, [2], sum_aggregator=SECURE, metrics_aggregator=SECURE)
    ft.testing.assert_policy(secure.next, secure_aggregation_only=True)
    first, second = (process.next(process.initialize(), points) for process in (plain, secure))
    assert second.metrics["train"].pop("metrics_aggregator")["secure_upper_clipped_count"] == 0
    assert_close(plain.get_model_weights(first.state), secure.get_model_weights(second.state))
    assert_close(first.metrics["train"], second.metrics["train"])


def test_the_example_is_secure_learns_and_has_an_epsilon(capsys):
    pytest.importorskip("dp_accounting")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "private_and_secure.py"))
    ft.testing.assert_policy(example["process"].next, secure_aggregation_only=True)
    example["main"]()
    accuracy, privacy = capsys.readouterr().out.splitlines()
    assert float(accuracy.split()[-1].rstrip("%")) > 80 and 0 < float(privacy.split()[2]) < 5
