"""FedSAM, against its worked value and plain NumPy."""

import numpy as np

import fedtypes as ft
from fedtypes.learning import Model, layers
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms import linear
from tests.algorithms.linear import CLIENTS, MODEL, SIZES, START, assert_weights, gradient, run

SGD = build_sgdm(0.1)


def test_worked_value():
    def forward(weights, batch, *, training, key):
        return batch["x"] @ np.square(weights.trainable)

    batch = {"x": np.float32([[0.5, 1]]), "y": np.float32([0])}
    model = Model(np.float32([3, 2]), ft.type_from_tensors(batch), forward, lambda y, loss: loss - y)
    process = ft.algorithms.build_fed_sam(model, SGD)
    state, metrics = run(process, [[batch]])
    assert_weights(process, state, [2.694, 1.584])
    assert metrics["train"]["loss"] == 8.5


def test_ragged_clients_that_take_turns(backend):
    def train(w, batches):
        for batch in batches:
            slope = gradient(w, batch)
            w = w - 0.1 * gradient(w + 0.5 * slope / np.linalg.norm(slope), batch)
        return w

    process, turns, w = ft.algorithms.build_fed_sam(MODEL, SGD, rho=0.5), [[0, 1], [2, 0]], START
    for ids in turns:
        w = np.average([train(w, CLIENTS[i]) for i in ids], 0, [SIZES[i] for i in ids])
    assert_weights(process, run(process, *([CLIENTS[i] for i in ids] for ids in turns))[0], w)


def test_statistics_and_dropout_masks_are_those_of_the_first_pass():
    model = linear.build_model(layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.5))

    def after(process):
        return process.get_model_weights(run(process, [CLIENTS[1]])[0])

    plain = after(ft.algorithms.build_weighted_fed_avg(model, SGD))
    linear.assert_same(after(ft.algorithms.build_fed_sam(model, SGD, rho=0)), plain)
    linear.assert_same(
        after(ft.algorithms.build_fed_sam(model, SGD, rho=1)).non_trainable, plain.non_trainable
    )
