"""Hierarchical FedAvg, against its worked value and plain NumPy."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms import ClientInput, attacks, build_hierarchical_fed_avg
from fedtypes.learning import Model
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms import linear
from tests.algorithms.linear import (
    CLIENTS,
    DIVERGING,
    MODEL,
    SIZES,
    START,
    assert_weights,
    fed_avg_round,
    flat,
    run,
)

SGD = build_sgdm(0.1)


def on_edges(*edges):
    return [ClientInput(data, {"edge": edge}) for edge, clients in enumerate(edges) for data in clients]


def test_worked_value():
    def forward(weights, batch, *, training, key):
        return batch["x"] * np.square(weights.trainable - batch["y"])

    first, second = (
        [{"x": np.full(n, a, "f4"), "y": np.full(n, c, "f4")}] * 2 for n, a, c in [(1, 0.5, 1), (3, 1, 3)]
    )
    model = Model(np.float32(0), dict.fromkeys("xy", "float32[?]"), forward, lambda y, loss: loss)
    process = build_hierarchical_fed_avg(model, SGD, num_edges=2, edge_rounds=2)
    assert_weights(process, run(process, on_edges([first, second], [first]))[0], [1.222975])


def test_ragged_clients_that_take_turns(backend):
    process = build_hierarchical_fed_avg(MODEL, SGD, build_sgdm(0.5), num_edges=3, edge_rounds=2)
    state, w = process.initialize(), START
    for edges in ([[0, 1], [], [2]], [[2], [1], []]):
        cohort = on_edges(*([CLIENTS[i] for i in ids] + [DIVERGING] for ids in edges))
        state, metrics = process.next(state, cohort)
        models, sizes = [], []
        for ids in filter(None, edges):
            own = w
            for _ in range(2):
                own = fed_avg_round(own, 0.1, [SIZES[i] for i in ids], [CLIENTS[i] for i in ids])
            models.append(own)
            sizes.append(sum(SIZES[i] for i in ids))
        w = (w + np.average(models, 0, sizes)) / 2
        assert_weights(process, state, w)
        assert metrics["train"]["non_finite_clients"] == 3


@pytest.mark.parametrize(
    "model", [linear.counting_model(), linear.build_model(ft.learning.layers.BatchNormalization())]
)
def test_one_edge_is_so_many_rounds_of_fed_avg_also_for_non_trainable_weights(model):
    plain, clients = (
        ft.algorithms.build_weighted_fed_avg(model, SGD),
        [CLIENTS[0], linear.make_client(5, 2, 3, 2)],
    )
    for rounds in (1, 3):
        process = build_hierarchical_fed_avg(model, SGD, num_edges=1, edge_rounds=rounds)
        found = process.get_model_weights(run(process, on_edges(clients))[0])
        expected = plain.get_model_weights(run(plain, *[clients] * rounds)[0])
        np.testing.assert_allclose(flat(found), flat(expected), rtol=0, atol=2e-3)


def test_an_attack_strikes_in_each_edge_round():
    process = build_hierarchical_fed_avg(MODEL, SGD, num_edges=1, edge_rounds=2, attack=attacks.SignFlip())
    w = START
    for _ in range(2):
        w = 2 * w - fed_avg_round(w, 0.1, [1], CLIENTS[:1])
    assert_weights(process, run(process, [ClientInput(CLIENTS[0], {"edge": 0, "hostile": True})])[0], w)


@pytest.mark.parametrize(("edge", "rounds"), [(-1, 2), (2, 2), (2, 1)])
def test_a_client_must_belong_to_an_edge(edge, rounds):
    process = build_hierarchical_fed_avg(MODEL, SGD, num_edges=2, edge_rounds=rounds)
    with pytest.raises(ValueError, match="`edge` must be from 0 to 1"):
        run(process, [ClientInput(CLIENTS[0], {"edge": edge})])
