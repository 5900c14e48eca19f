"""Sample weights, misfits and layers' names in the models of Keras and PyTorch."""

import os

import numpy as np
import pytest

import fedtypes as ft

pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")
RANDOM = np.random.default_rng(0)
BATCH = {"x": RANDOM.normal(size=(40, 2)).astype("f4"), "y": RANDOM.integers(0, 3, 40)}
WEIGHTS = RANDOM.random(40, np.float32)
TOKENS = {"x": "int32[?]", "y": "float32[?,1]"}


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "mean_with_sample_weight"])
def test_weighted_losses_and_metrics_are_those_of_keras(keras, reduction):
    keras.utils.set_random_seed(0)
    source = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "softmax")])
    batch = BATCH | {"y": np.eye(3, dtype="f4")[BATCH["y"]], "sample_weight": WEIGHTS}
    loss = keras.losses.MeanSquaredError(reduction=reduction)
    scores = [
        keras.metrics.AUC(name="roc"),
        keras.metrics.AUC(20, "PR", name="pr", multi_label=True, num_labels=3),
        keras.metrics.F1Score("weighted"),
        keras.metrics.CategoricalAccuracy(),
    ]
    model = ft.learning.from_keras_model(source, ft.type_from_tensors(batch), loss, scores)
    found = model.finalize_metrics(model.evaluate(model.initial_weights, batch).metrics)
    arguments = batch["y"], source(batch["x"]), WEIGHTS
    expected = {"loss": float(loss(*arguments)), **{score.name: float(score(*arguments)) for score in scores}}
    assert found == pytest.approx(expected | {"num_examples": 40}, rel=1e-4)


@pytest.mark.parametrize("convert", [True, False])
def test_weights_reach_the_gradients_of_a_module(torch, convert):
    net, batch = torch.nn.Linear(2, 3), BATCH | {"sample_weight": WEIGHTS}
    model = ft.learning.from_torch_module(
        net, ft.type_from_tensors(batch), torch.nn.CrossEntropyLoss(), convert=convert
    )
    x, y, weights = map(torch.from_numpy, batch.values())
    (torch.nn.functional.cross_entropy(net(x), y, reduction="none") * weights).mean().backward()
    np.testing.assert_allclose(
        model.loss_and_gradients(model.initial_weights, batch)[1][0], net.weight.grad, atol=1e-6
    )


@pytest.mark.parametrize("convert", [True, False])
@pytest.mark.parametrize(
    ("head", "fits", "misfits"),
    [
        ("Softmax", None, "CrossEntropyLoss"),
        ("Identity", "CrossEntropyLoss", "NLLLoss"),
        ("LogSoftmax", "NLLLoss", None),
    ],
)
def test_the_head_of_a_module_must_fit_its_loss(torch, convert, head, fits, misfits):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), getattr(torch.nn, head)(dim=1))

    def adopt(loss):
        ft.learning.from_torch_module(
            net, ft.type_from_tensors(BATCH), getattr(torch.nn, loss)(), convert=convert
        )

    if fits:
        adopt(fits)
    if misfits:
        with pytest.warns(ft.FedtypesWarning, match="FT404.*the loss takes log"):
            adopt(misfits)


def test_a_loss_in_pytorch_that_spreads_the_labels_is_told(torch):
    def squares(predictions, labels):
        return torch.mean((predictions - labels) ** 2)

    with pytest.warns(ft.FedtypesWarning, match="broadcasts labels"):
        ft.learning.from_torch_module(
            torch.nn.Linear(2, 1), {"x": "float32[?,2]", "y": "float32[?]"}, squares
        )


def test_an_error_names_the_submodule(torch):
    net = torch.nn.Sequential()
    net.add_module("tokens", torch.nn.Embedding(5, 1))
    model = ft.learning.from_torch_module(net, TOKENS, torch.nn.MSELoss())
    with pytest.raises(ft.FedtypesError, match="layer 'tokens': the index"):
        model.predict(model.initial_weights, [5])


def test_an_error_names_the_keras_layer(keras):
    source = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(5, 1, name="tokens")])
    model = ft.learning.from_keras_model(source, TOKENS, keras.losses.MeanSquaredError())
    with pytest.raises(ft.FedtypesError, match="layer 'tokens': the index"):
        model.predict(model.initial_weights, [5])
