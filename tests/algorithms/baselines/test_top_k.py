"""Top-k with error feedback, against its worked values and plain NumPy."""

import numpy as np

import fedtypes as ft
from fedtypes.learning import Model
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import CLIENTS, DIVERGING, MODEL, SIZES, START, assert_weights, flat, iterates


def test_worked_values():
    def forward(weights, batch, *, training, key):
        return -batch["x"] @ weights.trainable

    batch = {"x": np.float32([[3, -2, 0.5]]), "y": np.float32([0])}
    model = Model(np.zeros(3, "f4"), ft.type_from_tensors(batch), forward, lambda y, loss: loss - y)
    process = ft.algorithms.build_top_k_fed_avg(model, build_sgdm(1.0), fraction=0.3)
    state, kept = process.initialize(), [process.initialize_client()]
    for expected in ([3, 0, 0], [3, -4, 0]):
        state, _, kept = process.next(state, [[batch]], kept)
        assert_weights(process, state, expected)
    assert (-kept[0]).tolist() == [3, 0, 1]  # An update is the negated delta.


def largest(x, count):
    return np.where(np.abs(x) >= np.sort(np.abs(x))[-count], x, 0)


def test_ragged_clients_that_take_turns(backend):
    process = ft.algorithms.build_top_k_fed_avg(MODEL, build_sgdm(0.1), fraction=0.3)
    store, state = ft.simulation.ClientStateStore(process.initialize_client), process.initialize()
    w, errors = START, np.zeros((3, 8))
    for ids in ([0, 1], [2, 1], [0, 2]):
        state, _, kept = process.next(state, [CLIENTS[i] for i in ids], store.get(ids))
        store.update(ids, kept)
        owed = np.array([iterates(w, CLIENTS[i], 0.1)[-1] - w + errors[i] for i in ids])
        sent = np.array([np.append(largest(x[:6], 2), largest(x[6:], 1)) for x in owed])
        w, errors[ids] = w + np.average(sent, 0, [SIZES[i] for i in ids]), owed - sent
    assert_weights(process, state, w)
    _, _, (kept,) = process.next(state, [DIVERGING], store.get([0]))
    np.testing.assert_allclose(-flat(kept), errors[0], atol=1e-6)


def test_only_the_chosen_entries_travel():
    sgd = build_sgdm(0.1)
    plain, sparse = (
        ft.algorithms.build_weighted_fed_avg(MODEL, sgd),
        ft.algorithms.build_top_k_fed_avg(MODEL, sgd, fraction=0.3),
    )
    assert ft.analyze_traffic(plain.next).upload - ft.analyze_traffic(sparse.next).upload == 8 * 4 - 3 * 5
