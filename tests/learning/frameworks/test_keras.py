import os

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.algorithms.simple_fedavg import build_federated_averaging_process
from fedtypes.learning import losses

pytest.importorskip(os.environ.setdefault("KERAS_BACKEND", "jax"), reason="needs the `keras` extra")
keras = pytest.importorskip("keras", reason="needs the `keras` extra")
pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
L = keras.layers
RNG = np.random.default_rng(0)
VECTORS = {"x": RNG.standard_normal((3, 5), np.float32), "y": np.array([0, 2, 1], np.int32)}
IMAGES = {"x": RNG.integers(0, 256, (3, 7, 7, 2), np.uint8), "y": VECTORS["y"]}
TOKENS = {"x": np.array([[1, 2, 0, 0], [3, 0, 4, 5], [0, 1, 1, 2]]), "y": RNG.integers(0, 3, (3, 4))}
CROSS_ENTROPY = losses.SparseCategoricalCrossentropy(from_logits=True)


def adopt(source, batch, loss=CROSS_ENTROPY, metrics=(), **options):
    input_type = ft.Dataset.from_tensor_slices(batch).batch(2).element_type
    return ft.learning.from_keras_model(source, input_type, loss, metrics, **options)


def assert_matches_source(model, source, batch):
    """Compares with Keras's own prediction, and with its own step of SGD at rate 1."""
    close = {"rtol": 1e-3, "atol": 2e-5}
    with ft.LocalExecutor(backend="numpy"):
        predictions = model.predict(model.initial_weights, batch["x"])
        output, gradients = model.loss_and_gradients(model.initial_weights, batch)
    np.testing.assert_allclose(predictions, source.predict_on_batch(batch["x"]), **close)
    source.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert output.loss == pytest.approx(source.train_on_batch(batch["x"], batch["y"]), rel=1e-4)
    stepped = [weight - gradient for weight, gradient in zip(model.initial_weights.trainable, gradients)]
    variables = [*source.trainable_weights, *source.non_trainable_weights]
    for found, variable in zip([*stepped, *output.non_trainable], variables, strict=True):
        np.testing.assert_allclose(found, variable.numpy(), **close, err_msg=variable.path)


def cnn():
    stack = [
        L.Rescaling(1 / 255),
        L.Conv2D(4, 2, strides=(1, 2), padding="same"),
        L.BatchNormalization(momentum=0.8),
    ]
    stack += [
        L.ReLU(2.0),
        L.MaxPool2D(padding="same"),
        L.GroupNormalization(2),
        L.AveragePooling2D(3, 1, "same"),
    ]
    return keras.Sequential([keras.Input((7, 7, 2)), *stack, L.Reshape((-1, 8)), L.Flatten(), L.Dense(3)])


def masked_rnn():
    stack = [L.Embedding(6, 3, mask_zero=True), L.LSTM(4, return_sequences=True)]
    stack += [L.GRU(3, return_sequences=True)]
    return keras.Sequential([*stack, L.Dense(3)])


def functional():
    x, shared = keras.Input((5,)), L.Dense(5, "gelu")
    nested = keras.Sequential([L.Dense(5, "tanh", trainable=False), L.LayerNormalization(), L.LeakyReLU(0.1)])
    merged = L.Concatenate()([L.Add()([x, shared(shared(x))]), L.Multiply()([x, nested(x)])])
    return keras.Model(x, L.Dense(3)(merged))


def bag_of_words():
    x = keras.Input((4,))
    return keras.Model(x, L.Dense(3)(L.GlobalAveragePooling1D()(L.Embedding(6, 3, mask_zero=True)(x))))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.norm, self.head = L.BatchNormalization(), L.Dense(3)

    def call(self, x, training=False):
        return self.head(self.norm(x, training=training))


def regularized():
    return keras.Sequential([L.Dense(3, kernel_regularizer=keras.regularizers.L2(0.1))])


def masked_unit_norm():
    return keras.Sequential([L.Embedding(6, 3, mask_zero=True), L.UnitNormalization()])


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """XLA's optimizer would take most of these tests' time."""
    jax = pytest.importorskip("jax", reason="needs the `keras` extra")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize(
    ("make", "batch", "description"),
    [
        (cnn, IMAGES, "was converted"),
        (masked_rnn, TOKENS, "was converted"),
        (functional, VECTORS, "was converted"),
        (bag_of_words, {**TOKENS, "y": VECTORS["y"]}, "was converted"),
        (Subclassed, VECTORS, "not converted: Subclassed has a `call` of its own"),
        (regularized, VECTORS, "not converted: fedtypes' Dense lacks kernel_regularizer"),
        (masked_unit_norm, TOKENS, "not converted: fedtypes has no counterpart of UnitNormalization"),
    ],
)
def test_outputs_gradients_and_statistics_match_the_source(make, batch, description):
    source = make()
    model = adopt(source, batch)
    assert description in model.description
    assert_matches_source(model, source, batch)


@pytest.mark.parametrize("convert", [True, False])
def test_training_with_dropout_is_reproducible_and_writes_back_by_name(convert):
    source = keras.Sequential([keras.Input((5,)), L.Dropout(0.5), L.Dense(3, name="head")])
    model = adopt(source, VECTORS, convert=convert, device="cpu:0")
    assert model.converted == convert
    assert model.weight_names == ft.learning.ModelWeights(("head/kernel", "head/bias"), ())

    def train(devices, seed=0):
        process = build_federated_averaging_process(model, seed=seed)
        with ft.LocalExecutor(devices=devices):
            return process.next(process.initialize(), [[VECTORS] * 2] * 8)[0].model

    weights = train(devices=8)
    ft.tree_map(np.testing.assert_array_equal, weights, train(devices=1))
    assert (weights.trainable[0] != train(devices=1, seed=1).trainable[0]).any()
    ft.tree_map(np.testing.assert_array_equal, model.initial_weights.trainable, source.get_weights())
    model.write_weights(weights)
    ft.tree_map(np.testing.assert_array_equal, weights.trainable, source.get_weights())


def test_the_losses_and_metrics_of_keras_have_counterparts():
    source = keras.Sequential([L.Dense(3, "softmax")])
    loss = keras.losses.SparseCategoricalCrossentropy()
    metrics = [
        keras.metrics.SparseCategoricalAccuracy(),
        keras.metrics.SparseTopKCategoricalAccuracy(2, "top"),
    ]
    model = adopt(source, VECTORS, loss, metrics)
    found = model.finalize_metrics(model.evaluate(model.initial_weights, VECTORS).metrics)
    y, predictions = VECTORS["y"], source.predict_on_batch(VECTORS["x"])
    expected = {metric.name: float(metric(y, predictions)) for metric in metrics}
    assert found == pytest.approx({"loss": float(loss(y, predictions)), **expected, "num_examples": 3})


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (list, {}, "expected a Keras 3 model"),
        (lambda: L.Dense(3, kernel_constraint="non_neg"), {}, "constraints"),
        (lambda: L.Dense(3), {"loss": keras.losses.Huber()}, "no counterpart of Huber"),
        (
            lambda: L.Dense(3),
            {"loss": keras.losses.SparseCategoricalCrossentropy(ignore_class=0)},
            "ignore_class=0",
        ),
        (lambda: L.Dense(3), {"metrics": [keras.metrics.AUC()]}, "no counterpart of AUC"),
    ],
)
def test_mistakes(make, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        adopt(make(), VECTORS, **options)


@pytest.mark.skipif(
    keras.backend.backend() == "tensorflow", reason="TensorFlow falls back to the CPU by itself"
)
def test_a_missing_device_is_an_error():
    with pytest.raises(ft.FedtypesError, match="cannot use the device"):
        adopt(L.Dense(3), VECTORS, device="gpu:99", convert=False)
