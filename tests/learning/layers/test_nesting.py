"""Containers, and layers of one's own that keep settings and hold other layers."""

import dataclasses

import attrs
import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses

RNG = np.random.default_rng(0)
BATCH = {"x": RNG.standard_normal((6, 3), np.float32), "y": RNG.standard_normal((6, 3), np.float32)}
KEY = ft.ops.random.key(0)
pytestmark = pytest.mark.usefixtures("evaluator")


def model_of(*stack, batch_type=None):
    batch_type = batch_type or dict.fromkeys("xy", "float32[?,3]")
    return ft.learning.from_layers(stack, batch_type, losses.MeanSquaredError())


def step(model, weights=None):
    """The loss, the gradients and the new statistics."""
    output, gradients = model.loss_and_gradients(weights or model.initial_weights, BATCH)
    return [output.loss, *gradients, *output.non_trainable]


def parts(**options):
    return [layers.Dense(4, "tanh", **options), layers.BatchNormalization(momentum=0.5), layers.Dense(3)]


class Block(layers.Composite):
    def __init__(self, stack, **options):
        super().__init__(**options)
        self.first, *self.others = stack

    def compose(self, run, x):
        for layer in [self.first, *self.others]:
            x = run(layer, x)
        return x


class ByHand(layers.Layer):
    def __init__(self, stack, **options):
        super().__init__(**options)
        self.stack = stack

    def initialize(self, key, input_type):
        types = [input_type, "float32[?,4]", "float32[?,4]"]
        return {"stack": [layer.initialize(key, type_) for layer, type_ in zip(self.stack, types)]}

    def apply(self, weights, x, *, training=False, key=None, mask=None):
        updates = []
        for layer, own in zip(self.stack, weights["stack"]):
            x, mask, changed = layer.apply(own, x, training=training, key=key, mask=mask)
            updates.append(changed)
        return layers.LayerOutput(x, mask, {"stack": updates})


@pytest.mark.parametrize("holder", [layers.Sequential, Block, ByHand])
@pytest.mark.parametrize("frozen", ["nothing", "a part", "the holder"])
def test_held_layers_train_as_they_do_in_a_plain_list(holder, frozen):
    stack = parts(trainable=frozen != "a part")
    nested = model_of(holder(stack, trainable=frozen != "the holder"), layers.Dense(3))
    flat = [attrs.evolve(layer, trainable=False) if frozen == "the holder" else layer for layer in stack]
    plain = model_of(*flat, layers.Dense(3))
    np.testing.assert_equal(step(nested, plain.initial_weights), step(plain))
    assert all(layer.trainable for layer in stack[1:])


def test_weights_are_named_by_the_way_to_them():
    norm = layers.RMSNormalization()
    model = model_of(
        layers.Residual([layers.Sequential([norm, norm])], [norm]), Block([norm, layers.Dense(3)])
    )
    assert model.weight_names.trainable == (
        "residual/sequential/rms_normalization/scale",
        "residual/sequential/rms_normalization_1/scale",
        "residual/shortcut/rms_normalization/scale",
        "block/first/scale",
        "block/others/0/kernel",
        "block/others/0/bias",
    )


def test_a_residual_adds_its_branches():
    dense = layers.Dense(3, use_bias=False)
    model = model_of(layers.Residual([dense]), layers.Residual([dense], [dense], "relu"))
    a, b, c = model.initial_weights.trainable
    hidden = BATCH["x"] + BATCH["x"] @ a
    found = model.predict(model.initial_weights, BATCH["x"])
    np.testing.assert_allclose(found, np.maximum(hidden @ b + hidden @ c, 0), rtol=1e-5)
    assert not np.array_equal(b, c)
    with pytest.raises(ft.FedtypesError, match=r"layer 0 \(residual\).*one shape"):
        model_of(layers.Residual([layers.Dense(1)]))


@pytest.mark.parametrize("trainable", [True, False])
def test_a_part_that_runs_twice_shares_its_weights(trainable):
    norm = layers.BatchNormalization(momentum=0.5, epsilon=0)
    model = model_of(Block([norm, norm], trainable=trainable), layers.Dense(3))
    assert len(model.weights_by_name(model.initial_weights)) == 6
    # The second run sees a mean of 0, and halves what the first has left.
    np.testing.assert_allclose(step(model)[-2], BATCH["x"].mean(0) / 4 * trainable, atol=1e-6)


def test_each_dropout_has_a_key_of_its_own():
    drop, x = layers.Dropout(0.5), np.ones((100, 100), np.float32)
    for layer, share in [
        (Block([drop, drop]), 0.25),
        (layers.Sequential([drop, drop]), 0.25),
        (layers.Residual([drop], [drop]), 0.75),
    ]:
        weights = layer.initialize(KEY, "float32[?,100]")
        assert np.mean(layer(weights, x, training=True, key=KEY) != 0) == pytest.approx(share, abs=0.02)
        assert np.all(layer(weights, x) != 0)


def test_attention_drops_probabilities_in_training():
    layer, x = layers.MultiHeadAttention(2, 3, dropout=0.5), RNG.standard_normal((1, 4, 3), np.float32)
    weights = layer.initialize(KEY, "float32[?,?,3]")
    dropped = layer(weights, np.repeat(x, 20_000, 0), training=True, key=KEY)
    assert dropped.std(0).min() > 0.05
    np.testing.assert_allclose(dropped.mean(0), layer(weights, x)[0], atol=0.03)


def test_a_mask_reaches_the_parts_and_ends_with_its_axis():
    class Encoder(layers.Composite):
        def __init__(self):
            self.embed, self.lstm = layers.Embedding(5, 3, mask_zero=True), layers.LSTM(3)
            self.conv = layers.Conv1D(3, 2, padding="causal")

        def compose(self, run, x):
            x = run(self.embed, x)
            return run(self.lstm, x + run(self.conv, x))

    model = model_of(Encoder(), batch_type={"x": "int32[?,?]", "y": "float32[?,3]"})
    short, padded = (model.predict(model.initial_weights, [tokens]) for tokens in ([1, 2], [1, 2, 0, 0]))
    np.testing.assert_allclose(short, padded, rtol=1e-5)
    assert model.forward(model.initial_weights, {"x": [[1, 0]], "y": [[0, 0, 0]]}).mask is None


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, weights, x):
        return x * self.factor


class ScaledActivation(layers.Activation):
    def __init__(self, factor):
        super().__init__("linear")
        self.factor = factor

    call = Scale.call


def declared(decorator):
    return decorator(
        type("Declared", (layers.Layer,), {"__annotations__": {"factor": float}, "call": Scale.call})
    )


@pytest.mark.parametrize(
    "kind", [Scale, ScaledActivation, *map(declared, [attrs.frozen, attrs.define, dataclasses.dataclass])]
)
def test_a_layer_keeps_its_settings(kind):
    model = model_of(layers.Sequential([kind(2.0)], trainable=False), kind(4.0))
    np.testing.assert_array_equal(model.predict(model.initial_weights, BATCH["x"]), 8 * BATCH["x"])


def test_a_built_in_layer_is_a_value():
    assert {layers.Dense(2), layers.Dense(2)} == {layers.Dense(2)}
    with pytest.raises(AttributeError):
        layers.Dense(2).trainable = False


class Wrapper(layers.Layer):
    def __init__(self, inner, key="inner"):
        super().__init__()
        self.inner, self.key = inner, key

    def initialize(self, key, input_type):
        return {self.key: self.inner.initialize(key, input_type)}

    def call(self, weights, x):
        return x + self.inner(weights[self.key], x)


def test_call_serves_parts_that_do_not_depend_on_the_mode():
    wrapped, residual = model_of(Wrapper(layers.Dense(3))), model_of(layers.Residual([layers.Dense(3)]))
    assert wrapped.weight_names.trainable == ("wrapper/inner/kernel", "wrapper/inner/bias")
    np.testing.assert_equal(step(wrapped, residual.initial_weights), step(residual))


class Careless(Scale):
    def apply(self, weights, x, **_):
        return layers.LayerOutput(x, None, {"count": 1})


class Forgetful(layers.Composite):
    def compose(self, run, x):
        return run(layers.Dense(3), x)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Wrapper(layers.Dropout(0.1)), "wrapper.*`call` is not told"),
        (Wrapper(layers.Sequential([layers.BatchNormalization()])), "`call` is not told"),
        (Wrapper(layers.Dense(3, trainable=False), "other"), "`inner` is frozen"),
        (Careless(1), "careless/count.*no statistic"),
        (Forgetful(), "does not hold"),
        (layers.Composite(), "does not define `compose`"),
        (Block([layers.Dense(2), layers.Conv1D(1, 1)]), r"layer 0 \(block\): others/0: Conv1D needs"),
    ],
)
def test_what_would_train_wrongly_is_refused(layer, message):
    with pytest.raises(ft.FedtypesError, match=message):
        model_of(layer)


def test_the_summary_has_a_row_for_each_layer(capsys):
    model_of(layers.Dense(1000, trainable=False), layers.Sequential(parts())).summary()
    assert capsys.readouterr().out.splitlines() == [
        "Layer       Class       Output           Parameters",
        "---------------------------------------------------",
        "dense       Dense       float32[?,1000]       4,000",
        "sequential  Sequential  float32[?,3]          4,035",
        "---------------------------------------------------",
        "Total parameters: 8,035 (0.03 MB)",
        "Trainable parameters: 4,027 (0.02 MB)",
        "Non-trainable parameters: 4,008 (0.02 MB)",
    ]
