"""Programs at which the compiler's rewrites aim, and neighbours that they must leave alone."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same
from tests.runtime.comparing import COMPILED, WIDTHS, assert_backends_agree


def integers(*shape, low=-2, high=3, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


def check(function, *arrays, unknown=(), width=16):
    """The first axis of the arrays at `unknown` has no declared size."""
    types = [
        ft.TensorType(x.dtype, (None, *x.shape[1:]) if i in unknown else x.shape)
        for i, x in enumerate(arrays)
    ]
    computation = ft.numpy_computation(function, *types)
    assert_backends_agree(computation, *arrays, width=width, slack=0)
    return computation


def embedding_gradient(table, tokens):
    return ft.grad(lambda table: np.sum(ops.gather(table, tokens) * tokens[:, None].astype(np.float32)))(
        table
    )


TABLE_STEPS = {
    "a sparse update": lambda table, i: (table - 0.5 * embedding_gradient(table, i), None),
    "a sparse sum": lambda table, i: (table + embedding_gradient(table, i) * 2, None),
    "a gradient minus the table": lambda table, i: (2 * embedding_gradient(table, i) - table, None),
    "a scatter into ones": lambda table, i: (table - 2 * ops.scatter_add(np.ones_like(table), i, 1.0), None),
    "rows that change": lambda table, i: (ops.index_update(table, i[0], table[i[1]] + 1), None),
    "old rows read late": lambda table, i: (ops.scatter_add(table, i, 1.0), table[i] + np.sum(table)),
    "new rows read": lambda table, i: ((new := ops.scatter_add(table, i, 1.0)), new[i]),
    "an inner loop": lambda table, i: (
        ops.scan(lambda t, k: (ops.index_update(t, k, t[k] + 1), None), table, i)[0],
        table[0],
    ),
}


@pytest.mark.parametrize("step", TABLE_STEPS.values(), ids=TABLE_STEPS)
def test_a_table_in_a_loop(step):
    tokens = integers(4, 5, low=0, high=7, dtype=np.int32)
    check(lambda table, tokens: ops.scan(step, table, tokens), integers(200, 3), tokens, unknown=[1])


def test_weights_with_padded_rows_read_in_other_ways():
    def step(w, x):
        return w - np.sign(x.T @ np.sign(x @ w)), (
            w.ravel()[::7],
            w.T[3],
            w[np.array([2, 0])],
            w.reshape(7, -1),
        )

    check(lambda w, xs: ops.scan(step, w, xs), integers(5, 21), integers(3, 4, 5))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, bool])
def test_transposed_copies(width, dtype):
    x = integers(19, 3, 37, low=0, high=2 if dtype is bool else 200, dtype=dtype)
    check(lambda x: (x.T, x[:, 1, 5:10].T), x, unknown=[0], width=width)


@pytest.mark.parametrize(
    ("channels", "filters", "strides"), [(1, 6, 1), (3, 20, 1), (16, 24, 1), (6, 40, (1, 2))]
)
def test_a_convolutions_gradients_over_a_large_batch(channels, filters, strides):
    def gradients(x, w):
        return ft.grad(lambda x, w: np.sum(np.abs(ops.conv2d(x, w, strides, "same"))), (0, 1))(x, w)

    x, w = integers(9, 17, 18, channels), integers(3, 3, channels, filters)
    computation = check(gradients, x, w, unknown=[0])
    x, w = x * np.float32(0.1), w * np.float32(0.7)
    with COMPILED:
        alone = computation(x, w)
    with ft.LocalExecutor(3, server_mesh=ft.Mesh(3)):
        assert_same(computation(x, w), alone, slack=0)


def test_products_leave_a_scan():
    def loss(weights, xs):
        def step(h, x):
            h = np.sign(h) @ weights[0] + x @ weights[1]
            return h, h

        return np.sum(ops.scan(step, np.zeros_like(xs[0, :, :5]), xs, reverse=True)[1])

    check(
        lambda u, w, xs: ft.value_and_grad(loss)((u, w), xs),
        integers(5, 5),
        integers(7, 5),
        integers(6, 3, 7),
        unknown=[2],
    )


def test_a_long_chain_of_ops():
    def chain(x):
        for i in range(1500):
            x = np.maximum(x, x[::-1] - i % 3) if i % 50 == 0 else -x
        return x

    check(chain, integers(37))


def test_a_reshape_to_nothing_still_checks_its_size():
    with pytest.raises(ft.FedtypesError, match="cannot reshape"):
        ft.numpy_computation(lambda x: x.reshape(0), "float32[?]")([1, 2, 3])
