import inspect
import subprocess
import sys

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import aggregators, build_unweighted_fed_avg, build_weighted_fed_avg
from fedtypes.learning import Model, ModelWeights, layers, losses
from fedtypes.learning.optimizers import build_adam, build_sgdm
from tests.algorithms.linear import (
    BATCH,
    CLIENTS,
    DIVERGING,
    MODEL,
    SIZES,
    START,
    assert_same,
    assert_weights,
    build_model,
    counting_model,
    errors,
    fed_avg_round,
    flat,
    gradient,
    iterates,
    make_client,
    run,
)

SGD = build_sgdm(0.1)
PLATEAU = algorithms.create_reduce_lr_on_plateau(0.1, window_size=1, patience=0, cooldown=0)
BUILDERS = {
    "weighted": lambda server: build_weighted_fed_avg(MODEL, SGD, server),
    "unweighted": lambda server: build_unweighted_fed_avg(MODEL, SGD, server),
    "no_nan": lambda server: build_weighted_fed_avg(
        MODEL, SGD, server, model_aggregator=aggregators.MeanFactory(no_nan_division=True)
    ),
    "median": lambda server: build_unweighted_fed_avg(
        MODEL, SGD, server, model_aggregator=aggregators.CoordinateMedianFactory()
    ),
    "prox": lambda server: algorithms.build_weighted_fed_prox(MODEL, 0.5, SGD, server),
    "sgd": lambda server: algorithms.build_fed_sgd(MODEL, server),
    "mime": lambda server: algorithms.build_weighted_mime_lite(MODEL, build_sgdm(0.1, 0.9), server),
    "fed_pa": lambda server: algorithms.build_fed_pa(MODEL, SGD, server, num_epochs=3),
    "adaptive": lambda server: algorithms.build_adaptive_fed_avg(MODEL, PLATEAU, PLATEAU, SGD, server),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("cohort", [[], [[], []], [DIVERGING]], ids=["nobody", "empty", "diverging"])
def test_a_round_without_weight_changes_nothing_and_says_so(name, cohort):
    process = BUILDERS[name](build_sgdm(1.0, momentum=0.9))
    before, _ = run(process, CLIENTS)
    after, metrics = process.next(before, cohort)
    assert_same(after.global_model_weights, before.global_model_weights)
    assert_same((after.finalizer, after.client_work.rule), (before.finalizer, before.client_work.rule))
    assert after.round_num == 2
    if name != "adaptive":
        assert metrics["finalizer"] == {"skipped": 1, "update_non_finite": 0}


@pytest.mark.parametrize("name", BUILDERS)
def test_empty_and_diverging_clients_add_nothing(name):
    process = BUILDERS[name](None)
    expected, clean = run(process, CLIENTS, CLIENTS)
    found, metrics = run(process, *[[DIVERGING, [], *CLIENTS]] * 2)
    assert_weights(process, found, flat(expected.global_model_weights))
    group = "during_training" if name == "adaptive" else "train"
    assert metrics[group] == pytest.approx({**clean[group], "non_finite_clients": 1})


def test_the_edges_hold_on_each_backend(backend):
    process = build_weighted_fed_avg(MODEL, SGD, build_sgdm(1.0))
    state, metrics = run(process, [], [[]], [DIVERGING, *CLIENTS, []])
    assert_weights(process, state, fed_avg_round(START, 0.1))
    assert (metrics["train"]["non_finite_clients"], metrics["finalizer"]["skipped"]) == (1, 0)


def test_an_aggregate_that_is_not_finite_is_refused():
    process = build_weighted_fed_avg(MODEL, build_sgdm(10.0), client_weighting=lambda metrics: 1e38)
    state, metrics = run(process, CLIENTS)
    assert_weights(process, state, START)
    assert metrics["finalizer"] == {"skipped": 1, "update_non_finite": 1}


def test_metrics_do_not_depend_on_the_batch_size():
    examples = ft.tree_map(lambda *parts: np.concatenate(parts), *CLIENTS[0])
    process = build_weighted_fed_avg(MODEL, build_sgdm(0.0))
    for size in (1, 4, 100):
        _, metrics = run(process, [ft.Dataset.from_tensor_slices(examples).batch(size)])
        assert list(metrics) == ["train", "aggregator", "finalizer"]
        assert metrics["train"]["loss"] == pytest.approx(np.mean(errors(START, examples) ** 2), rel=1e-5)
        assert metrics["train"]["num_examples"] == 9


@pytest.mark.parametrize(
    ("weighting", "weights"),
    [("uniform", [1, 1, 1]), (lambda metrics: np.sqrt(metrics["num_examples"]), np.sqrt(SIZES))],
)
def test_client_weighting(weighting, weights):
    process = build_weighted_fed_avg(MODEL, SGD, client_weighting=weighting)
    assert_weights(process, run(process, CLIENTS)[0], fed_avg_round(START, 0.1, weights))


def test_the_aggregator_may_be_a_factory_or_a_process():
    updates = [START - iterates(START, batches, 0.1)[-1] for batches in CLIENTS]
    expected = START - np.average([u * min(1, 0.3 / np.linalg.norm(u)) for u in updates], 0, SIZES)
    update_type = ft.learning.weights_type_from_model(MODEL).trainable
    for aggregator in (
        aggregators.clipping_factory(0.3, aggregators.MeanFactory()),
        aggregators.build_fixed_clip_norm_mean_process(clip_norm=0.3, model_update_type=update_type),
    ):
        process = build_weighted_fed_avg(MODEL, SGD, model_aggregator=aggregator)
        assert_weights(process, run(process, CLIENTS)[0], expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("name", ["weighted_fed_avg", "fed_sgd", "weighted_mime_lite", "fed_pa"])
def test_weights_of_other_dtypes_in_no_struct(name, dtype):
    def train(dtype):
        def forward(weights, batch, *, training, key):
            return batch["x"] @ weights.trainable

        model = Model(np.ones((3, 2), dtype), BATCH, forward, losses.MeanSquaredError())
        return run(getattr(algorithms, f"build_{name}")(model, SGD), CLIENTS)[
            0
        ].global_model_weights.trainable

    assert train(dtype).dtype == dtype
    np.testing.assert_allclose(train(dtype), train(np.float32), atol=5e-3)


def test_non_trainable_weights_are_averaged_outside_the_optimizer():
    model = counting_model()
    process = build_weighted_fed_avg(model, SGD, build_adam(0.001))
    weights = process.get_model_weights(run(process, [*CLIENTS, DIVERGING], [])[0])
    assert ft.type_from_tensors(weights) == ft.learning.weights_type_from_model(model)
    found = weights.non_trainable
    assert (found["batches"], found["mask"], found["flag"]) == (2**40 + 2, -np.inf, True)
    expected = np.average([batches[-1]["x"][0] for batches in CLIENTS], 0, SIZES)
    np.testing.assert_allclose(found["last"], expected, atol=2e-3)


def test_frozen_weights_never_change():
    model = counting_model()
    process = build_weighted_fed_avg(model, SGD, non_trainable="frozen")
    assert_same(
        run(process, CLIENTS)[0].global_model_weights.non_trainable, model.initial_weights.non_trainable
    )


def test_keys_differ_by_seed_round_client_and_batch():
    def forward(weights, batch, *, training, key):
        draws = np.concatenate([weights.non_trainable[1:], ft.ops.random.uniform(key, [1])])
        return ft.learning.ForwardOutput(batch["x"] @ weights.trainable, non_trainable=draws)

    weights = ModelWeights(np.ones((3, 2), "f4"), np.zeros(2, "f4"))
    model = Model(weights, BATCH, forward, losses.MeanSquaredError())

    def draws(seed):
        process = build_weighted_fed_avg(model, SGD, local_weights=["non_trainable"], seed=seed)
        state, fresh = process.initialize(), [process.initialize_client()] * 2
        for _ in range(2):
            state, _, kept = process.next(state, [CLIENTS[2]] * 2, fresh)
            yield from flat([client.local_weights for client in kept])

    assert list(draws(0)) == list(draws(0))
    assert len({*draws(0), *draws(1)}) == 16


def test_schedules_follow_the_round_number(backend):
    process = algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        MODEL, lambda n: 0.1 * 0.5**n, server_learning_rate_fn=lambda n: np.where(n < 2, 1.0, 0.3)
    )
    state, metrics = run(process, CLIENTS, [], CLIENTS)
    first = fed_avg_round(START, 0.1)
    assert_weights(process, state, first + 0.3 * (fed_avg_round(first, 0.025) - first))
    assert metrics["finalizer"]["learning_rate"] == pytest.approx(0.3)
    assert process.next(server_state=state, federated_dataset=CLIENTS).state.round_num == 4


def test_constant_schedules_keep_the_rest_of_their_optimizers():
    scheduled = algorithms.build_weighted_fed_avg_with_optimizer_schedule(
        MODEL, 0.1, build_sgdm(7.0, 0.9), build_adam, server_learning_rate_fn=0.05
    )
    plain = build_weighted_fed_avg(MODEL, build_sgdm(0.1, 0.9), build_adam(0.05))
    expected = run(plain, CLIENTS, CLIENTS)[0].global_model_weights
    assert_weights(scheduled, run(scheduled, CLIENTS, CLIENTS)[0], flat(expected))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"model": lambda: MODEL}, TypeError, "expected a Model"),
        ({"client_optimizer": build_sgdm}, TypeError, "`client_optimizer` must be an optimizer"),
        ({"server_optimizer": 1.0}, TypeError, "`server_optimizer` must be an optimizer"),
        ({"aggregator": None}, TypeError, "did you mean 'model_aggregator'"),
        ({"model_aggregator": aggregators.MeanFactory}, TypeError, "call it"),
        ({"model_aggregator": aggregators.SumFactory()}, TypeError, "takes no weights"),
        ({"client_weighting": "batches"}, ValueError, "client_weighting"),
        ({"client_weighting": lambda metrics: metrics}, TypeError, "must return one number"),
        ({"non_trainable": "keep"}, ValueError, "non_trainable"),
        ({"local_weights": ["head"]}, ValueError, "dense/kernel"),
        ({"seed": 0.5}, TypeError, "`seed` must be an integer"),
    ],
)
def test_bad_arguments(options, error, text):
    with pytest.raises(error, match=text) as caught:
        build_weighted_fed_avg(**{"model": MODEL, "client_optimizer": SGD, **options})
    assert isinstance(caught.value, ft.FedtypesError)


def test_the_signature_spells_out_the_options():
    assert {"model_aggregator", "seed"} <= inspect.signature(algorithms.build_scaffold).parameters.keys()


def test_dropout_changes_training_and_is_reproducible():
    model = build_model(layers.Dropout(0.5))
    a, b, c = (run(build_weighted_fed_avg(model, SGD, seed=seed), CLIENTS)[0] for seed in (1, 1, 2))
    assert_same(a, b)
    assert not np.allclose(flat(a.global_model_weights), flat(c.global_model_weights))


def test_building_never_loads_the_runtime():
    code = (
        "import sys, fedtypes as ft; from fedtypes.learning import *;"
        "model = from_layers([layers.Dense(1)], ('float32[?,2]', 'float32[?,1]'), losses.MeanSquaredError());"
        "ft.algorithms.build_scaffold(model, optimizers.build_sgdm(), optimizers.build_adam(0.1));"
        "assert not {'numba', 'fedtypes.runtime', 'dp_accounting'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_batch_without_rows_is_a_step_with_a_gradient_of_zero():
    full, empty = make_client(0, 4, 0)
    process = build_weighted_fed_avg(MODEL, build_sgdm(0.1, momentum=0.5))
    step = 0.1 * gradient(START, full)
    assert_weights(process, run(process, [[full, empty]])[0], START - 1.5 * step)
