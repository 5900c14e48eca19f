import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.learning import layers
from fedtypes.learning.optimizers import build_adamw, build_sgdm
from tests.algorithms.linear import (
    CLIENTS,
    MODEL,
    SIZES,
    START,
    assert_same,
    assert_weights,
    build_model,
    errors,
    flat,
    iterates,
)

SGD = build_sgdm(0.1)


def train(process, rounds):
    state, kept = process.initialize(), [process.initialize_client()] * 3
    for _ in range(rounds):
        state, _, kept = process.next(state, CLIENTS, client_states=kept)
    return state, kept


def test_a_personal_bias_stays_on_its_client_and_evaluation_uses_it(backend):
    process = algorithms.build_weighted_fed_avg(MODEL, SGD, local_weights=["dense/bias"])
    state, kept = train(process, 2)
    own = np.tile(START, (3, 1))
    for _ in range(2):
        own = np.array([iterates(w, c, 0.1)[-1] for w, c in zip(own, CLIENTS)])
        own[:, :6] = np.average(own[:, :6], 0, SIZES)
    assert_weights(process, state, [*own[0, :6], *START[6:]])
    np.testing.assert_allclose([client.local_weights["dense/bias"] for client in kept], own[:, 6:], atol=1e-6)

    evaluate = algorithms.build_fed_eval(MODEL, local_weights=["dense/bias"])
    expected = np.mean(np.concatenate([errors(w, b) for w, c in zip(own, CLIENTS) for b in c]) ** 2)
    assert evaluate(process.get_model_weights(state), CLIENTS, kept)["loss"] == pytest.approx(
        expected, rel=1e-5
    )


def test_a_new_client_starts_from_the_weights_that_were_set():
    process = algorithms.build_weighted_fed_avg(MODEL, build_sgdm(0.0), local_weights=["dense"])
    pretrained = ft.tree_map(lambda w: w + 5, MODEL.initial_weights)
    state = process.set_model_weights(process.initialize(), pretrained)
    (kept,) = process.next(state, CLIENTS[:1], [process.initialize_client()]).client_states
    np.testing.assert_array_equal(flat(kept.local_weights), flat(pretrained))


def test_fed_bn_leaves_the_servers_normalization_alone():
    model = build_model(layers.BatchNormalization())
    server = build_adamw(0.1, weight_decay=0.5)
    process = algorithms.build_weighted_fed_avg(model, SGD, server, local_weights=["batch_norm*"])
    state, kept = train(process, 1)
    before, after = map(model.weights_by_name, (model.initial_weights, process.get_model_weights(state)))
    local = kept[0].local_weights
    assert len(local) == 4
    assert_same({name: after[name] for name in local}, {name: before[name] for name in local})
    assert not any(np.array_equal(local[name], before[name]) for name in local)
    assert not np.array_equal(after["dense/kernel"], before["dense/kernel"])


@pytest.mark.parametrize("name", ["fed_sgd", "scaffold", "weighted_mime_lite", "fed_pa"])
def test_algorithms_that_would_upload_them_refuse(name):
    with pytest.raises(ValueError, match="none can be local"):
        getattr(algorithms, f"build_{name}")(MODEL, SGD, local_weights=["dense/bias"])
