"""FedLC, against its worked value and plain NumPy."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import Model, layers, losses
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms import linear
from tests.algorithms.linear import assert_weights, flat, run

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
SGD, LOSS = build_sgdm(0.1), losses.SparseCategoricalCrossentropy(from_logits=True)
LABELS = [[[0, 0, 0, 1], [0, 2]], [[1]], [[2, 2], [2, 1, 2]]]
CLIENTS = [
    [{"x": np.random.default_rng(y).standard_normal((len(y), 2), "f4"), "y": np.int32(y)} for y in batches]
    for batches in LABELS
]


def classifier(y="int32[?]", loss=LOSS, activation=None):
    return ft.learning.from_layers(
        [layers.Dense(3, activation=activation)], {"x": "float32[?,2]", "y": y}, loss
    )


def plain_rounds(turns, tau):
    def train(w, i):
        counts = np.bincount(np.concatenate(LABELS[i]), minlength=3)
        for batch in CLIENTS[i]:
            scores = np.exp(
                batch["x"] @ w[:6].reshape(2, 3) + w[6:] - tau * np.maximum(counts, 1e-8) ** -0.25
            )
            slope = (scores / scores.sum(1, keepdims=True) - np.eye(3)[batch["y"]]) / len(scores)
            w = w - 0.1 * np.append(batch["x"].T @ slope, slope.sum(0))
        return w

    w = flat(classifier().initial_weights)
    for ids in turns:
        w = np.average([train(w, i) for i in ids], 0, [sum(map(len, LABELS[i])) for i in ids])
    return w


@pytest.mark.parametrize("epochs", [1, 3])
def test_worked_value(epochs):
    def forward(weights, batch, *, training, key):
        return batch["x"] + weights.trainable

    # Only the first example, of label 0, counts in the loss.
    batch = {
        "x": np.zeros((17, 3), "f4"),
        "y": np.int32([0] * 16 + [1]),
        "sample_weight": np.eye(17, dtype="f4")[0],
    }
    model = Model(np.float32([1, 2, 3]), ft.type_from_tensors(batch), forward, LOSS)
    process = ft.algorithms.build_fed_lc(model, build_sgdm(0.0), dataset_epochs=epochs)
    assert 17 * run(process, [[batch] * epochs])[1]["train"]["loss"] == pytest.approx(0.974077)


def test_ragged_clients_that_take_turns(backend):
    process, turns = ft.algorithms.build_fed_lc(classifier(), SGD, tau=2.0), [[0, 1], [2, 0]]
    state, _ = run(process, *([[], *(CLIENTS[i] for i in ids)] for ids in turns))
    assert_weights(process, state, plain_rounds(turns, 2))


@pytest.mark.parametrize(
    ("y", "loss", "encode"),
    [
        ("int32[?,1]", LOSS, lambda y: y[:, None]),
        (
            "float32[?,3]",
            losses.CategoricalCrossentropy(from_logits=True),
            lambda y: np.eye(3, dtype="f4")[y],
        ),
    ],
)
def test_other_forms_of_labels(y, loss, encode):
    process = ft.algorithms.build_fed_lc(classifier(y, loss), SGD)
    state, _ = run(process, [[{**batch, "y": encode(batch["y"])} for batch in CLIENTS[2]]])
    assert_weights(process, state, plain_rounds([[2]], 1))


@pytest.mark.parametrize(
    "model", [linear.MODEL, classifier(loss=losses.SparseCategoricalCrossentropy(), activation="softmax")]
)
def test_it_needs_logits(model):
    with pytest.raises(ValueError, match="FedLC needs one row of logits"):
        ft.algorithms.build_fed_lc(model, SGD)
