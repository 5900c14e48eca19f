import collections
import functools

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import ForwardOutput, Model, ModelWeights, from_layers, layers, losses, metrics
from tests import corpus

CROSS_ENTROPY = losses.SparseCategoricalCrossentropy(from_logits=True)
BATCH_TYPE = {"x": "float32[?,2]", "y": "int32[?]"}
RNG = np.random.default_rng(0)
BATCH = {"x": RNG.standard_normal((7, 2), np.float32), "y": RNG.integers(0, 3, 7, np.int32)}
RECORDED_LOSSES = {
    "mse": losses.MeanSquaredError(),
    "sparse_crossentropy": losses.SparseCategoricalCrossentropy(),
    "sparse_crossentropy_from_logits": CROSS_ENTROPY,
}


def linear(weights, batch, *, training, key):
    return batch["x"] @ weights.trainable["w"]


def by_hand(forward=linear, loss=CROSS_ENTROPY, measures=(), weights=None, input_type=BATCH_TYPE):
    return Model(weights or {"w": np.ones((2, 3), np.float32)}, input_type, forward, loss, measures)


def finalized(model, batches):
    sums = [model.evaluate(model.initial_weights, batch).metrics for batch in batches]
    return model.finalize_metrics(
        functools.reduce(functools.partial(ft.tree_map, np.add), sums, model.zero_metrics())
    )


def split(batch, size):
    return list(ft.Dataset.from_tensor_slices(batch).batch(size))


@pytest.mark.parametrize("case", corpus.cases("learning"))
def test_the_recorded_loss_of_the_first_batch(case):
    spec, batch = case["model"], case["clients"][0][0]
    stack = [
        getattr(layers, s["layer"])(**{k: v for k, v in s.items() if k != "layer"}) for s in spec["layers"]
    ]
    y_type = ft.TensorType(
        np.float32 if spec["loss"] == "mse" else np.int32, [None, *np.shape(batch["y"])[1:]]
    )
    input_type = {"x": ft.TensorType(spec["input_dtype"], [None, *spec["input_shape"]]), "y": y_type}
    model = from_layers(stack, input_type, RECORDED_LOSSES[spec["loss"]])
    output, _ = model.loss_and_gradients(ModelWeights(case["initial_weights"]), batch)
    assert output.loss == pytest.approx(case["first_batch_loss"], rel=1e-5)


def test_weights_are_tuples_in_layer_order_with_stable_names():
    stack = [
        layers.Dense(4, trainable=False),
        layers.BatchNormalization(),
        layers.Dense(4),
        layers.Dense(3, name="dense"),
    ]
    for _ in range(2):
        model = from_layers(stack, BATCH_TYPE, CROSS_ENTROPY)
        assert [" ".join(names) for names in model.weight_names] == [
            "batch_normalization/gamma batch_normalization/beta "
            "dense_2/kernel dense_2/bias dense/kernel dense/bias",
            "dense_1/kernel dense_1/bias batch_normalization/moving_mean batch_normalization/moving_variance",
        ]
    assert str(ft.learning.weights_type_from_model(model)) == (
        "<trainable=<float32[4],float32[4],float32[4,4],float32[4],float32[4,3],float32[3]>,"
        "non_trainable=<float32[2,4],float32[4],float32[4],float32[4]>>"
    )
    named = model.weights_by_name(model.initial_weights)
    restored = model.weights_from_names(dict(sorted(named.items())))
    ft.tree_map(np.testing.assert_array_equal, restored, model.initial_weights)
    with pytest.raises(ft.FedtypesError, match=r"missing \['dense/bias'\]"):
        model.weights_from_names({name: w for name, w in named.items() if name != "dense/bias"})


@pytest.mark.parametrize(
    ("weights", "names"),
    [
        (ModelWeights({"a": {"w": 1.0}, "b": [1.0]}, {"n": 0}), ["a/w", "b/0", "n"]),
        (ModelWeights((1.0,), (0,)), ["trainable/0", "non_trainable/0"]),
        (ModelWeights({"w": 1.0}, {"w": 0}), ["trainable/w", "non_trainable/w"]),
    ],
)
def test_hand_written_weights_are_named_by_their_place(weights, names):
    model = by_hand(lambda weights, batch, **_: batch["x"], weights=weights)
    assert ft.tree_leaves(model.weight_names) == names


def test_the_seed_decides_the_weights_and_each_layer_has_its_own():
    def kernels(seed):
        return from_layers(
            [layers.Dense(2)] * 2, BATCH_TYPE, CROSS_ENTROPY, seed=seed
        ).initial_weights.trainable[::2]

    assert np.array_equal(kernels(0), kernels(0))
    assert len(set(np.ravel([kernels(0), kernels(1)]))) == 16


def test_training_updates_statistics_and_leaves_frozen_layers():
    stack = [layers.BatchNormalization(momentum=0), layers.Dropout(0.5), layers.Dense(3, trainable=False)]
    model = from_layers(stack, BATCH_TYPE, CROSS_ENTROPY)
    weights = model.initial_weights
    output, gradients = model.loss_and_gradients(weights, BATCH, key=ft.ops.random.key(1))
    expected = (BATCH["x"].mean(0), BATCH["x"].var(0), *weights.non_trainable[2:])
    ft.tree_map(functools.partial(np.testing.assert_allclose, rtol=1e-5), output.non_trainable, expected)
    assert [gradient.shape for gradient in gradients] == [(2,), (2,)]
    assert output.loss != model.loss_and_gradients(weights, BATCH, key=ft.ops.random.key(2))[0].loss

    ft.tree_map(
        np.testing.assert_array_equal, model.evaluate(weights, BATCH).non_trainable, weights.non_trainable
    )
    predictions = model.predict(weights, BATCH["x"].tolist())
    np.testing.assert_allclose(predictions, BATCH["x"] / np.sqrt(1.001) @ weights.non_trainable[2], atol=1e-6)
    assert predictions.dtype == np.float32


@pytest.mark.parametrize(
    "pack",
    [lambda x, y: (x, y), lambda x, y: {"y": y, "x": x}, collections.namedtuple("Batch", "features label")],
)
def test_a_batch_is_a_pair_or_has_x_and_y(pack):
    expected = finalized(from_layers([layers.Dense(3)], BATCH_TYPE, CROSS_ENTROPY), [BATCH])
    model = from_layers([layers.Dense(3)], pack(*BATCH_TYPE.values()), CROSS_ENTROPY)
    assert finalized(model, [pack(*BATCH.values())]) == expected
    assert model.predict(model.initial_weights, BATCH["x"]).shape == (7, 3)


def test_masked_steps_count_nowhere_and_the_batch_size_does_not_matter():
    stack = [layers.Embedding(5, 3, mask_zero=True), layers.GRU(3, return_sequences=True), layers.Dense(4)]
    model = from_layers(
        stack, ("int32[?,?]", "int32[?,?]"), CROSS_ENTROPY, [metrics.SparseCategoricalAccuracy()]
    )
    x, y = np.array([[1, 2, 3, 4], [2, 0, 0, 0], [0, 0, 0, 0], [4, 0, 1, 0]]), RNG.integers(0, 4, (4, 4))
    unpadded = [(row[None, row > 0], labels[None, row > 0]) for row, labels in zip(x, y) if row.any()]
    for size in (1, 3, 4):
        assert finalized(model, split((x, y), size)) == pytest.approx(
            {**finalized(model, unpadded), "num_examples": 4}
        )

    gradients = [
        model.loss_and_gradients(model.initial_weights, batch)[1] for batch in ((x[2:], y[2:]), unpadded[2])
    ]
    ft.tree_map(functools.partial(np.testing.assert_allclose, atol=1e-7), *gradients)
    output, gradients = model.loss_and_gradients(model.initial_weights, (x[2:3], y[2:3]))
    assert output.loss == 0 and not any(gradient.any() for gradient in gradients)


def test_a_hand_written_loss_penalty_and_metric():
    class LargestLabelShare(metrics.Metric):
        name = "share"

        def sums(self, y_true, y_pred, mask=None):
            return np.sum(ft.ops.one_hot(y_true, 3), axis=0)

        def finalize(self, sums):
            return sums.max() / sums.sum()

    def forward(weights, batch, *, training, key):
        return ForwardOutput(batch["x"] @ weights.trainable["w"], penalty=np.sum(weights.trainable["w"] ** 2))

    model = by_hand(forward, lambda y, predictions: np.mean(predictions[:, 0]), [LargestLabelShare()])
    expected = {
        "loss": BATCH["x"].sum(1).mean() + 6,
        "share": np.bincount(BATCH["y"]).max() / 7,
        "num_examples": 7,
    }
    assert finalized(model, split(BATCH, 3)) == pytest.approx(expected)
    gradient = model.loss_and_gradients(model.initial_weights, BATCH)[1]["w"]
    np.testing.assert_allclose(gradient, 2 + np.outer(BATCH["x"].mean(0), [1, 0, 0]), rtol=1e-6)
    assert finalized(by_hand(), []) == {"loss": 0, "num_examples": 0}


def test_a_layer_of_ones_own():
    class Scale(layers.Layer):
        def initialize(self, key, input_type):
            return {"factor": np.full(input_type.shape[-1], 3, np.float32)}

        def call(self, weights, x):
            return x * weights["factor"]

    model = from_layers([Scale()], BATCH_TYPE, CROSS_ENTROPY)
    assert model.weight_names.trainable == ("scale/factor",)
    assert model.predict(model.initial_weights, [[1, 2]]).tolist() == [[3, 6]]


def test_a_last_softmax_layer_stays_trainable_when_it_saturates():
    model = from_layers([layers.Dense(2, "softmax")], BATCH_TYPE, losses.SparseCategoricalCrossentropy())
    weights = ModelWeights((np.zeros((2, 2)), [500.0, 0.0]))
    output, (_, bias_gradient) = model.loss_and_gradients(weights, {"x": [[0, 0]], "y": [1]})
    assert (output.loss, bias_gradient.tolist()) == (500, [1, -1])


@pytest.mark.parametrize("batch", [([[1]], [-1]), ([[1]], [3]), ([[-1]], [0]), ([[4]], [0])])
def test_a_label_or_token_out_of_range_names_the_client(batch, backend):
    model = from_layers([layers.Embedding(4, 3), layers.Flatten()], ("int32[?,1]", "int32[?]"), CROSS_ENTROPY)
    gradients = ft.numpy_computation(lambda batch: model.loss_and_gradients(model.initial_weights, batch)[1])
    on_clients = ft.federated_computation(
        lambda b: ft.federated_map(gradients, b), ft.type_at_clients(model.input_type)
    )
    with pytest.raises(ft.FedtypesError, match=r"client 1: .*out of range"):
        on_clients([([[1]], [0]), batch])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: by_hand(input_type="float32[?,2]"), "a struct of `x` and `y`"),
        (lambda: by_hand(input_type={"x": "float32[2]", "y": "int32"}), "batched dataset"),
        (lambda: by_hand(input_type={"x": "float32[?,2]", "y": "int32[?,3]"}), "one-hot labels go with"),
        (lambda: by_hand(weights={"w": np.ones((2, 3), int)}), "must be floats"),
        (lambda: by_hand(loss=losses.MeanSquaredError), "expected a loss"),
        (lambda: by_hand(loss="mse"), "expected a loss"),
        (lambda: by_hand(measures=["accuracy"]), "expected a list of metrics"),
        (
            lambda: by_hand(measures=[metrics.SparseCategoricalAccuracy("loss")]),
            "two metrics are called 'loss'",
        ),
        (lambda: by_hand(lambda weights, batch: batch["x"]), r"must take .*training, key"),
        (lambda: by_hand(lambda weights, batch, **_: None), "returned None"),
        (lambda: by_hand(lambda w, batch, **_: ForwardOutput(batch["x"], None, (1,))), "the model's type"),
        (
            lambda: by_hand(lambda w, b, **_: ForwardOutput(b["x"], b["y"] > 0), lambda y, p: p.mean()),
            "each step",
        ),
        (lambda: by_hand().predict(by_hand().initial_weights, np.ones((1, 5))), r"expected float32\[\?,2\]"),
        (lambda: from_layers([layers.Dense], BATCH_TYPE, CROSS_ENTROPY), "a list of layers"),
        (lambda: from_layers([layers.Dense(2, name="a")] * 2, BATCH_TYPE, CROSS_ENTROPY), "two layers"),
        (
            lambda: from_layers([layers.Dense(2), layers.LSTM(2)], BATCH_TYPE, CROSS_ENTROPY),
            r"layer 1 \(lstm\)",
        ),
        (lambda: ft.learning.weights_type_from_model(by_hand), "expected a Model"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ft.FedtypesError, match=message):
        mistake()
