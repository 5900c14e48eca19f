"""What a rule of one's own may ask for."""

import attrs
import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.learning import ForwardOutput, Model, ModelWeights, layers, losses, optimizers
from tests.algorithms.linear import (
    BATCH,
    CLIENTS,
    MODEL,
    START,
    assert_weights,
    build_model,
    fed_avg_round,
    run,
)

SGD = optimizers.build_sgdm(0.1)


def changing(change, first_state=None):
    """FedAvg, whose result goes through `change(result, task)`."""

    class Rule(algorithms.ClientRule):
        def initial_server_state(self, model):
            return np.int32(0)

        def initial_client_state(self, model):
            return first_state

        def run(self, task):
            return change(task.train(SGD.next, task.optimizer_state(SGD))[0], task)

        def conclude(self, model, server_state, report, weights):
            return server_state + 1, {"report": report}

    return Rule()


def test_num_examples_counts_without_metrics():
    rule = changing(lambda result, task: result._replace(metrics=task.model.zero_metrics(), num_examples=4))
    process = algorithms.build_algorithm(MODEL, rule)
    state, measured = run(process, CLIENTS)
    assert_weights(process, state, fed_avg_round(START, 0.1, [4, 4, 4]))
    assert (state.client_work.rule, measured["train"]["num_examples"]) == (1, 12)
    assert np.isnan(measured["train"]["loss"])


def test_added_metrics_are_summed():
    rule = changing(lambda result, _: result._replace(metrics={**result.metrics, "visits": np.float32(1)}))
    assert run(algorithms.build_algorithm(MODEL, rule), CLIENTS)[1]["train"]["visits"] == 3


@pytest.mark.parametrize(
    ("fields", "first_state", "options", "message"),
    [
        ({"metrics": {}}, None, {}, r"lack \['loss', 'num_examples'\]"),
        ({}, np.int32(0), {}, "has no `client_state`"),
        ({"client_state": np.int32(1)}, None, {}, "has a `client_state`, and clients keep none"),
        ({"client_state": np.int32(1)}, None, {"local_weights": "dense/bias"}, "has a `client_state`"),
        ({"client_state": {"b": 1}}, {"a": 0}, {}, "`client_state` of the result is unlike"),
        ({"client_state": np.int32(1)}, np.int32(0), {"local_weights": "dense/bias"}, "keeps a state"),
    ],
)
def test_a_result_that_cannot_serve_names_the_cause(fields, first_state, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        algorithms.build_algorithm(MODEL, changing(lambda r, _: r._replace(**fields), first_state), **options)


def test_each_pass_draws_its_own_masks():
    def three_passes(result, task):
        tasks = [
            task,
            task,
            attrs.evolve(task, weights=result.weights),
            attrs.evolve(task, weights=result.weights),
        ]
        return result._replace(
            report=[t.train(lambda s, w, g: (s, w), ())[0].metrics["loss"].total for t in tasks]
        )

    process = algorithms.build_algorithm(build_model(layers.Dropout(0.5)), changing(three_passes))
    assert len(set(run(process, CLIENTS)[1]["train"]["report"])) == 4


@pytest.mark.parametrize(
    "first", [np.int64(2**62 + 1), np.int64(-(2**62) - 3), np.uint64(2**64 - 9), np.int8(99)]
)
@pytest.mark.parametrize("simple", [False, True])
def test_integer_weights_keep_every_bit(first, simple):
    def forward(weights, batch, *, training, key):
        return ForwardOutput(batch["x"] @ weights.trainable, non_trainable=weights.non_trainable + 1)

    model = Model(ModelWeights(np.ones((3, 2), "f4"), first), BATCH, forward, losses.MeanSquaredError())
    if simple:
        state, _ = run(algorithms.simple_fedavg.build_federated_averaging_process(model), [CLIENTS[0]] * 2)
    else:
        state, _ = run(algorithms.build_weighted_fed_avg(model, SGD), [CLIENTS[0]] * 2)
    found = (state.model if simple else state.global_model_weights).non_trainable
    assert (int(found), found.dtype) == (int(first) + 3, first.dtype)
