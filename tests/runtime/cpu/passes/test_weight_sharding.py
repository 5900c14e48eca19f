"""Weights that a loop trains on a mesh, where each device keeps its own columns."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same
from tests.runtime.comparing import COMPILED, EVALUATOR, guarded
from tests.runtime.rounds import bits

ROWS = 260


def gradient(w, x):
    return x.T @ np.tanh(x @ w)


def sgd(w, m, x):
    return w - 0.01 * gradient(w, x), m


def momentum(w, m, x):
    m = 0.9 * m + gradient(w, x) + 0.1 * w
    return w - 0.01 * m, m


def twice(w, m, x):
    return ops.scan(lambda state, _: (momentum(*state, x), None), (w, m), length=2)[0]


# shards suit some of these, and would change the sums or the slices of others.
STEPS = {
    "sgd": sgd,
    "momentum": momentum,
    "an inner loop": twice,
    "a branch": lambda w, m, x: (w - 0.01 * x.T @ ops.cond(np.sum(x) > 0, lambda: x @ w, lambda: x @ m), m),
    "transposed": lambda w, m, x: (w - 0.01 * x.T @ np.tanh(w.T @ x.T).T, m),
    "summed along its rows": lambda w, m, x: (w - 0.01 * gradient(w, x @ w @ w.T), m),
    "its norm": lambda w, m, x: (w - 0.01 * x.T @ np.tanh(x @ w / np.sum(w * w)), m),
    "the step's norm": lambda w, m, x: (w - 0.01 * (g := gradient(w, x)), m + np.sum(g * g)),
    "a slice": lambda w, m, x: (w - 0.01 * x.T @ np.tanh(x[:, 1:] @ w[1:]), m),
    "a gathered row": lambda w, m, x: (w - 0.01 * x.T @ np.tanh(x @ w + w[np.argmax(np.sum(x, 0))]), m),
}


def training(step, columns):
    @ft.numpy_computation(f"float32[{ROWS},{columns}]", f"float32[?,{ROWS}]*")
    def train(w, dataset):
        return dataset.reduce((w, w * 0.5), lambda state, x: step(*state, x))

    return train


def arguments(columns, examples=23):
    random = np.random.default_rng(columns)
    w, x = (random.standard_normal(shape, np.float32) / 16 for shape in [(ROWS, columns), (examples, ROWS)])
    return w, ft.Dataset.from_tensor_slices(x).batch(10)


def assert_as_without_a_mesh(train, args, size, width):
    with guarded(width), COMPILED:
        alone = train(*args)
    with guarded(width), ft.LocalExecutor(size, server_mesh=ft.Mesh(size)):
        assert bits(train(*args)) == bits(alone)
    with EVALUATOR:
        assert_same(alone, train(*args), slack=10)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_any_use_of_a_weight(step):
    assert_as_without_a_mesh(training(step, 100), arguments(100), size=2, width=8)


@pytest.mark.parametrize(("columns", "size", "width"), [(128, 2, 16), (99, 3, 4), (99, 2, 8), (264, 8, 8)])
def test_any_number_of_columns_and_devices(columns, size, width):
    train = training(momentum, columns)
    for examples in (0, 23):
        assert_as_without_a_mesh(train, arguments(columns, examples), size, width)
