"""Algorithms without recorded cases, against their rules in plain NumPy."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import create_reduce_lr_on_plateau
from fedtypes.learning import layers, losses
from fedtypes.learning.optimizers import build_adam, build_sgdm
from tests.algorithms.linear import (
    CLIENTS,
    DIVERGING,
    MODEL,
    SIZES,
    START,
    assert_same,
    assert_weights,
    fed_avg_round,
    flat,
    gradient,
    iterates,
    run,
)

SGD = build_sgdm(0.1)


def test_fed_prox(backend):
    process, w = algorithms.build_weighted_fed_prox(MODEL, 2.0, SGD), START
    for _ in range(2):
        w = np.average([iterates(w, c, 0.1, lambda v, w=w: 2 * (v - w))[-1] for c in CLIENTS], 0, SIZES)
    assert_weights(process, run(process, CLIENTS, CLIENTS)[0], w)


def test_mime_lite_decays_the_servers_weights_into_its_momentum():
    process = algorithms.build_weighted_mime_lite(MODEL, build_sgdm(0.1, 0.9, weight_decay=0.3))
    w, m = START, 0
    for _ in range(3):
        ends = [iterates(w, c, 0.1, lambda v, m=m: 0.9 * m + 0.3 * v)[-1] for c in CLIENTS]
        full = sum(len(b["x"]) * gradient(w, b) for c in CLIENTS for b in c) / sum(SIZES)
        w, m = np.average(ends, 0, SIZES), 0.9 * m + full + 0.3 * w
    assert_weights(process, run(process, *[CLIENTS] * 3)[0], w)


@pytest.mark.parametrize("population", [5, None])
def test_scaffold(population, backend):
    process = algorithms.build_scaffold(MODEL, SGD, build_sgdm(0.8), num_clients=population)
    state, store = process.initialize(), ft.simulation.ClientStateStore(process.initialize_client)
    w, c, own = START, 0, {}
    for cohort in ([0, 1], [1, 2], [0], [0, 1, 2]):
        state, _, kept = process.next(state, [CLIENTS[i] for i in cohort], store.get(cohort))
        store.update(cohort, kept)
        drifts = {i: c - own.get(i, 0) for i in cohort}
        ends = [iterates(w, CLIENTS[i], 0.1, lambda _, d=d: d)[-1] for i, d in drifts.items()]
        for i, end in zip(cohort, ends):
            own[i] = own.get(i, 0) - c + (w - end) / (0.1 * len(CLIENTS[i]))
        w, c = w + 0.8 * (np.mean(ends, 0) - w), sum(own.values()) / (population or len(own))
        assert_weights(process, state, w)
    for i, kept in store.items():
        np.testing.assert_allclose(flat(kept.variate), own[i], atol=1e-5)


def test_scaffold_under_momentum_keeps_the_scale_of_a_gradient():
    process = algorithms.build_scaffold(MODEL, build_sgdm(1e-3, 0.9))
    (kept,) = process.next(
        process.initialize(), [CLIENTS[1] * 4], [process.initialize_client()]
    ).client_states
    np.testing.assert_allclose(flat(kept.variate), gradient(START, CLIENTS[1][0]), atol=0.02)


def test_scaffold_refuses_a_client_optimizer_that_rescales_gradients():
    with pytest.raises(ValueError, match="must be linear"):
        algorithms.build_scaffold(MODEL, build_adam(0.01))


def test_scaffold_clients_without_an_update_keep_their_state():
    process = algorithms.build_scaffold(MODEL, SGD)
    before, _, kept = process.next(process.initialize(), CLIENTS[:2], [process.initialize_client()] * 2)
    after, _, again = process.next(before, [[], DIVERGING], kept)
    assert_same(list(again), list(kept))
    assert_same(after.client_work.rule, before.client_work.rule)


def dense_posterior_delta(w, batches, epochs, burn_in, shrinkage):
    steps = np.reshape(iterates(w, batches * epochs, 0.1), (epochs, len(batches), -1))
    samples = steps.mean(1)[burn_in:]
    r = 1 / (1 + (len(samples) - 1) * shrinkage)
    covariance = r * np.eye(len(w)) + ((1 - r) * np.cov(samples.T) if len(samples) > 1 else 0)
    return np.linalg.solve(covariance, samples.mean(0) - w), steps[-1, -1] - w


@pytest.mark.parametrize(("burn_in", "shrinkage"), [(1, 3.0), (1, 0.0), (4, 3.0)])
def test_fed_pa_equals_the_dense_solve(burn_in, shrinkage, backend):
    options = {"num_epochs": 5, "burn_in_epochs": burn_in, "burn_in_rounds": 1, "shrinkage": shrinkage}
    process = algorithms.build_fed_pa(MODEL, SGD, **options)
    state, metrics = run(process, CLIENTS)
    w = fed_avg_round(START, 0.1, clients=[c * 5 for c in CLIENTS])
    assert_weights(process, state, w)
    assert metrics["train"]["model_delta_correction_l2_norm"] == 0

    state, metrics = process.next(server_state=state, federated_dataset=CLIENTS)
    deltas, plain = np.swapaxes([dense_posterior_delta(w, c, 5, burn_in, shrinkage) for c in CLIENTS], 0, 1)
    assert_weights(process, state, w + np.average(deltas, 0, SIZES))
    correction = np.average(np.linalg.norm(deltas - plain, axis=1), 0, SIZES)
    assert metrics["train"]["model_delta_correction_l2_norm"] == pytest.approx(correction, rel=1e-4)


def test_fed_pa_without_samples_and_with_the_masked_mean():
    blind = [{"x": b["x"] * np.float32([0, 1, 1]), "y": b["y"]} for b in CLIENTS[0]]
    process = algorithms.build_fed_pa(MODEL, SGD, num_epochs=1, burn_in_epochs=1, masked_mean=True)
    state, metrics = run(process, [blind, CLIENTS[1]])
    expected = fed_avg_round(START, 0.1, [9, 3], [blind, CLIENTS[1]])
    expected[:2] = iterates(START, CLIENTS[1], 0.1)[-1][:2]
    assert_weights(process, state, expected)
    assert metrics["train"]["model_delta_zeros_percent"] == pytest.approx(25 * 9 / 12)


def rates(record, values):
    found = []
    for value in values:
        record = record.update(value)
        found.append(record.learning_rate)
    return found


@pytest.mark.parametrize(
    ("options", "values", "expected"),
    [
        ({"window_size": 3, "cooldown": 0}, [3, 3, 6], [0.5, 0.25, 0.25]),
        ({"window_size": 2}, [1] * 7, [1, 1, 0.5, 0.5, 0.25, 0.25, 0.125]),
        ({"window_size": 1, "cooldown": 0, "min_lr": 0.4}, [1] * 4, [1, 0.5, 0.4, 0.4]),
        ({"window_size": 1, "cooldown": 0, "min_delta": 0.5}, [2, 1.5, 1], [1, 0.5, 0.5]),
        ({"window_size": 1, "cooldown": 0, "minimize": False}, [0, 1, 2, 1], [0.5, 0.5, 0.5, 0.25]),
        ({"window_size": 1, "cooldown": 0, "patience": 2}, [2, 3, 1, 3, 3], [1, 1, 1, 1, 0.5]),
        ({"min_lr": 2}, [1], [2]),
    ],
)
def test_the_rate_falls_on_a_plateau(options, values, expected):
    record = create_reduce_lr_on_plateau(1.0, **{"decay_factor": 0.5, "patience": 1, **options})
    assert rates(record, values) == pytest.approx(expected)
    assert ft.numpy_computation(lambda: rates(record, values))() == pytest.approx(expected)


def line_and_clients():
    dense = layers.Dense(1, kernel_initializer="zeros")
    model = ft.learning.from_layers([dense], ("float32[?,1]", "float32[?,1]"), losses.MeanSquaredError())
    batch = np.float32([[0], [1]]), np.float32([[1], [4]])
    return model, [[batch], [batch, batch]]


def test_adaptive_fed_avg(backend):
    model, clients = line_and_clients()
    record = create_reduce_lr_on_plateau(0.1)
    process = algorithms.build_adaptive_fed_avg(model, record, record)
    state = process.initialize()
    for expected in ([8.5, 7.31, 0.606667, 0.74], [3.553889, 3.102091, 1.011778, 1.169022]):
        state, metrics = process.next(server_state=state, federated_dataset=clients)
        losses_ = [metrics[phase]["loss"] for phase in ("before_training", "during_training")]
        assert [*losses_, *flat(process.get_model_weights(state))] == pytest.approx(expected, rel=1e-5)


def test_adaptive_rates_decay_after_the_step_from_the_loss_before_training():
    model, clients = line_and_clients()
    eager = {"window_size": 2, "patience": 1, "cooldown": 0}
    client, server = (create_reduce_lr_on_plateau(0.1, decay_factor=f, **eager) for f in (0.0, 0.5))
    process = algorithms.build_adaptive_fed_avg(model, client, server)
    state, _ = run(process, clients)
    assert_weights(process, state, [0.606667, 0.74])
    for record, rate in ((state.client_work.rule, 0), (state.finalizer["lr_callback"], 0.05)):
        assert (record.learning_rate, record.metrics_window[-1]) == pytest.approx((rate, 8.5))
    # At a client rate of 0, the mean update is 5/3 gradients.
    misses = np.array([0.74 - 1, 0.606667 + 0.74 - 4])
    expected = [0.606667, 0.74] - 0.05 * 5 / 3 * np.array([misses[1], misses.sum()])
    assert_weights(process, process.next(state, clients).state, expected)
    with pytest.raises(ValueError, match="cannot monitor 'accuracy'"):
        algorithms.build_adaptive_fed_avg(model, client, create_reduce_lr_on_plateau(0.1, "accuracy"))


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_kmeans(shape, backend):
    process = algorithms.build_fed_kmeans(3, shape, random_seed=4)
    points = np.random.default_rng(0).normal(size=(20, *shape)).astype("f4")
    parts = [points[:7], points[7:], points[:0], points[:1] * np.nan]
    state = process.initialize()
    totals, sizes = process.get_model_weights(state).reshape(3, -1).astype("f8"), np.ones((3, 1))
    for _ in range(3):
        distances = np.sum((points.reshape(20, 1, -1) - totals / sizes) ** 2, -1)
        members = np.eye(3)[distances.argmin(1)].T
        totals, sizes = totals + members @ points.reshape(20, -1), sizes + members.sum(1, keepdims=True)
        state, metrics = process.next(state, [ft.Dataset.from_tensor_slices(part) for part in parts])
        np.testing.assert_allclose(process.get_model_weights(state).reshape(3, -1), totals / sizes, atol=1e-5)
        expected = {"inertia": distances.min(1).sum(), "num_examples": 20, "non_finite_clients": 1}
        assert metrics["train"] == pytest.approx(expected, rel=1e-5)


def test_the_seed_of_kmeans_may_be_a_pair():
    seeds = [(1, 2), (1, 2), (1, 3), (2, 2)]
    first = [algorithms.build_fed_kmeans(1, (), seed).initialize().global_model_weights[0] for seed in seeds]
    assert first[0] == first[1] and len(set(first)) == 3
