"""Programs at which the compiler's rewrites aim, and neighbours that they must leave alone."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same
from tests.runtime.comparing import COMPILED, WIDTHS, assert_backends_agree
from tests.runtime.rounds import peak_bytes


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


def gradient_of(w, x):
    return np.sign(x.T @ np.sign(x @ w))


def with_momentum(w, velocity, first, x):
    velocity = np.sign(velocity + gradient_of(w, x) + (w - first))
    return (w - velocity, velocity), None


def tied(w, other, first, x):
    tokens = np.argmax(x, 1)
    change = ft.grad(lambda w: np.sum(np.abs(ops.gather(w, tokens) @ w.T + x) + np.sum(x @ w)))(w)
    return (w - np.sign(change), other), None


NARROW_STEPS = {
    "momentum and a proximal term": with_momentum,
    "a tied embedding": tied,
    "states that trade places": lambda w, other, first, x: ((other, w - gradient_of(w, x)), w),
    "rows that change": lambda w, other, first, x: ((ops.scatter_add(w, [1, 0], (x @ w)[:2]), w[::-1]), None),
    "other ways to read it": lambda w, other, first, x: (
        (w - gradient_of(w, x), other),
        (
            w.ravel()[::7],
            w.T[1],
            w.reshape(10, -1),
            w.sum(0),
            x[0] @ w,
            w.T @ other,
            (x.T @ x[:, :3]).ravel(),
        ),
    ),
    "an inner loop": lambda w, other, first, x: (
        (ops.scan(lambda w, _: (w - gradient_of(w, x), None), w, length=2)[0], other + w),
        None,
    ),
}


@pytest.mark.parametrize("step", NARROW_STEPS.values(), ids=NARROW_STEPS)
def test_a_narrow_weight_in_a_loop(step):
    def loop(w, other, xs):
        return ops.scan(lambda state, x: step(*state, w, x), (w, other), xs)

    check(loop, integers(130, 3), integers(130, 3, high=2), integers(3, 5, 130))


@pytest.mark.parametrize(
    ("rows", "columns", "dtype", "width"),
    [(128, 2, np.float32, 16), (133, 12, np.float32, 4), (256, 7, np.float64, 8), (129, 10, np.int32, 16)],
)
def test_a_narrow_weight_meets_batches_of_any_size(rows, columns, dtype, width):
    def train(w, x):
        return ft.Dataset.from_tensor_slices(x).batch(6).reduce(w, lambda w, x: w - gradient_of(w, x))

    w, x = integers(rows, columns, dtype=dtype), integers(13, rows, dtype=dtype)
    check(train, w, x, unknown=[1], width=width)


RUNNING_SUMS = {
    "of rows": lambda total, h, x: (total + np.sum(x, 0), None),
    "of transposed rows": lambda total, h, x: (np.sum(x.T, 1) + total, None),
    "of what is returned": lambda total, h, x: (total + np.sum(y := x * h, 0), y),
    "of what is not kept": lambda total, h, x: (total + np.sum(x * h, 0), None),
    "that is read": lambda total, h, x: (total + np.sum(x, 0), total),
    "whose term is read": lambda total, h, x: (total + (term := np.sum(x, 0)), term),
    "that is broadcast": lambda total, h, x: (total + np.sum(x), None),
    "of maxima": lambda total, h, x: (total + np.max(x, 0), None),
    "of products": lambda total, h, x: (total + h[:, 0] @ x, None),
}


@pytest.mark.parametrize("step", RUNNING_SUMS.values(), ids=RUNNING_SUMS)
def test_a_running_sum(step):
    def loop(total, h, xs):
        def body(state, x):
            total, y = step(*state, x)
            return (total, np.sign(state[1] + x)), y

        return ops.scan(body, (total, h), xs, reverse=True)

    total, h = integers(5), integers(5, 5)
    computation = check(loop, total, h, integers(4, 5, 5), unknown=[2])
    assert_backends_agree(computation, total, h, integers(0, 5, 5), width=16, slack=0)


def test_a_scan_without_steps_does_not_reshape_its_running_sum():
    def loop(xs):
        return ops.scan(
            lambda total, x: (total + np.sum(x, 0).reshape(2, 3), None), ops.zeros((2, 3), xs.dtype), xs
        )[0]

    computation = ft.numpy_computation(loop, "float32[?,2,?]")
    for steps, columns in [(0, 5), (3, 5), (3, 6)]:
        assert_backends_agree(computation, integers(steps, 2, columns), slack=0)


def test_a_sum_of_products_does_not_save_a_weight_for_each_step():
    def loop(w, xs):
        return ops.scan(lambda total, x: (total + np.sign(x) @ w.T, None), xs[0], xs)[0]

    w, xs = integers(64, 64), integers(500, 64)
    computation = ft.numpy_computation(loop, "float32[64,64]", "float32[?,64]")
    ft.explain(computation)  # Compiling takes memory too.
    assert peak_bytes(computation, w, xs) < len(xs) * w.nbytes / 4
    assert_backends_agree(computation, w, xs, width=16, slack=0)


def test_a_long_chain_of_ops():
    def chain(x):
        for i in range(1500):
            x = np.maximum(x, x[::-1] - i % 3) if i % 50 == 0 else -x
        return x

    check(chain, integers(37))


def test_a_reshape_to_nothing_still_checks_its_size():
    with pytest.raises(ft.FedtypesError, match="cannot reshape"):
        ft.numpy_computation(lambda x: x.reshape(0), "float32[?]")([1, 2, 3])
