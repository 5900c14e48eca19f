"""`scan`, `cond` and `while_loop`, against the Python loops and branches that they stand for."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor import oracles
from tests.core.tensor.cases import Case, arguments, assert_gradient, assert_same, examples, weighed
from tests.core.tensor.loops import LOOPS


def python_cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


@pytest.mark.parametrize("loop", LOOPS)
@examples(4)
@given(arguments(Case("", "tm m mm"), smooth=True))
def test_loops_and_their_derivatives(loop, drawn):
    types, arrays = drawn

    def traced(xs, state, w):
        return loop(ops.scan, ops.cond, xs, state, w)

    def loss(*args):
        return weighed(traced(*args))

    expected = loop(oracles.scan, python_cond, *arrays)
    assert_same(ft.numpy_computation(traced, *types)(*arrays), expected)
    assert_gradient(loss, types, arrays)
    assert_gradient(lambda *args: weighed(ft.grad(loss, (0, 1, 2))(*args)), types, arrays)
    for i in range(3):  # What is not differentiated drops out of the backward loop.
        assert_same(ft.grad(loss, i)(*arrays), ft.grad(loss, (0, 1, 2))(*arrays)[i])


def test_scan_takes_and_gives_structs():
    def step(state, row):
        return {"total": state["total"] + row["a"] * row["b"][0]}, [row["a"], None]

    state, (rows, nothing) = ops.scan(step, {"total": 0}, {"a": np.int32([1, 2]), "b": (np.int32([3, 4]),)})
    assert (state, rows.tolist(), nothing) == ({"total": 11}, [1, 2], None)


def test_scan_counts_without_arrays():
    doubled = ft.numpy_computation(lambda x: ops.scan(lambda s, _: (2 * s, s), 1, length=x.size), "bool[?]")
    assert doubled([True] * 3)[1].tolist() == [1, 2, 4]
    assert doubled(np.zeros(0, bool))[0] == 1


def test_scanned_arrays_must_have_one_length():
    dot = ft.numpy_computation(
        lambda x, y: ops.scan(lambda s, row: (s + row[0] * row[1], None), 0, (x, y))[0],
        "int32[?]",
        "int32[?]",
    )
    assert dot([1, 2], [3, 4]) == 11
    with pytest.raises(ValueError, match="must be equal"):
        dot([1, 2], [3])


def test_an_unknown_length_is_checked_when_the_data_arrives():
    def count(xs, x):
        return ops.scan(lambda s, _: (s + 1, None), 0, xs, length=x.size - 1)[0]

    for xs, message in [(None, "cannot be negative"), (np.ones(2), "that of its arrays")]:
        computation = ft.numpy_computation(lambda x, xs=xs: count(xs, x), "bool[?]")
        assert computation(np.ones(3, bool)) == 2
        with pytest.raises(ValueError, match=message):
            computation(np.ones(0, bool))


def test_only_the_chosen_branch_runs(backend):
    @ft.numpy_computation("float32[?]")
    def largest(x):
        return ops.cond(x.shape[0] > 0, np.max, lambda x: -1, x)

    assert (largest([2, 3]), largest([])) == (3, -1)


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [(0, np.float64(2), "float64"), (np.int64(1), 2, "int64"), (1, 2.5, "float32"), (0.5, 2, "float32")],
)
def test_a_python_number_takes_the_dtype_of_the_other_branch(first, second, dtype):
    for predicate in (True, False):
        found = ops.cond(predicate, lambda: first, lambda: second)
        assert (found, found.dtype) == (first if predicate else second, dtype)


@examples(20)
@given(st.integers(1, 50))
def test_while_loop(start):
    def collatz(n):
        return ops.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1)

    @ft.numpy_computation("int32", "int32")
    def count_steps(n, goal):
        return ops.while_loop(lambda s: s[0] != goal, lambda s: (collatz(s[0]), s[1] + 1), (n, 0))[1]

    n, steps = start, 0
    while n != 1:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    assert count_steps(start, 1) == steps


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.scan(lambda s, r: s + r, 0.0, x), "must return a pair"),
        (lambda x: ops.scan(lambda s, r: (s + r, None), 0, x), "keep its type and shape"),
        (lambda x: ops.scan(lambda s, r: (np.append(s, r), None), x, x), "keep its type and shape"),
        (lambda x: ops.scan(lambda s, r: (s, r), 0), "or a length"),
        (lambda x: ops.scan(lambda s, r: (s, r), 0, x[0]), "a first axis"),
        (lambda x: ops.scan(lambda s, r: (s, r), 0, x, length=4), "must be equal"),
        (lambda x: ops.scan(lambda s, r: (s, r), 0, length=-1), "negative"),
        (lambda x: ops.cond(x > 0, lambda: 1, lambda: 2), "one boolean"),
        (lambda x: ops.cond(x[0], lambda: 1, lambda: 2), "one boolean"),
        (lambda x: ops.cond(True, lambda: x, lambda: x[:1]), "must give one type"),
        (lambda x: ops.cond(True, lambda: (x, x), lambda: x), "must give one type"),
        (lambda x: ops.cond(True, lambda: 0.5, lambda: np.int32(1)), "must give one type"),
        (lambda x: ops.while_loop(lambda s: s > 0, lambda s: s, x), "one boolean"),
        (lambda x: ops.while_loop(np.any, lambda s: s[1:], x), "keep its type and shape"),
    ],
)
def test_mistakes(function, message):
    with pytest.raises(TypeError, match=message) as raised:
        ft.numpy_computation(function, "float32[3]")
    assert isinstance(raised.value, ft.FedtypesError)


def test_the_shape_of_a_cond_cannot_depend_on_the_branch():
    grow = ft.python_computation(lambda n: np.ones(n, np.float32), "int32", returns="float32[?]")
    with pytest.raises(TypeError, match="cannot depend on which branch"):
        ft.numpy_computation(lambda n: ops.cond(n > 0, lambda: grow(n), lambda: grow(-n)), "int32")
