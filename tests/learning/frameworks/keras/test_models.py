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
TOKEN_CLASSES = {**TOKENS, "y": VECTORS["y"]}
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
    first = L.Dense(4, kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2))
    frozen = L.Dense(4, kernel_regularizer="l2", trainable=False)
    source = keras.Sequential([keras.Input((5,)), first, frozen, L.Dense(3)])
    source.layers[-1].kernel.regularizer = keras.regularizers.L2(0.1)
    return source


def regularized_by_a_function():
    source = keras.Sequential([keras.Input((5,)), L.Dense(3)])
    source.layers[0].bias.regularizer = keras.ops.sum
    return source


def regularized_activity():
    return keras.Sequential([L.Dense(3, activity_regularizer="l2")])


def added_bytes():
    x = keras.Input((7, 7, 2))
    return keras.Model(x, L.Dense(3)(L.GlobalMaxPooling2D()(L.Add()([x, x]) / 500 - 0.5)))


def truncated_floats():
    return keras.Sequential([keras.Input((5,), dtype="int32"), L.Rescaling(0.5), L.Dense(3)])


def mobile_unet():
    frozen = L.BatchNormalization(trainable=False, moving_mean_initializer="random_normal")
    stack = [L.Normalization(mean=[120, 130], variance=[4000, 5000]), L.ZeroPadding2D(((0, 1), (1, 0)))]
    stack += [L.Conv2D(4, 2, groups=2, dilation_rate=2), L.DepthwiseConv2D(2, 2, "same", 2), frozen]
    stack += [L.SeparableConv2D(3, 2, activation="hard_swish"), L.Conv2DTranspose(2, 3, 2, "same")]
    return keras.Sequential([*stack, L.UpSampling2D((1, 2)), L.Permute((3, 1, 2)), L.Flatten(), L.Dense(3)])


def one_dimensional():
    stack = [L.Embedding(6, 4), L.Conv1D(4, 2, padding="causal", dilation_rate=2), L.Conv1DTranspose(3, 3, 2)]
    stack += [L.DepthwiseConv1D(2, depth_multiplier=2), L.MaxPooling1D(), L.ZeroPadding1D((1, 2))]
    stack += [L.SeparableConv1D(3, 2), L.UpSampling1D(), L.AveragePooling1D(3, 2, "same")]
    return keras.Sequential([*stack, L.GlobalMaxPooling1D()])


def transformer():
    x = keras.Input((4,), dtype="int32")
    tokens = L.Embedding(6, 4)(x)
    attended = L.MultiHeadAttention(2, 3)(tokens, value=tokens, use_causal_mask=True)
    return keras.Model(x, L.Dense(3)(L.LayerNormalization()(attended)))


def two_outputs():
    x = keras.Input((5,))
    return keras.Model(x, [x, L.Dense(3)(x)])


def other_mask():
    x = keras.Input((4,))
    return keras.Model(x, L.GRU(3)(L.Embedding(6, 3)(x), mask=x < 3))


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
        (bag_of_words, TOKEN_CLASSES, "was converted"),
        (Subclassed, VECTORS, "not converted: Subclassed has a `call` of its own"),
        (regularized, VECTORS, "was converted"),
        (regularized_by_a_function, VECTORS, "not converted: fedtypes has no counterpart of the regularizer"),
        (regularized_activity, VECTORS, "has an activity regularizer"),
        (added_bytes, IMAGES, "was converted"),
        (truncated_floats, VECTORS, "was converted"),
        (mobile_unet, IMAGES, "was converted"),
        (one_dimensional, TOKEN_CLASSES, "was converted"),
        (transformer, TOKENS, "was converted"),
        (other_mask, TOKEN_CLASSES, "is called with more than its inputs"),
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


def test_dropout_does_not_hide_training_mode_from_the_trial():
    source = keras.Sequential([keras.Input((5,)), L.Dropout(0.5), L.BatchNormalization(), L.Dense(3)])
    assert adopt(source, VECTORS).converted
    source.layers[1]._moments = lambda x, mask: (keras.ops.zeros(5), keras.ops.ones(5))
    assert "on a trial batch" in adopt(source, VECTORS).description
    assert source.layers[0].rate == 0.5


def test_noise_is_drawn_anew_for_each_key():
    model = adopt(keras.Sequential([L.Dropout(0.1), L.GaussianNoise(0.5)]), VECTORS)
    batch = ft.tree_map(np.zeros_like, VECTORS)
    with ft.LocalExecutor(backend="numpy"):
        outputs = [model.forward(model.initial_weights, batch, training=True, key=k) for k in range(30)]
    assert np.std([output.predictions for output in outputs], axis=0).mean() == pytest.approx(0.5, rel=0.2)


@pytest.mark.parametrize("convert", [True, False])
def test_several_inputs_and_outputs(convert):
    wide, deep = keras.Input((5,), name="wide"), keras.Input((1,), name="deep")
    hidden = L.Dense(4, "tanh")(L.Concatenate()([wide, deep]))
    source = keras.Model([wide, deep], {"size": L.Dense(1)(hidden), "kind": L.Dense(3)(hidden)})
    x, y = (
        {"deep": np.float32([1, 2, 3]), "wide": VECTORS["x"]},
        {"size": np.float32([[2], [0], [1]]), "kind": VECTORS["y"]},
    )

    def loss(y, outputs):
        return CROSS_ENTROPY.call(y["kind"], outputs["kind"]) + np.square(outputs["size"] - y["size"])[:, 0]

    model = adopt(source, {"x": x, "y": y}, loss, convert=convert)
    assert model.converted == convert
    with ft.LocalExecutor(backend="numpy"):
        output, gradients = model.loss_and_gradients(model.initial_weights, {"x": x, "y": y})
    own_losses = {"size": "mse", "kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
    source.compile(keras.optimizers.SGD(1.0), own_losses)
    assert output.loss == pytest.approx(source.train_on_batch(x, y)[0], rel=1e-4)
    for before, gradient, after in zip(model.initial_weights.trainable, gradients, source.get_weights()):
        np.testing.assert_allclose(before - gradient, after, atol=1e-5)


@pytest.mark.parametrize("convert", [True, False])
def test_an_output_called_logits_is_the_prediction(convert):
    x = keras.Input((5,))
    source = keras.Model(x, {"features": x * 2, "logits": L.Dense(3)(x)})
    model = adopt(source, VECTORS, convert=convert)
    assert model.converted == convert
    expected = source.predict_on_batch(VECTORS["x"])["logits"]
    np.testing.assert_allclose(model.predict(model.initial_weights, VECTORS["x"]), expected, atol=1e-6)


@pytest.mark.parametrize("ignore_class", [None, 2])
def test_a_sigmoid_head_has_the_loss_that_keras_gives_it(ignore_class):
    source, loss = (
        keras.Sequential([L.Dense(3, "sigmoid")]),
        keras.losses.SparseCategoricalCrossentropy(ignore_class=ignore_class),
    )
    model = adopt(source, VECTORS, loss)
    expected = float(loss(VECTORS["y"], source.predict_on_batch(VECTORS["x"])))
    assert model.evaluate(model.initial_weights, VECTORS).loss == pytest.approx(expected, rel=1e-5)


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
        (two_outputs, {}, "takes one array of predictions"),
        (lambda: L.Dense(3, kernel_constraint="non_neg"), {}, "constraints"),
        (lambda: L.Dense(3), {"loss": keras.losses.Huber()}, "no counterpart of Huber"),
        (lambda: L.Dense(3), {"loss": keras.losses.MeanSquaredError("sum")}, "reduction='sum'"),
        (lambda: L.Dense(3), {"metrics": [keras.metrics.Hinge()]}, "no counterpart of Hinge"),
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
