"""The inputs of a model's layers, for native, hand-written and converted models."""

import os

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses

BATCH = {"x": np.random.default_rng(0).normal(size=(5, 3)).astype("f4"), "y": np.ones((5, 2), "f4")}
TYPE, LOSS = {"x": "float32[?,3]", "y": "float32[?,2]"}, losses.MeanSquaredError()


def assert_features(model, expected, layer=None):
    np.testing.assert_allclose(model.features(model.initial_weights, BATCH, layer), expected, atol=1e-6)


def test_the_last_layer_is_the_last_with_trainable_weights():
    block = layers.Sequential([layers.Dense(4, activation="tanh"), layers.Dense(2)], name="block")
    model = ft.learning.from_layers([block, layers.Dropout(0.5)], TYPE, LOSS)
    hidden = np.tanh(BATCH["x"] @ model.initial_weights.trainable[0])
    assert model.last_layer == "block/dense_1"
    assert_features(model, hidden)
    assert_features(model, BATCH["x"], "block")
    assert_features(model, model.predict(model.initial_weights, BATCH["x"]), "dropout")


def test_a_hand_written_model_records_its_features():
    def forward(weights, batch, *, training, key):
        hidden = batch["x"][:, :2] * weights.trainable["body"]["scale"]
        ft.learning.record_features("head", hidden)
        return hidden + weights.trainable["head"]["bias"]

    weights = {"head": {"bias": np.float32(0)}, "body": {"scale": np.float32(2)}}
    model = ft.learning.Model(weights, TYPE, forward, LOSS)
    assert model.match_weights(model.last_layer) == ("head/bias",)
    assert_features(model, 2 * BATCH["x"][:, :2])


def test_a_pytorch_module():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = torch.nn.Linear(4, 2)
            self.body = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(inplace=True))

        def forward(self, x):
            return self.head(self.body(x * 2))

    net, x = Net(), torch.tensor(BATCH["x"])
    model = ft.learning.from_torch_module(net, TYPE, LOSS)
    assert model.last_layer == "head"
    assert_features(model, net.body(2 * x).detach())
    assert_features(model, net.body[0](2 * x).detach(), "body.1")
    assert_features(model, 2 * x, "body")

    def ridge(weights, batch, forward):
        return ft.trees.dot(weights.trainable, weights.trainable)

    opaque = ft.learning.from_torch_module(net, TYPE, LOSS, convert=False)
    found, expected = (
        m.loss_and_gradients(m.initial_weights, BATCH, extra_loss=ridge)[1] for m in (opaque, model)
    )
    np.testing.assert_allclose(ft.trees.to_vector(found), ft.trees.to_vector(expected), atol=1e-5)
    with pytest.raises(ft.FedtypesError, match="only a converted model gives its features"):
        ft.algorithms.build_moon(opaque, ft.learning.optimizers.build_sgdm(0.1))
    with pytest.warns(ft.FedtypesWarning, match="the head is taken to be 'body.0'"):
        ft.algorithms.build_fed_rep(opaque, ft.learning.optimizers.build_sgdm(0.1))


def test_a_keras_model():
    pytest.importorskip(os.environ.setdefault("KERAS_BACKEND", "jax"))
    keras = pytest.importorskip("keras")
    hidden = keras.layers.Dense(4, activation="tanh", name="hidden")
    net = keras.Sequential([keras.Input([3]), hidden, keras.layers.Dense(2, name="out")])
    model = ft.learning.from_keras_model(net, TYPE, LOSS)
    assert model.last_layer == "out"
    assert_features(model, np.tanh(BATCH["x"] @ model.initial_weights.trainable[0]))
    assert_features(model, BATCH["x"], "hidden")
