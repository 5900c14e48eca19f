"""Ops that are large enough to be tiled, blocked and split over a mesh."""

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same, examples
from tests.runtime.comparing import COMPILED, WIDTHS, assert_backends_agree, guarded

SIZES = [131, 1, 2, 5, 10, 16, 33, 48, 64, 67, 200, 523]
EPILOGUES = [
    lambda product, c: product,
    lambda product, c: ops.relu(product + c[0]),
    lambda product, c: c - 2 * product,
    lambda product, c: (product.T, np.where(c > 0, product, 0)),
    lambda product, c: np.sum(product * c, 0),
]


def small_integers(rng, shape, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return rng.integers(-2, 3, shape).astype(dtype)


@examples(24)
@given(st.randoms(use_true_random=True))
def test_products(choose):
    sizes = dict(zip("mkn", choose.choices(SIZES, k=3)))
    unknown, dtype = choose.choice(["", "", "m", "k", "n", "mkn"]), choose.choice(["f4", "f4", "f8", "i4"])
    left, right, epilogue = choose.choice(["mk", "km"]), choose.choice(["kn", "nk"]), choose.choice(EPILOGUES)
    note(f"{sizes} {unknown=} {dtype} {left} {right} epilogue {EPILOGUES.index(epilogue)}")
    words = (left, right, "mn")
    computation = ft.numpy_computation(
        lambda a, b, c: epilogue(np.einsum(f"{left},{right}->mn", a, b), c),
        *(ft.TensorType(dtype, [None if k in unknown else sizes[k] for k in word]) for word in words),
    )
    rng, width = np.random.default_rng(0), choose.choice(WIDTHS)
    for _ in range(3 if unknown else 1):
        arrays = [small_integers(rng, [sizes[k] for k in word], dtype) for word in words]
        assert_backends_agree(computation, *arrays, width=width, slack=0)
        sizes |= {k: choose.choice([0, *SIZES]) for k in unknown}


@pytest.mark.parametrize("width", WIDTHS)
def test_a_wide_layer_and_its_update_at_any_batch_size(width):
    """The weight's rows are prefetched, and the update's sum ends before, on and after the end of a block."""
    computation = ft.numpy_computation(
        lambda x, g, w, v: (ops.relu(x @ w), w - 2 * (x.T @ g), v - g[:, :7].T @ x),
        *("float32[?,211]", "float32[?,83]", "float32[211,83]", "float32[7,211]"),
    )
    rng = np.random.default_rng(0)
    for rows in (0, 1, 10, 31, 511, 512, 513, 1024):
        arrays = [small_integers(rng, shape) for shape in [(rows, 211), (rows, 83), (211, 83), (7, 211)]]
        assert_backends_agree(computation, *arrays, width=width, slack=0)


@examples(6)
@given(st.randoms(use_true_random=True))
def test_convolutions_and_their_gradients(choose):
    image = (*choose.choices([9, 12, 14, 17], k=2), choose.choice([1, 3, 8, 19]))
    kernel = (*choose.choices([1, 2, 3, 5], k=2), image[2], choose.choice([1, 6, 16, 35]))
    strides, padding = choose.choices([1, 1, 2], k=2), choose.choice(["same", "valid"])
    pooling = choose.choice([(2, 2, "valid"), (3, 2, "same"), (2, 1, "valid"), (4, 3, "same")])
    note(f"{image} {kernel} {strides} {padding} {pooling}")

    def loss(x, w):
        pooled = ops.max_pool2d(ops.relu(ops.conv2d(x, w, strides, padding) + w[0, 0, 0]), *pooling)
        return np.sum(pooled * (ops.arange(kernel[3], dtype=np.float32) % 3)), pooled

    types = ft.TensorType(np.float32, (None, *image)), ft.TensorType(np.float32, kernel)
    computation = ft.numpy_computation(ft.grad(loss, (0, 1), has_aux=True), *types)
    rng, width = np.random.default_rng(0), choose.choice(WIDTHS)
    for rows in (0, 1, 5):
        arrays = small_integers(rng, (rows, *image)), small_integers(rng, kernel)
        assert_backends_agree(computation, *arrays, width=width, slack=0)


def test_a_long_sum_stays_accurate():
    x = np.random.default_rng(0).random((1_000_003, 2), np.float32)
    with COMPILED:
        total = ft.numpy_computation(lambda x: np.sum(x), "float32[?,2]")(x)
    assert total == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


def training_step(x, w):
    def loss(w):
        hidden = np.tanh(x @ w)
        images = hidden[:, :120].reshape(-1, 10, 4, 3)
        features = ops.max_pool2d(ops.conv2d(images, w[:27, :17].reshape(3, 3, 3, 17), 1, "same"), 3, 2)
        return np.mean(ops.log_softmax(hidden @ w.T) * x) + np.var(features)

    value, gradient = ft.value_and_grad(loss)(w)
    return value, w - 0.1 * gradient, np.sum(x, 0), np.max(x, 1), x @ w[:, 0], np.concatenate([x.T, x.T * 2])


@pytest.mark.parametrize("width", WIDTHS)
def test_a_mesh_changes_no_bit(width):
    computation = ft.numpy_computation(training_step, "float32[?,149]", "float32[149,131]")
    rng = np.random.default_rng(0)
    for rows in (2, 131):
        arrays = rng.standard_normal((rows, 149), np.float32), rng.standard_normal((149, 131), np.float32) / 9
        with guarded(width):
            with COMPILED:
                alone = computation(*arrays)
            with ft.LocalExecutor(devices=3, server_mesh=ft.Mesh(3)):
                assert_same(computation(*arrays), alone, slack=0)
        assert_backends_agree(computation, *arrays, width=width, slack=10)
