"""Gradients through `Dataset.reduce`, and through the pipelines in front of it."""

import numpy as np
import pytest

import fedtypes as ft
from tests.core.gradients.differences import assert_gradient, with_gradient

W = np.array([0.3, -0.2])
ROWS = np.random.default_rng(0).normal(size=(7, 2))
RAGGED = [ROWS[:3], ROWS[3:4], ROWS[4:6]]


def loss(w, batch):
    return np.mean(np.tanh(batch @ w - 1) ** 2)


def descended(w, data):
    return data.reduce(w, lambda v, batch: v - (0.3 + w[0]) * ft.grad(loss)(v, batch))


def only_added_to(w, data):
    return data.reduce(np.float64(0), lambda total, batch: total + loss(w, batch))


def descent(w, data):
    return np.sum(np.sin(descended(w, data)))


def with_a_counter(w, data):
    def step(state, batch):
        v, velocity, count = state
        velocity = 0.5 * velocity + ft.grad(loss)(v, batch)
        return v - velocity / (count + 1), velocity, count + 1

    return np.sum(data.reduce((w, np.zeros(2), 0), step)[0] ** 2)


def epochs(w, data):
    last, losses = ft.ops.scan(lambda v, _: (descended(v, data), only_added_to(v, data)), w, length=2)
    return np.sum(last) + np.sum(losses**2)


def nested(w, data):
    return data.reduce(w[1], lambda total, batch: np.sin(total) + only_added_to(w * np.mean(batch), data))


def in_a_branch(w, data):
    scaled = data.map(lambda batch: batch * w)
    return ft.ops.cond(w[0] > 0, lambda: descent(w, scaled), lambda: w[1])


def second_derivative(w, data):
    return np.sum(ft.grad(descent)(w, data) ** 2)


def mapped_before(w, data):
    return descent(w, data.map(np.sin).repeat(2))


def under_vmap(w, data):
    return np.sum(ft.vmap(lambda v: ft.grad(descent)(v, data))(np.stack([w, 2 * w])) ** 2)


LOOPS = [
    only_added_to,
    descent,
    with_a_counter,
    epochs,
    nested,
    in_a_branch,
    second_derivative,
    mapped_before,
    under_vmap,
]


@pytest.mark.parametrize("function", LOOPS)
@pytest.mark.parametrize("data", [RAGGED, []], ids=["ragged", "empty"])
def test_loops_over_batches(function, data):
    with ft.LocalExecutor(backend="numpy"):
        assert_gradient(with_gradient(function, "float64[2]", "float64[?,2]*"), W, data)


@pytest.mark.parametrize("function", [descent, epochs, mapped_before])
def test_each_back_end(function, backend):
    computations = with_gradient(function, "float64[2]", "float64[?,2]*")
    for data in (RAGGED, ft.Dataset.from_tensor_slices(ROWS).shuffle(0).batch(3), []):
        assert_gradient(computations, W, data)


def in_order(data):
    """A function of the elements that tells their order."""
    return data.reduce(
        np.float64(0), lambda state, x: np.sin(state) + sum(np.sum(y**2) for y in ft.tree_leaves(x))
    )


def shaken(x, key):
    return x * ft.ops.random.uniform(key)


PIPELINES = {
    "map": lambda w, data: data.map(lambda x: x * w).map(np.tanh).map(lambda x: {"a": x @ w, "b": 3}),
    "choices": lambda w, data: data.map(lambda x: x * w).shuffle(1).repeat(2).skip(1).take(9),
    "batch": lambda w, data: data.map(lambda x: np.sin(x @ w)).batch(3).map(lambda x: x - np.mean(x) * w[0]),
    "filter": lambda w, data: data.map(lambda x: x * w).filter(lambda x: x[0] > w[1]),
    "filter alone": lambda w, data: data.filter(lambda x: x @ w > 0).map(lambda x: x + w),
    "slices": lambda w, data: ft.Dataset.from_tensor_slices((ROWS * w, np.arange(7.0))).shuffle(2).batch(2),
    "keyed map": lambda w, data: data.map(lambda x: x * w).map(shaken, key=0).repeat(2),
    "batches of pairs": lambda w, data: data.enumerate().map(lambda i, x: (x * w + i, x)).batch(3),
    "zip": lambda w, data: ft.Dataset.zip(
        (data.map(lambda x: x * w), data.skip(2), data.map(lambda x: x @ w))
    ),
    "reorder": lambda w, data: ft.numpy_computation(lambda x: x, "<b=float64,a=float64[2]>*")(
        data.map(lambda x: {"a": x * w, "b": x @ w})
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_that_depend_on_the_argument(name):
    computations = with_gradient(lambda w, x: in_order(PIPELINES[name](w, x)), "float64[2]", "float64[2]*")
    with ft.LocalExecutor(backend="numpy"):
        assert np.all(assert_gradient(computations, W, ROWS))


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("batch", lambda data: data.map(np.sum).batch(2)),
        ("unbatch", lambda data: data.unbatch()),
        ("concatenate", lambda data: data.concatenate(data)),
    ],
)
def test_a_step_that_cannot_move_is_refused_by_name(name, step):
    def function(w, data):
        return in_order(step(data.map(lambda batch: batch * w)).take(2))

    with pytest.raises(ft.FedtypesError, match=rf"FT010.*`sequence_{name}` has no gradient"):
        with_gradient(function, "float64[2]", "float64[?,2]*")


def test_a_state_that_is_only_added_to_is_not_stacked():
    def loops(function):
        text = ft.explain(with_gradient(function, "float64[2]", "float64[?,2]*")[1]).ir(after="input")
        return text.count("sequence_reduce"), text.count("sequence_scan")

    with ft.LocalExecutor(backend="numba"):
        assert loops(only_added_to) == (2, 0)
        assert loops(descent) == (0, 2)


def test_a_sequence_that_kernels_read_in_pages(monkeypatch):
    monkeypatch.setattr("fedtypes.core.data.streams._LONG", 4)
    computations = with_gradient(lambda w, x: descent(w, x.repeat(3)), "float64[2]", "float64[?,2]*")
    with ft.LocalExecutor(backend="numba"):
        assert_gradient(computations, W, RAGGED)


def test_a_step_prints_once(capsys):
    def step(w, x):
        ft.ops.debug_print("step")
        return np.sin(w * x)

    slope = ft.numpy_computation(
        lambda w, data: ft.grad(lambda w: data.reduce(w, step))(w), "float32", "float32*"
    )
    with ft.LocalExecutor(backend="numpy"):
        slope(1.0, [1.0, 2.0])
    assert capsys.readouterr().out == "step\n" * 2


def test_outside_a_computation():
    data = ft.Dataset.from_tensor_slices(np.float32([2, 3, 4]))
    assert ft.grad(lambda w: data.reduce(w, lambda state, x: state * x + w))(1.0) == 24 + 12 + 4 + 1
