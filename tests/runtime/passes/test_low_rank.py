"""Norms and sums that are taken from a stack's parts are those of the stack."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same
from tests.runtime.comparing import COMPILED, EVALUATOR, assert_backends_agree

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def recurrent(w, xs):
    return ops.scan(lambda h, x: (np.tanh(h @ w / 9 + x), None), xs[0], xs)[0]


LAYERS = {
    "dense": (lambda w, x: x @ w / 9, floats(24, 20), floats(5, 24)),
    "transposed": (lambda w, x: x[None] @ w.T / 9, floats(20, 24), floats(5, 24)),
    "over positions": (lambda w, x: x @ w / 9, floats(40, 32), floats(5, 3, 40)),
    "convolution": (lambda w, x: ops.conv2d(x[None], w) / 9, floats(3, 3, 8, 32), floats(5, 4, 4, 8)),
    "recurrent": (recurrent, floats(32, 32), floats(5, 3, 32)),
    "embedding": (
        lambda w, i: w[i] * np.float32([[1], [2], [3]]),
        floats(50, 4),
        np.int32([[7, 49, 7], [0, 1, 7], [3, 3, 3]]),
    ),
    "used twice": (lambda w, x: np.tanh(x @ w / 9) @ w / 9, floats(24, 24), floats(5, 24)),
    "tied": (lambda w, x: np.tanh(x[None] @ w / 9) @ w.T / 9, floats(24, 20), floats(5, 24)),
    "looked up twice": (lambda w, i: w[i[:2]] * w[i[2]], floats(50, 4), np.int32([[7, 49, 7], [0, 1, 7]])),
}
USES = {
    "norms": lambda g: np.sum(g * g, (1, 2)),
    "norms of a part": lambda g: np.sum(g * g, 1),
    "norms after a scale": lambda g: ft.vmap(lambda x: np.sum(np.square(x / np.linalg.norm(x) * 2)))(g),
    "products with a transpose": lambda g: np.sum(g.reshape(-1, 480) * g.mT.reshape(-1, 480), 1),
    "mean": lambda g: np.mean(-g.mT.astype(np.float64), 0).astype(np.float32),
    "weighted": lambda g: np.tensordot(ft.vmap(lambda x: np.vdot(x, x))(g), g, 1),
    "scaled by column": lambda g: np.sum(g * g[0, 0], 0),
    "as a divisor": lambda g: np.sum(g[:, :1, :1] / np.where(g == 0, 1, g), 0),
    "left out": lambda g: np.sum(np.where(g[:, :1, :1] > 0, 0, g), 0),
    "replaced by ones": lambda g: np.sum(np.where(g[:, :1, :1] > 0, g, 1), 0),
    "shifted": lambda g: np.sum(g + 1, 0),
    "less a shared row": lambda g: np.sum(np.square(np.ones((1, 24), np.float32) - g.mT), (1, 2)),
    "shifted twice": lambda g: np.sum(np.square(2 * (g + 1) - 3), (1, 2)),
    "a difference": lambda g: np.sum(np.square(g - g * g[:, :1, :1]), (1, 2)),
    "across examples": lambda g: np.sum(g.reshape(-1, 20), 0),
}


def gradients(layer, w, x, decay=0):
    def loss(w, x):
        return np.sum(np.sin(layer(w, x))) + (decay and decay * np.sum(w * w))

    return ft.vmap(ft.grad(loss), (None, 0))(w, x)


def clipped_sum(stack):
    norms = ft.vmap(np.linalg.norm)(stack)
    return norms, np.sum(
        ft.vmap(lambda g, n: np.where(np.isfinite(n), g / np.maximum(n, 1), 0))(stack, norms), 0
    )


def computation_of(function, w, x):
    return ft.numpy_computation(
        function, ft.type_from_tensors(w), ft.TensorType(x.dtype, [None, *x.shape[1:]])
    )


@pytest.mark.parametrize(("layer", "w", "x"), LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("decay", [0, 0.01])
def test_clipped_sums_never_make_the_stack(layer, w, x, decay):
    computation = computation_of(lambda w, x: clipped_sum(gradients(layer, w, x, decay)), w, x)
    with COMPILED:
        assert f"[?,{','.join(map(str, w.shape))}]" not in ft.explain(computation).ir(after="low_rank")
    for rows in (x, x[:0]):
        assert_backends_agree(computation, w, rows)


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_other_uses(use):
    layer, w, x = LAYERS["dense"]
    assert_backends_agree(computation_of(lambda w, x: use(gradients(layer, w, x)), w, x), w, x, slack=5)


def test_an_example_that_is_left_out_may_hold_nan(backend):
    layer, w, x = LAYERS["dense"]
    computation = computation_of(lambda w, x: clipped_sum(gradients(layer, w, x))[1], w, x)
    with EVALUATOR:
        expected = computation(w, x)
    assert_same(computation(w, np.concatenate([x, np.full((1, 24), np.nan, np.float32)])), expected)


def test_a_shared_term_of_examples_that_are_left_out_may_hold_nan(backend):
    layer, w, x = LAYERS["dense"]
    computation = computation_of(lambda w, x: clipped_sum(gradients(layer, w, x, np.nan))[1], w, x)
    assert_same(computation(w, x), np.zeros_like(w))


@pytest.mark.parametrize("depth", [1, 2])
def test_norms_of_factors_whose_squares_overflow(depth):
    a, b = floats(3, 32, depth) * 1e25, floats(3, depth, 32) * 1e-25
    assert_backends_agree(ft.numpy_computation(lambda a, b: np.sum(np.square(a @ b), (1, 2))), a, b)


@pytest.mark.parametrize(("dtype", "gap"), [(np.float32, 2.0**-14), (np.float64, 2.0**-30)])
def test_norms_of_terms_that_cancel(dtype, gap):
    a, b = np.ones((3, 32, 2), dtype), np.ones((3, 2, 32), dtype) * np.array([[1 + gap], [-1]], dtype)
    with COMPILED:
        found = ft.numpy_computation(lambda a, b: np.sum(np.square(a @ b), (1, 2)))(a, b)
    np.testing.assert_allclose(found, 1024 * gap**2, rtol=1e-6)
