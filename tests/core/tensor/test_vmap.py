"""Holds `vmap` to a Python loop over the rows."""

import itertools

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import (
    arguments,
    assert_gradient,
    assert_same,
    examples,
    quietly,
    random_values,
    weighed,
)
from tests.core.tensor.catalogue import CASES


def looped(function, in_axes, args):
    size = next(np.shape(x)[axis] for x, axis in zip(args, in_axes) if axis is not None)
    rows = [
        [x if axis is None else np.take(x, i, axis) for x, axis in zip(args, in_axes)] for i in range(size)
    ]
    return ft.tree_map(lambda *results: np.stack(results), *(function(*row) for row in rows))


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def compiled(function, *args):
    """The computation of `function` for such arguments, with each first axis unknown."""
    types = [ft.TensorType(x.dtype, [None, *x.shape[1:]][: x.ndim]) for x in map(np.asarray, args)]
    return ft.numpy_computation(lambda *xs: function(*xs), *types)


def graph_of(function, *args):
    return ft.explain(compiled(function, *args)).ir(after="input")


@st.composite
def mapped_arguments(draw, case, smooth):
    """The types of one row, the axes, and the types and values of the whole arguments."""
    types, arrays = draw(arguments(case, smooth))
    choices = itertools.product(*([0, None, -1, x.ndim // 2] for x in arrays))
    axes = draw(st.sampled_from([c for c in choices if set(c) != {None}]))
    size, is_known = draw(st.sampled_from([2, 3, 1])), draw(st.booleans())
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def other_row(x, word):
        if "@" in word:
            return rng.integers(0, x.max(initial=0) + 1, x.shape, x.dtype)
        if x.dtype.kind == "f" and smooth:
            return rng.uniform(*case.smooth, x.shape)
        return random_values(rng, x.dtype, x.shape, special=False)

    whole_types, wholes = list(types), list(arrays)
    for i, (x, word, axis) in enumerate(zip(arrays, case.shapes.split(), axes)):
        if axis is not None:
            wholes[i] = np.stack([x, *(other_row(x, word) for _ in range(size - 1))], axis)
            shape = list(types[i].shape)
            shape.insert(axis % (x.ndim + 1), size if is_known else None)
            whole_types[i] = ft.TensorType(x.dtype, shape)
    return types, axes, whole_types, wholes


def assert_as_loop(function, types, axes, whole_types, wholes):
    try:
        single = ft.numpy_computation(lambda *xs: function(*xs), *types)
        expected = quietly(looped, single, axes, wholes)
    except ft.FedtypesError:
        assume(False)
    mapped = ft.numpy_computation(lambda *xs: ft.vmap(function, axes)(*xs), *whole_types)
    assert_same(mapped(*wholes), expected)


@pytest.mark.parametrize("case", CASES, ids=str)
@examples(2)
@given(st.data())
def test_every_op_is_as_in_a_loop(case, data):
    assert_as_loop(case.function, *data.draw(mapped_arguments(case, smooth=False)))


@pytest.mark.parametrize("case", [case for case in CASES if case.smooth], ids=str)
@examples(1)
@given(st.data())
def test_every_gradient_is_as_in_a_loop(case, data):
    *_, wholes = drawn = data.draw(mapped_arguments(case, smooth=True))
    positions = [i for i, x in enumerate(wholes) if x.dtype.kind == "f"]
    assert_as_loop(ft.grad(lambda *xs: np.sin(weighed(case.function(*xs))), positions), *drawn)


def recurrent(w, xs):
    def step(state, x):
        count, h = state
        return (count + 1, np.tanh(w @ h + x)), (count, h * 2)

    return ops.scan(step, (0, np.ones(3, np.float32)), xs, reverse=True)


def collatz(n, limit):
    def step(state):
        return ops.cond(state[0] % 2 == 0, lambda: state[0] // 2, lambda: 3 * state[0] + 1), state[1] + 1

    return ops.while_loop(lambda state: (state[0] != 1) & (state[1] < limit), step, (n, 0))


def power(x, n):
    return ops.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))


def guarded_lookup(table, i):
    return ops.cond(i < 3, lambda: (table[i], 1), lambda: (-table[0], 2))


def noisy(key, x):
    first, second = ops.random.split(key)
    return x + ops.random.normal(first, x.shape), ops.random.permutation(second, x)


def image_gradients(kernel, image):
    def loss(kernel, image):
        return np.sum(np.sin(ops.max_pool2d(ops.conv2d(image[None], kernel, 2, "SAME"), 2)))

    return ft.grad(loss, (0, 1))(kernel, image)


def attention_gradients(x, mask):
    return ft.grad(lambda x, mask: np.sum(np.sin(ops.attention(x, x, x, mask))), (0, 1))(x, mask)


def total_of_dataset(x, scale):
    return ft.Dataset.from_tensor_slices(x).reduce(0.0, lambda total, row: total * scale + row)


@ft.python_computation("float32[?]", "float32", returns="float32")
def opaque(x, y):
    return np.float32(max(x.tolist()) * y)


@ft.python_computation("float32[?]", returns="float32[?]")
def positives(x):
    return x[x > 0]


def through_sizes_that_differ(x, y):
    return np.sum(positives(x) * y), y


PROGRAMS = {
    recurrent: [floats(4, 3, 3), floats(4, 5, 3)],
    collatz: [np.int32([1, 6, 7, 27]), np.int32([9, 9, 4, 30])],
    power: [floats(4), np.int32([3, 0, 1, 2])],
    guarded_lookup: [floats(4, 3), np.int32([2, 7, 0, 3])],
    noisy: [np.uint64([1, 2, 3, 4]), floats(4, 5)],
    image_gradients: [floats(4, 3, 3, 2, 3), floats(4, 8, 8, 2)],
    attention_gradients: [floats(4, 3, 2), floats(4, 3, 3)],
    total_of_dataset: [floats(4, 3), floats(4)],
    opaque: [floats(4, 3), floats(4)],
    through_sizes_that_differ: [floats(4, 6), floats(4)],
}


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_programs_on_ordinary_arrays(function, axes):
    args = [x[0] if axis is None else x for x, axis in zip(PROGRAMS[function], axes)]
    single = ft.numpy_computation(lambda x, y: function(x, y))
    assert_same(ft.vmap(function, axes)(*args), looped(single, axes, args))


@pytest.mark.parametrize("function", PROGRAMS, ids=lambda function: function.__name__)
def test_programs_on_each_back_end(backend, function):
    args = PROGRAMS[function]
    expected, computation = ft.vmap(function)(*args), compiled(ft.vmap(function), *args)
    for rows in (4, 0):
        assert_same(computation(*(x[:rows] for x in args)), ft.tree_map(lambda x: x[:rows], expected))  # noqa: B023


def test_rows_run_together():
    w, xs = PROGRAMS[recurrent]
    assert graph_of(ft.vmap(recurrent), w, xs).count("scan(") == 1
    assert "scan(" not in graph_of(ft.vmap(power, (0, None)), floats(4), np.int32(3))
    assert "scan(" not in graph_of(ft.vmap(guarded_lookup, (0, None)), floats(4, 3), np.int32(3))
    assert "scan(" not in graph_of(ft.vmap(guarded_lookup, (None, 0)), floats(3), np.int32([1, 3]))
    for function in (noisy, image_gradients, attention_gradients):
        assert "scan(" not in graph_of(ft.vmap(function), *PROGRAMS[function])


@pytest.mark.parametrize("indices", [[3, 0, 9, 2], [7, 3], [1, 2], []], ids=str)
def test_a_branch_sees_only_the_rows_that_take_it(backend, indices):
    table, indices = floats(3), np.int32(indices)
    computation = ft.numpy_computation(ft.vmap(guarded_lookup, (None, 0)), "float32[3]", "int32[?]")
    values, branches = computation(table, indices)
    assert_same(values, np.float32([table[i] if i < 3 else -table[0] for i in indices]))
    assert branches.tolist() == [1 if i < 3 else 2 for i in indices]


def test_the_gradient_of_a_vmap():
    def row(w, x):
        state = ops.scan(lambda h, value: (np.tanh(w @ h + value), None), np.ones(3), x)[0]
        # The branch that is not taken has a gradient of NaN.
        return np.sum(state) * ops.cond(x[0] > 0, lambda: np.sqrt(x[0]), lambda: x[1] * w[0, 0])

    types = [ft.to_type("float64[3,3]"), ft.to_type("float64[?,?]")]
    arrays = [floats(3, 3).astype(float), floats(6, 4).astype(float)]
    assert_gradient(lambda w, x: weighed(ft.vmap(row, (None, 0))(w, x)), types, arrays)


def test_nested_with_two_unknown_sizes(backend):
    def distances(a, b):
        return ft.vmap(lambda x: ft.vmap(lambda y: np.sum((x - y) ** 2))(b), out_axes=1)(a)

    a, b = floats(3, 2), floats(5, 2)
    assert_same(compiled(distances, a, b)(a, b), np.sum((a - b[:, None]) ** 2, -1))


def test_at_clients_inside_and_around_a_loop_over_batches(backend):
    rates, clients = np.float32([0.1, 0.5]), [[floats(3), floats(1)], [floats(2)]]

    def train(rate, data):
        def step(w, batch):
            slopes = ft.vmap(ft.grad(lambda w, x: (w - x) ** 2), (None, 0))(w, batch)
            return w - rate * np.sum(np.clip(slopes, -1, 1))

        return data.reduce(np.float32(0), step)

    @ft.federated_computation("{float32[?]*}@CLIENTS")
    def mean(data):
        return ft.federated_mean(ft.federated_map(lambda own: ft.vmap(train, (0, None))(rates, own), data))

    def by_hand(batches):
        w = np.zeros_like(rates)
        for batch in batches:
            w -= rates * np.clip(2 * (w[:, None] - batch), -1, 1).sum(1)
        return w

    assert_same(mean(clients), (by_hand(clients[0]) + by_hand(clients[1])) / 2)


def test_axes_may_be_structs_that_end_early():
    def function(batch, text, scale):
        assert text == "as it is"
        return {"y": [batch["x"][0] * batch["w"] * scale, batch["x"][1]], "w": batch["w"], "one": 1.0}

    a, b, w, scale = floats(2, 3), floats(4, 5, 3), floats(2), floats(3)
    mapped = ft.vmap(function, [{"w": None, "x": -1}, None], {"y": (1, 0), "w": None, "one": 0})
    expected = {"y": [a * w[:, None] * scale, np.moveaxis(b, -1, 0)], "w": w, "one": np.ones(3, np.float32)}
    assert_same(mapped({"x": (a, b), "w": w}, "as it is", scale=scale), expected)


def test_a_shared_key_gives_each_row_the_same_numbers():
    noise, _ = ft.vmap(noisy, (None, 0))(ops.random.key(0), np.zeros((2, 3), np.float32))
    assert noise.any() and np.array_equal(noise[0], noise[1])


def test_each_row_prints(capsys):
    ft.vmap(lambda x: ops.debug_print("row {}", x))(np.arange(2))
    assert capsys.readouterr().out == "row 0\nrow 1\n"


def test_checks_hold_for_each_row(backend):
    table, index = floats(2, 3), np.int32([3, 0])
    with pytest.raises(ft.FedtypesError, match="3 is out of range"):
        compiled(ft.vmap(lambda row, i: row[i]), table, index)(table, index)
    with pytest.raises(ft.FedtypesError, match="must be positive"):
        compiled(ft.vmap(lambda i: (ops.check(i > 0, "must be positive"), i)[1]), index)(index)
    with pytest.raises(ft.FedtypesError, match="shapes must be equal"):
        compiled(ft.vmap(np.add), table, index)(table, index[:1])


def test_a_saved_computation_loads(tmp_path):
    for function in (recurrent, collatz, image_gradients):
        args = PROGRAMS[function]
        ft.save(compiled(ft.vmap(function), *args), tmp_path / "mapped.ft")
        assert_same(ft.load(tmp_path / "mapped.ft")(*args), ft.vmap(function)(*args))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ft.vmap(np.add)(x, x[:1]), r"args\[0\] has 2 rows, and args\[1\] has 1"),
        (lambda x: ft.vmap(np.add)(x, 1.0), r"axis 0 of args\[1\], whose rank is 0"),
        (lambda x: ft.vmap(np.sin, -3)(x), "`in_axes` names axis -3"),
        (lambda x: ft.vmap(np.sin, 0, 2)(x), "`out_axes` names axis 2"),
        (lambda x: ft.vmap(np.sin, None)(x), "needs an array to map"),
        (lambda x: ft.vmap(np.sin, (0, 0))(x), "is for 2 positional arguments, found 1"),
        (lambda x: ft.vmap(np.sin, {"x": 0}), "must be an int, None, or a tuple"),
        (lambda x: ft.vmap(np.sin, (True,))(x), "has a bool for args"),
        (lambda x: ft.vmap(len, ({"b": 0},))({"a": x}), r"has a dict of \['b'\] for args\[0\]"),
        (lambda x: ft.vmap(np.sin, 0, None)(x), "depends on a mapped argument"),
        (lambda x: ft.vmap(positives)(x), "arrays of the same shape"),
        (lambda x: ft.vmap(ft.Dataset.from_tensor_slices)(x), "must return arrays"),
        (lambda x: ft.vmap(len)(ft.Dataset.range(3)), "`vmap` maps arrays"),
        (
            lambda x: ft.federated_computation(lambda v: ft.vmap(np.sin)(v), "{float32[2]}@CLIENTS"),
            "federated_map",
        ),
        (lambda x: ft.vmap(x), "needs a function"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(ft.FedtypesError, match=message):
        call(floats(2, 3))
