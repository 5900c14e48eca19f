"""Weights that lie padded or transposed while a loop trains them."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.runtime.comparing import check, integers
from tests.runtime.listing import ir_of, updated_modes


def test_weights_with_padded_rows_read_in_other_ways():
    def step(w, x):
        return w - np.sign(x.T @ np.sign(x @ w)), (
            w.ravel()[::7],
            w.T[3],
            w[np.array([2, 0])],
            w.reshape(7, -1),
        )

    check(lambda w, xs: ops.scan(step, w, xs), integers(5, 21), integers(3, 4, 5))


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


PRODUCTS = {
    "operator": lambda x, w: x @ w,
    "dot": np.dot,
    "einsum": lambda x, w: np.einsum("bi,io->bo", x, w),
}


def strides_in_training(product, rows, columns):
    """The weight's stride along each axis, by that axis's size."""

    def step(w, x):
        return w - 0.1 * ft.grad(lambda w: np.sum(np.tanh(product(x, w))))(w), None

    types = f"float32[{rows},{columns}]", f"float32[?,8,{rows}]"
    return dict(updated_modes(ir_of(lambda w, xs: ops.scan(step, w, xs)[0], *types)))


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_each_row_of_a_weight_starts_on_a_cache_line(product):
    assert strides_in_training(product, 64, 100) == {64: 112, 100: 1}


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_rows_do_not_lie_a_large_power_of_two_apart(product):
    assert strides_in_training(product, 64, 1024)[64] % 1024 != 0


@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_a_narrow_weight_lies_transposed(product):
    strides = strides_in_training(product, 780, 10)
    assert strides[780] == 1 and strides[10] >= 780
