"""Arithmetic on unknown sizes, against the same arithmetic on ints."""

import itertools
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes.core.graph import dims

N, M = dims.Symbol("n"), dims.Symbol("m")
n, m = dims.of(N), dims.of(M)
FUNCTIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, **dims.FUNCTIONS}
ON_INTS = {**FUNCTIONS, "floordiv": operator.floordiv, "min": min, "max": max}

expressions = st.recursive(
    st.sampled_from([N, M]) | st.integers(-4, 4),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.just("floordiv"), inner, st.sampled_from([-2, 2, 3, 4]))
    ),
    max_leaves=10,
)


def compute(expression, functions, values):
    if isinstance(expression, tuple):
        name, *operands = expression
        return functions[name](*(compute(each, functions, values) for each in operands))
    return values.get(expression, expression)


def symbolic(expression):
    return compute(expression, FUNCTIONS, {N: n, M: m})


@settings(max_examples=200)
@given(expressions)
def test_a_simplified_size_has_the_same_value_and_lies_within_its_bounds(expression):
    size = symbolic(expression)
    low, high = dims.bounds(size)
    for values in ({N: a, M: b} for a, b in itertools.product([0, 1, 2, 5, 23], repeat=2)):
        assert low <= dims.substitute(size, values) == compute(expression, ON_INTS, values) <= high


@given(expressions, expressions)
def test_products_commute_and_divide_back(a, b):
    a, b = symbolic(a), symbolic(b)
    assert a * b == b * a == pickle.loads(pickle.dumps((a + 1) * b - b))
    assert dims.divide(a * b, b) == (None if b == 0 else a)


windows = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 2)), max_size=4)


def after_windows(size, layers):
    for width, step, padding in layers:
        size = dims.maximum(0, (size + padding - width + step) // step)
    return size


@settings(max_examples=200)
@given(windows, windows, st.sampled_from([n, 2 * n, 6 * n + 1, n + m, n * m, dims.minimum(n, 40)]))
def test_inlining_a_function_gives_the_sizes_of_tracing_it_in_place(before, inside, start):
    argument, parameter = after_windows(start, before), dims.Symbol()
    traced_apart = after_windows(dims.of(parameter), inside)
    assert dims.substitute(traced_apart, {parameter: argument}) == after_windows(argument, inside)


def test_every_slice_of_an_unknown_size_has_numpys_elements():
    ends = [None, -3, -1, 0, 1, 4]
    pieces = [slice(*each) for each in itertools.product(ends, ends, [1, 2, -1, -3])]
    sliced = ft.numpy_computation(lambda x: [x[piece] for piece in pieces], "int32[?]")
    with ft.LocalExecutor(backend="numpy"):
        for x in map(np.arange, range(9)):
            assert [part.tolist() for part in sliced(x)] == [x[piece].tolist() for piece in pieces]


def convolve(x, **options):
    kernel = np.float32([0.5, 0.25, 0.25]).reshape(3, 1, 1, 1)
    return np.ravel(ft.ops.conv2d(x.reshape(1, -1, 1, 1), kernel, **options))


STEPS = {
    "crop": lambda x: x[1:-1],
    "reverse": lambda x: x[-2::-1],
    "ends": lambda x: x[:90][-80:],
    "stride": lambda x: x[::2],
    "difference": lambda x: x[1:] - 0.5 * x[:-1],
    "valid": convolve,
    "same": lambda x: convolve(x, strides=(2, 1), padding="same"),
    "tail": lambda x: x[x.shape[0] // 8 :],
}


def repeated(step, times):
    def function(x):
        for _ in range(times):
            x = STEPS[step](x)
        return x

    return function


@pytest.mark.parametrize("step", ["crop", "reverse", "ends", "stride", "difference", "valid"])
def test_sizes_stay_as_simple_after_thirty_steps_as_after_one(step):
    def function(x):
        once, often = (repeated(step, times)(x).dims[0] for times in (1, 30))
        assert len(dims.calls(often)) <= len(dims.calls(once))
        return x

    ft.numpy_computation(function, "float32[?]")


def test_a_size_that_cannot_be_simplified_shares_its_parts():
    size, value = n, 10**6
    for _ in range(60):
        size, value = size - size // 8, value - value // 8
    assert len(dims.calls(size)) == 60
    assert len(str(size)) < 60 * 120
    assert dims.symbols(size) == {N}
    assert dims.substitute(dims.substitute(size, {N: 2 * m}), {M: 500_000}) == value


@pytest.mark.parametrize("step", STEPS)
def test_thirty_steps_on_an_unknown_size_have_the_gradient_of_a_known_one(step):
    gradient = ft.grad(lambda x: np.sum(repeated(step, 30)(x) ** 2))
    x = np.linspace(1, 2, 100, dtype=np.float32)
    with ft.LocalExecutor(backend="numpy"):
        unknown, known = (ft.numpy_computation(gradient, f"float32[{size}]")(x) for size in ("?", 100))
    assert known.any()
    np.testing.assert_array_equal(unknown, known)


@pytest.mark.parametrize("step", ["crop", "tail"])
def test_thirty_steps_on_an_unknown_size_compile(step):
    x = np.arange(100, dtype=np.float32)
    function = repeated(step, 30)
    np.testing.assert_array_equal(ft.numpy_computation(function, "float32[?]")(x), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x[:1],
        lambda x: np.where(x > 4, x[-1:, :1], x),
        lambda x: np.broadcast_to(x[:1], x.shape),
        lambda x: x[:1] - x[-1:],
        lambda x: x[1:] * x[:1],
    ],
)
def test_a_slice_of_one_row_broadcasts(function, backend):
    computation = ft.numpy_computation(function, "float32[?,?]")
    for rows in (0, 1, 4):
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        np.testing.assert_array_equal(computation(x), function(x), strict=True)


def test_a_broadcast_row_gets_the_gradient_of_all_rows(backend):
    gradient = ft.numpy_computation(ft.grad(lambda x: np.sum(x - 2 * x[:1])), "float32[?]")
    assert gradient(np.ones(3)).tolist() == [-5, 1, 1]


def test_a_slice_that_turns_out_empty_does_not_broadcast(backend):
    computation = ft.numpy_computation(lambda x, y: x - y[:1], "float32[?]", "float32[?]")
    assert computation(np.ones(2), np.float32([3, 4])).tolist() == [-2, -2]
    with pytest.raises(ft.FedtypesError, match="an empty axis cannot broadcast"):
        computation(np.ones(2), np.ones(0))
