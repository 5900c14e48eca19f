"""What the algorithms owe to the runtime: no needless compilation, flat memory, and the same bits."""

import tracemalloc

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import aggregators
from fedtypes.algorithms.aggregators import DifferentiallyPrivateFactory as Private
from fedtypes.learning import layers
from fedtypes.learning.optimizers import build_adam, build_sgdm
from tests.algorithms.linear import CLIENTS, MODEL, assert_same, build_model, flat, run

MEAN = aggregators.MeanFactory()
QUANTIZED = aggregators.HadamardTransformFactory(aggregators.StochasticQuantizationFactory(4))


def median_of(start):
    return aggregators.PrivateQuantileEstimationProcess.no_noise(start, 0.5, 0.2)


@pytest.mark.parametrize(
    "make_aggregator",
    [
        lambda bound, noise, seed: aggregators.clipping_factory(bound, MEAN),
        lambda bound, noise, seed: aggregators.zeroing_factory(median_of(bound), MEAN),
        lambda bound, noise, seed: Private.gaussian_adaptive(noise, 3, bound, seed=seed),
    ],
    ids=["clipping", "zeroing", "private"],
)
def test_new_rates_bounds_noise_and_seeds_compile_nothing(make_aggregator, tmp_path, monkeypatch):
    def train(rate, bound, noise, seed):
        aggregator = make_aggregator(bound, noise, seed)
        process = algorithms.build_weighted_fed_prox(
            MODEL,
            noise,
            build_sgdm(rate),
            build_adam(rate),
            model_aggregator=aggregator,
            client_weighting="uniform",
            seed=seed,
        )
        return flat(run(process, CLIENTS)[0].global_model_weights)

    with ft.LocalExecutor(backend="numba"):
        first = train(0.1, 0.7, 0.3, 5)
        monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path))
        for settings in ((1.0, 1.0, 0.0, 0), (0.5, 2.0, 1.0, 2**63)):
            assert not np.array_equal(train(*settings), first)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("factory", "streams"),
    [
        (aggregators.clipping_factory(median_of(1.0), aggregators.SumFactory()), True),
        (aggregators.zeroing_factory(median_of(1.0), QUANTIZED), True),
        (Private.gaussian_adaptive(1.0, 100), True),
        (aggregators.CoordinateMedianFactory(), False),
    ],
    ids=["clipping", "quantization", "private", "median"],
)
def test_all_but_robust_aggregators_stream(factory, streams):
    process = factory.create("float32[4096]")

    @ft.federated_computation(process.state_type, "{float32}@CLIENTS")
    def aggregate(state, scales):
        return process.next(state, ft.federated_map(lambda x: x * np.arange(4096, dtype="f4"), scales))

    with ft.LocalExecutor(devices=1, backend="numba"):
        state = aggregate(process.initialize(), [1.0]).state
        tracemalloc.start()
        aggregate(state, [1.0] * 500)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (peak < 500 * 4096 * 4 / 8) == streams


def test_random_algorithms_give_the_same_bits_on_any_number_of_devices():
    aggregator = aggregators.clipping_factory(median_of(1.0), aggregators.MeanFactory(QUANTIZED))
    process = algorithms.build_scaffold(
        build_model(layers.Dropout(0.3)), build_sgdm(0.1), model_aggregator=aggregator
    )

    def train(devices):
        with ft.LocalExecutor(devices=devices, backend="numba"):
            state, kept = process.initialize(), [process.initialize_client()] * 33
            for _ in range(2):
                state, metrics, kept = process.next(state, CLIENTS * 11, kept)
        return state, metrics, list(kept)

    assert_same(train(2), train(1))
    assert_same(train(8), train(1))
