"""Layers against Keras's, with the same arguments and the same weights."""

import os

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.learning import layers
from fedtypes.learning.layers.nesting import by_path

pytest.importorskip(os.environ.setdefault("KERAS_BACKEND", "jax"), reason="needs the `keras` extra")
keras = pytest.importorskip("keras", reason="needs the `keras` extra")
RNG = np.random.default_rng(0)
IMAGES, SEQUENCES = RNG.standard_normal((2, 6, 9, 4), np.float32), RNG.standard_normal((2, 7, 4), np.float32)
MASK = np.array([[1, 1, 1, 1, 0, 0, 0], [0, 1, 1, 0, 1, 1, 1]], bool)
FIRST = {"data_format": "channels_first"}


def shared_weights(ours, theirs, x):
    """Random weights for our layer, which Keras's gets too. Both must agree on names, order and shapes."""
    initial = ours.initialize(ft.ops.random.key(0), ft.type_from_tensors(x))
    paths = by_path(initial)
    assert [(path, w.shape) for path, w in paths.items()] == [
        (w.path.split("/", 1)[1], tuple(w.shape)) for w in theirs.weights
    ]
    values = [0.5 * RNG.standard_normal(w.shape, np.float32) for w in paths.values()]
    theirs.set_weights(values)
    return tree_like(initial, values)


def assert_close(found, expected):
    np.testing.assert_allclose(found, keras.ops.convert_to_numpy(expected), rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("name", "x", "args", "options"),
    [
        ("Conv1D", SEQUENCES, (6, 3, 2, "same"), {"groups": 2, "activation": "gelu"}),
        ("Conv1D", SEQUENCES, (3, 2, 1, "causal"), {"dilation_rate": 3}),
        ("Conv1D", SEQUENCES, (3, 2), {**FIRST, "use_bias": False}),
        ("Conv2D", IMAGES, (6, (2, 3), 1, "same"), {"dilation_rate": (3, 2), "groups": 2}),
        ("Conv2D", IMAGES, (3, 2, 2), {**FIRST, "activation": "softmax"}),
        ("DepthwiseConv2D", IMAGES, (3, 2, "same", 2), {"activation": "relu"}),
        ("DepthwiseConv2D", IMAGES, (2,), {**FIRST, "dilation_rate": 2}),
        ("MaxPooling2D", IMAGES, (3, 2, "same"), FIRST),
        ("AvgPool2D", IMAGES, ((2, 3),), FIRST),
        ("GlobalAveragePooling2D", IMAGES, (), {**FIRST, "keepdims": True}),
        ("GlobalAveragePooling1D", SEQUENCES, (), {}),
        ("GlobalAveragePooling1D", SEQUENCES, (), {**FIRST, "keepdims": True}),
        ("Flatten", IMAGES, (), FIRST),
        ("Softmax", IMAGES, ((1, 2),), {}),
        ("RMSNormalization", SEQUENCES, (), {}),
        ("RMSNormalization", IMAGES, ((2, 3), 0.1), {}),
    ],
)
def test_a_layer_gives_what_keras_gives(name, x, args, options):
    if not hasattr(keras.layers, name):
        pytest.skip(f"this Keras has no {name}")
    ours, theirs = getattr(layers, name)(*args, **options), getattr(keras.layers, name)(*args, **options)
    theirs.build(x.shape)
    assert_close(ours(shared_weights(ours, theirs, x), x), theirs(x))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("args", [(2, 3), (3, 2, 5, 0.5, False, 6)])
def test_self_attention(args, is_causal):
    ours = layers.MultiHeadAttention(*args, use_causal_mask=is_causal)
    theirs = keras.layers.MultiHeadAttention(*args)
    theirs.build(SEQUENCES.shape, SEQUENCES.shape)
    weights = shared_weights(ours, theirs, SEQUENCES)
    assert_close(ours(weights, SEQUENCES), theirs(SEQUENCES, SEQUENCES, use_causal_mask=is_causal))
    found, mask, _ = ours.apply(weights, SEQUENCES, mask=MASK)
    expected = theirs(SEQUENCES, SEQUENCES, query_mask=MASK, value_mask=MASK, use_causal_mask=is_causal)
    assert_close(found[MASK], expected[MASK])
    assert mask is MASK


def test_attention_to_another_sequence():
    query = IMAGES[:, 0, :5, :3]
    ours, theirs = layers.MultiHeadAttention(2, 3), keras.layers.MultiHeadAttention(2, 3)
    theirs.build(query.shape, SEQUENCES.shape)
    weights = shared_weights(ours, theirs, (query, SEQUENCES))
    assert_close(
        ours(weights, (query, SEQUENCES), mask=(None, MASK)), theirs(query, SEQUENCES, value_mask=MASK)
    )


def test_a_mean_over_steps_leaves_out_the_masked():
    expected = keras.layers.GlobalAveragePooling1D()(SEQUENCES, mask=MASK)
    assert_close(layers.GlobalAveragePooling1D()({}, SEQUENCES, mask=MASK), expected)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("size", "extra"), [(2, None), ((3, 4), 1), ((1, 2), 0), ((4, 3), (2, 1))])
def test_a_transposed_convolution_pads_as_keras_does(size, extra, padding):
    kernel = RNG.standard_normal((*np.broadcast_to(size, 2), 3, 4), np.float32)
    expected = keras.ops.conv_transpose(IMAGES, kernel, (3, 2), padding, extra)
    assert_close(ft.ops.conv2d_transpose(IMAGES, kernel, (3, 2), padding, output_padding=extra), expected)
