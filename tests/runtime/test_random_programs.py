"""Holds the compiler's fusions, views and buffer plans to the evaluator, on programs that nobody wrote."""

import numpy as np
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import examples, weighed
from tests.runtime.comparing import WIDTHS, assert_backends_agree
from tests.runtime.programs import EXACT, PROBE_ROWS, SMOOTH, random_program

ROWS = (PROBE_ROWS, 0, 1, 19, 2, 32)  # One compilation serves them all.
SEEDS = st.integers(0, 2**32)


def compare(program, function, width, slack):
    note(program)
    computation = ft.numpy_computation(function, *program.types)
    for seed, rows in enumerate(ROWS):
        assert_backends_agree(computation, *program.arguments(rows, seed), width=width, slack=slack)


@pytest.mark.parametrize("width", WIDTHS)
@examples(8)
@given(SEEDS)
def test_exact_programs(width, seed):
    program = random_program(EXACT, seed + width)
    compare(program, program.function, width, slack=0)


def trained(function):
    """Two steps of gradient descent on the arguments of `function`, and its results at each."""

    def loss(arrays):
        results = function(*arrays)
        return weighed(results), results

    def step(arrays, _):
        gradients, results = ft.grad(loss, has_aux=True)(arrays)
        return ft.tree_map(lambda x, g: x - g / 256, arrays, gradients), results

    return lambda *arrays: ops.scan(step, arrays, length=2)


@pytest.mark.parametrize("width", WIDTHS)
@examples(3)
@given(SEEDS)
def test_smooth_programs_in_a_training_loop(width, seed):
    program = random_program(SMOOTH, seed + width, length=4)
    compare(program, trained(program.function), width, slack=50)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_row_that_ends_in_one_lane(width):
    computation = ft.numpy_computation(ops.log_softmax, ft.TensorType(np.float32, [1, 3 * width + 1]))
    assert_backends_agree(computation, np.linspace([0], [1], 3 * width + 1, dtype="f4").T, width=width)


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b, x: (b, a),
        lambda a, b, x: (a + b, a),
        lambda a, b, x: (a + 1,) * 2,
        lambda a, b, x: (a.T, b[::-1] + a),
        lambda a, b, x: (a - a[0], b - np.sum(b, 1, keepdims=True)),
        lambda a, b, x: (np.sum(a * x[:, None], 0), np.max(b + x[:, None], 0)),
        lambda a, b, x: (np.sum(a[..., None] * x, -1), np.min(b[..., None] - x, -1)),
        lambda a, b, x: (a - x @ a, b + b @ x.T),
        lambda a, b, x: (a + x.T @ b, b - a),
        lambda a, b, x: (np.concatenate([a[1:], a[:1]]), np.pad(b[:-1], [(1, 0), (0, 0)])),
        lambda a, b, x: (ops.scatter_add(a, [1, 0], a[:2]), ops.index_update(b, 0, a[1] + b[1])),
        lambda a, b, x: ops.cond(a[0, 0] > 0, lambda: (b, a), lambda: (a + 1, b)),
    ],
)
def test_state_that_is_updated_from_itself(step):
    """The old state must outlive its last reader, although the new one takes its place."""

    @ft.numpy_computation(*["float32[19,19]"] * 3)
    def loop(a, b, x):
        return ops.scan(lambda state, _: (step(*state, x), None), (a, b), length=3)[0]

    assert_backends_agree(loop, *np.random.default_rng(0).integers(-1, 2, (3, 19, 19)).astype("f4"), slack=0)
