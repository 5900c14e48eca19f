import itertools
import math

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers

pytestmark = pytest.mark.usefixtures("evaluator")

KEY = ft.ops.random.key(0)
MASK = np.array([[True, False, True, False], [False, True, True, True]])


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def random_weights(layer, x):
    """Weights that hide no mistake behind a 0 or a 1."""
    rng = np.random.default_rng(1)
    shapes = layer.initialize(KEY, ft.type_from_tensors(x))
    return {
        name: rng.uniform(0.5, 1.5, w.shape) * (1 if "var" in name else rng.choice([-0.5, 0.5], w.shape))
        for name, w in shapes.items()
    }


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def slide(x, size, stride, before, counts, reduce):
    """Reduces each window, in which the cells outside the image are NaN."""
    padded = np.pad(x, [(0, 0), (before[0], 9), (before[1], 9), (0, 0)], constant_values=np.nan)
    corners = itertools.product(range(0, counts[0] * stride, stride), range(0, counts[1] * stride, stride))
    cells = [reduce(padded[:, i : i + size[0], j : j + size[1]]) for i, j in corners]
    return np.stack(cells, 1).reshape(len(x), *counts, -1)


def convolve(w, x):
    product = slide(
        x, (3, 2), 2, (1, 0), (3, 2), lambda cells: np.tensordot(np.nan_to_num(cells), w["kernel"], 3)
    )
    return np.tanh(product + w["bias"])


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)


def lstm_cell(w, x, h, c):
    i, f, g, o = (x @ w["kernel"] + h @ w["recurrent_kernel"] + w["bias"]).reshape(4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def gru_cell(w, x, h, _):
    bias = w.get("bias", np.zeros((2, 9)))
    xz, xr, xh = (x @ w["kernel"] + bias[0]).reshape(3, -1)
    hz, hr, hh = (h @ w["recurrent_kernel"] + bias[1]).reshape(3, -1)
    return sigmoid(xz + hz) * h + (1 - sigmoid(xz + hz)) * np.tanh(xh + sigmoid(xr + hr) * hh), None


def classic_gru_cell(w, x, h, _):
    (xz, xr, xh), (uz, ur, uh) = (
        (x @ w["kernel"] + w["bias"]).reshape(3, -1),
        np.hsplit(w["recurrent_kernel"], 3),
    )
    return sigmoid(xz + h @ uz) * h + (1 - sigmoid(xz + h @ uz)) * np.tanh(
        xh + (sigmoid(xr + h @ ur) * h) @ uh
    ), None


def recur(cell, w, x, mask=None):
    outputs = np.zeros((*x.shape[:2], 3))
    for row in range(len(x)):
        h = c = np.zeros(3)
        for step in range(x.shape[1]):
            if mask is None or mask[row, step]:
                h, c = cell(w, x[row, step], h, c)
            outputs[row, step] = h
    return outputs


IMAGES, STEPS = draw(2, 5, 4, 6), draw(2, 4, 2)
CASES = [
    (layers.Dense(3, "relu"), STEPS, lambda w, x: np.maximum(x @ w["kernel"] + w["bias"], 0)),
    (layers.Dense(3, np.sin, use_bias=False), STEPS, lambda w, x: np.sin(x @ w["kernel"])),
    (layers.Conv2D(3, (3, 2), 2, "SAME", activation="tanh"), IMAGES, convolve),
    (
        layers.MaxPool2D(padding="same"),
        IMAGES,
        lambda w, x: slide(x, (2, 2), 2, (0, 0), (3, 2), lambda c: np.nanmax(c, (1, 2))),
    ),
    (
        layers.MaxPool2D(3, 1),
        IMAGES,
        lambda w, x: slide(x, (3, 3), 1, (0, 0), (3, 2), lambda c: c.max((1, 2))),
    ),
    (
        layers.AveragePooling2D(3, 2, "same"),
        IMAGES,
        lambda w, x: slide(x, (3, 3), 2, (1, 0), (3, 2), lambda c: np.nanmean(c, (1, 2))),
    ),
    (layers.GlobalAveragePooling2D(), IMAGES, lambda w, x: x.mean((1, 2))),
    (layers.Flatten(), IMAGES, lambda w, x: x.reshape(2, 120)),
    (layers.Reshape((-1, 8)), IMAGES, lambda w, x: x.reshape(2, 15, 8)),
    (
        layers.Embedding(5, 3, dtype=np.float64),
        np.array([[4, 0], [4, 1]], np.uint8),
        lambda w, x: w["embeddings"][x],
    ),
    (layers.LSTM(3), STEPS, lambda w, x: recur(lstm_cell, w, x)[:, -1]),
    (layers.GRU(3, return_sequences=True), STEPS, lambda w, x: recur(gru_cell, w, x)),
    (layers.GRU(3, use_bias=False), STEPS, lambda w, x: recur(gru_cell, w, x)[:, -1]),
    (layers.GRU(3, reset_after=False), STEPS, lambda w, x: recur(classic_gru_cell, w, x)[:, -1]),
    (layers.BatchNormalization(), IMAGES, lambda w, x: standardized(x, (0, 1, 2)) * w["gamma"] + w["beta"]),
    (
        layers.BatchNormalization(1, scale=False),
        STEPS,
        lambda w, x: standardized(x, (0, 2)) + w["beta"][:, None],
    ),
    (layers.LayerNormalization(), STEPS, lambda w, x: standardized(x, 2) * w["gamma"] + w["beta"]),
    (
        layers.LayerNormalization([-1, 1], center=False),
        IMAGES,
        lambda w, x: standardized(x, (1, 3)) * w["gamma"][:, None],
    ),
    (
        layers.GroupNormalization(2),
        IMAGES,
        lambda w, x: standardized(x.reshape(2, 20, 2, 3), (1, 3)).reshape(x.shape) * w["gamma"] + w["beta"],
    ),
    (
        layers.GroupNormalization(-1, 1, center=False),
        STEPS,
        lambda w, x: standardized(x, 2) * w["gamma"][:, None],
    ),
]


@pytest.mark.parametrize(("layer", "x", "reference"), CASES, ids=[type(case[0]).__name__ for case in CASES])
def test_outputs_and_gradients_match_numpy(layer, x, reference):
    weights = random_weights(layer, x)
    expected = reference(weights, x)
    types = ft.type_from_tensors(weights), ft.TensorType(x.dtype, [None, *x.shape[1:]])
    traced = ft.numpy_computation(lambda w, x: layer(w, x, training=True), *types)
    assert traced.type_signature.result.shape == (None, *expected.shape[1:])
    for found in (layer(weights, x, training=True), traced(weights, x)):
        np.testing.assert_allclose(found, expected, atol=1e-12)

    def moved(step):
        return ft.tree_map(lambda a: a + step * np.cos(a * 99) if a.dtype.kind == "f" else a, (weights, x))

    projection = draw(*expected.shape)
    slope = np.sum((reference(*moved(1e-6)) - reference(*moved(-1e-6))) * projection) / 2e-6
    gradients = ft.grad(lambda both: np.sum(layer(*both, training=True) * projection))((weights, x))
    terms = ft.tree_map(lambda g, a: np.sum(g * np.cos(a * 99.0)), gradients, (weights, x))
    assert sum(ft.tree_leaves(terms)) == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize(("kind", "cell"), [(layers.LSTM, lstm_cell), (layers.GRU, gru_cell)])
def test_a_masked_step_carries_the_state_over(kind, cell):
    weights = random_weights(kind(3), STEPS)
    expected = recur(cell, weights, STEPS, MASK)
    sequences = kind(3, return_sequences=True).apply(weights, STEPS, mask=MASK)
    last = kind(3).apply(weights, STEPS, mask=MASK)
    np.testing.assert_allclose(sequences.output, expected)
    np.testing.assert_allclose(last.output, expected[:, -1])
    assert (sequences.mask == MASK).all() and last.mask is None


def test_a_mask_lasts_as_long_as_its_axes():
    assert layers.Activation("tanh").apply({}, STEPS, mask=MASK).mask is MASK
    assert layers.Flatten().apply({}, STEPS, mask=MASK).mask is None
    assert layers.Reshape((2, 4)).apply({}, STEPS, mask=MASK).mask is None


def test_batch_normalization_tracks_the_unmasked_steps_only_in_training():
    layer = layers.BatchNormalization(momentum=0.9)
    w = random_weights(layer, STEPS)
    updates = layer.apply(w, STEPS, training=True, mask=MASK).updates
    np.testing.assert_allclose(updates["moving_mean"], 0.9 * w["moving_mean"] + 0.1 * STEPS[MASK].mean(0))
    np.testing.assert_allclose(
        updates["moving_variance"], 0.9 * w["moving_variance"] + 0.1 * STEPS[MASK].var(0)
    )
    assert (
        layer.apply(w, STEPS, training=True, mask=MASK & False).updates["moving_mean"] == w["moving_mean"]
    ).all()

    expected = (STEPS - w["moving_mean"]) / np.sqrt(w["moving_variance"] + 1e-3) * w["gamma"] + w["beta"]
    for result in (
        layer.apply(w, STEPS),
        layers.BatchNormalization(trainable=False).apply(w, STEPS, training=True),
    ):
        np.testing.assert_allclose(result.output, expected)
        assert not result.updates


def test_dropout_keeps_the_mean_and_does_nothing_in_inference():
    layer, x = layers.Dropout(0.2), np.ones((100, 100), np.float32)
    dropped = layer({}, x, training=True, key=KEY)
    assert set(dropped.flat) == {0, 1.25} and dropped.dtype == np.float32
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    assert (layers.Dropout(0.2, seed=1)({}, x, training=True, key=KEY) != dropped).any()
    assert (layer({}, x) == 1).all()
    assert (layers.Dropout(0)({}, x, training=True, key=KEY) == 1).all()


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("elu", lambda x: x if x > 0 else math.expm1(x)),
        ("exponential", math.exp),
        ("gelu", lambda x: x * (1 + math.erf(x / math.sqrt(2))) / 2),
        ("leaky_relu", lambda x: max(x, 0.2 * x)),
        ("relu6", lambda x: min(max(x, 0), 6)),
        ("selu", lambda x: 1.05070098 * (x if x > 0 else 1.67326324 * math.expm1(x))),
        ("silu", lambda x: x * sigmoid(x)),
        ("softplus", lambda x: math.log1p(math.exp(x))),
        ("softsign", lambda x: x / (1 + abs(x))),
    ],
)
def test_activations(name, reference):
    x = np.array([[-200, -3, -0.5, 0, 0.1, 2, 7, 80]], np.float32)
    layer = layers.Activation(name)
    np.testing.assert_allclose(layer({}, x)[0], list(map(reference, x[0].tolist())), rtol=1e-5, atol=1e-6)
    assert np.isfinite(ft.grad(lambda x: layer({}, x).sum())(x)).all()


@pytest.mark.parametrize(
    ("name", "stddev", "limit"),
    [
        ("zeros", 0, 0),
        ("glorot_uniform", math.sqrt(2 / 900), math.sqrt(6 / 900)),
        ("glorot_normal", math.sqrt(2 / 900), 2.28 * math.sqrt(2 / 900)),
        ("he_normal", math.sqrt(2 / 360), 2.28 * math.sqrt(2 / 360)),
        ("lecun_uniform", math.sqrt(1 / 360), math.sqrt(3 / 360)),
        ("uniform", 0.05 / math.sqrt(3), 0.05),
    ],
)
def test_initializers_have_their_spread(name, stddev, limit):
    kernel = layers.Conv2D(60, 3, kernel_initializer=name).initialize(KEY, "uint8[?,?,?,40]")["kernel"]
    assert (kernel.shape, kernel.dtype) == ((3, 3, 40, 60), np.float32)
    assert np.sqrt(np.mean(kernel**2)) == pytest.approx(stddev, rel=0.02)
    assert np.abs(kernel).max() == pytest.approx(limit, rel=0.01)


def test_an_lstm_starts_orthogonal_and_remembering():
    weights = layers.LSTM(3, kernel_initializer="orthogonal").initialize(KEY, "float32[?,?,20]")
    np.testing.assert_allclose(
        weights["recurrent_kernel"] @ weights["recurrent_kernel"].T, np.eye(3), atol=1e-6
    )
    np.testing.assert_allclose(weights["kernel"].T @ weights["kernel"], np.eye(12), atol=1e-6)
    assert weights["bias"].tolist() == [0] * 3 + [1] * 3 + [0] * 6


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: layers.Dense(0), "`units` must be at least 1"),
        (lambda: layers.Dense(2.5), "`units` must be an integer"),
        (lambda: layers.Dense(2, "rleu"), "did you mean 'relu'"),
        (lambda: layers.Dense(2, kernel_initializer="he"), "no initializer 'he'"),
        (lambda: layers.Dense(2).initialize(KEY, "float32[?]"), "a batch axis and at least one other"),
        (lambda: layers.Dense(2).initialize(KEY, "float32[?,?]"), "of known size"),
        (lambda: layers.Conv2D(2, (3, 0)), "positive integer or a pair"),
        (lambda: layers.Conv2D(2, 3, padding="full"), "no padding 'full'"),
        (lambda: layers.Conv2D(2, 3).initialize(KEY, "float32[?,8,8]"), "4 axes"),
        (lambda: layers.Reshape((-1, -1)), "at most one -1"),
        (lambda: layers.Reshape((7, -1))({}, STEPS), "cannot"),
        (lambda: layers.Dropout(1), "`rate` must be"),
        (lambda: layers.Dropout(0.5)({}, STEPS, training=True), "needs a key"),
        (lambda: layers.GroupNormalization(4).initialize(KEY, "float32[?,6]"), "do not split"),
        (lambda: layers.Embedding(2, 1)({"embeddings": np.ones((2, 1))}, [[-1]]), "out of range"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ft.FedtypesError, match=message):
        mistake()
