"""Products and sums that leave a scan, and neighbours that must stay."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.runtime.comparing import assert_backends_agree, check, integers
from tests.runtime.rounds import peak_bytes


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


def logits(w, xs):
    return ops.scan(lambda state, x: (state, np.max(x @ w, -1)), 0.0, xs)[1]


def gradient_of_logits(w, xs):
    return ops.scan(lambda total, x: (total + x.T @ np.sign(x @ w), None), np.zeros_like(w), xs)[0]


@pytest.mark.parametrize("columns", [4000, None])
@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (logits, lambda w, xs: [np.max(x @ w, -1) for x in xs]),
        (gradient_of_logits, lambda w, xs: sum(x.T @ np.sign(x @ w) for x in xs)),
    ],
)
def test_a_wide_product_is_not_held_for_all_steps(loop, expected, columns):
    w, xs = integers(4, 4000), integers(100, 16, 4)
    computation = ft.numpy_computation(loop, ft.TensorType(np.float32, (4, columns)), "float32[?,16,4]")
    np.testing.assert_array_equal(computation(w, xs[:2]), expected(w, xs[:2]))
    assert peak_bytes(computation, w, xs) < 10 * (xs[0] @ w).nbytes
