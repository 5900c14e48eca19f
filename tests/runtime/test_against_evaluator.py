"""Holds each op of the compiled backend to the evaluator, which tests/core/tensor holds to NumPy.

Compiling costs far more than running, so each case is compiled once, and run on several sizes.
"""

import random

import numpy as np
import pytest

import fedtypes as ft
from tests.core.tensor import catalogue
from tests.core.tensor.cases import AWKWARD_SIZES, EFFORT, declared_types, letters_of, make_arguments, weighed
from tests.core.tensor.loops import LOOPS
from tests.runtime.comparing import WIDTHS, assert_backends_agree

# test_elementwise.py has the ufuncs, on harder values.
CASES = [case for case in catalogue.CASES if case not in catalogue.UFUNCS]


def compare(case, function, variant, smooth=False):
    choose = random.Random(f"{case} {variant}")
    known = {letter: choose.choice([1, 2, 3, 5, 7]) for letter in letters_of(case)}
    unknown = [letter for letter in known if letter.islower() and choose.random() < 0.6]
    dtypes = [choose.choice(case.dtypes[:2] if choose.random() < 0.7 else case.dtypes) for _ in range(3)]
    dtypes, width = ["float32"] * 3 if smooth else dtypes, choose.choice(WIDTHS)
    rng = np.random.default_rng(variant)
    types = declared_types(case, make_arguments(case, known, rng, dtypes), unknown)
    try:
        computation = ft.numpy_computation(function, *types)
    except ft.FedtypesError:  # NumPy refuses these dtypes or sizes too, so draw others.
        return compare(case, function, variant + 1000, smooth)
    for run in range(4):
        sizes = known | {letter: choose.choice([*AWKWARD_SIZES, 17]) for letter in unknown}
        arrays = make_arguments(case, sizes, rng, dtypes, special=run % 2, smooth=smooth)
        assert_backends_agree(computation, *arrays, width=width, slack=10)
    return None


def gradient_of(function, case):
    floats = [i for i, word in enumerate(case.shapes.split()) if "@" not in word and "?" not in word]
    return ft.value_and_grad(lambda *xs: weighed(function(*xs)), floats)


@pytest.mark.parametrize("variant", range(EFFORT))
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, variant):
    compare(case, case.function, variant)


# Other gradients are made of the ops above.
@pytest.mark.parametrize("variant", range(EFFORT))
@pytest.mark.parametrize("case", [case for case in catalogue.OPS if case.smooth], ids=str)
def test_gradients(case, variant):
    compare(case, gradient_of(case.function, case), variant, smooth=True)


@pytest.mark.parametrize("variant", range(EFFORT))
@pytest.mark.parametrize("loop", LOOPS)
def test_gradients_of_loops(loop, variant):
    case = catalogue.Case(loop.__name__, "tm m mm", smooth=(-0.5, 0.5))
    function = gradient_of(lambda *xs: loop(ft.ops.scan, ft.ops.cond, *xs), case)
    compare(case, function, variant, smooth=True)


@pytest.mark.parametrize("width", WIDTHS)
def test_random_numbers(width):
    @ft.numpy_computation("uint64", "int32[?]")
    def draw(key, x):
        ops = ft.ops.random
        first, second = ops.split(ops.fold_in(key, x.shape[0]))
        return (
            ops.uniform(first, x.shape),
            ops.normal(second, x.shape),
            ops.normal(first, 3, np.float64),
            ops.bernoulli(second, 0.3, x.shape),
            ops.permutation(key, x),
        )

    for rows in (0, 1, 101):
        key = np.array(2**64 - 1 - rows, np.uint64)
        assert_backends_agree(draw, key, np.arange(rows, dtype=np.int32), width=width, slack=0.1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x + y,
        lambda x, y: x[3] + y[-2],
        lambda x, y: x.reshape(-1, 3),
        lambda x, y: np.split(x, 2),
        lambda x, y: np.max(x) + np.argmin(y),
        lambda x, y: ft.ops.ones(x.shape[0] - 3) * 2,
        lambda x, y: np.pad(x, (y.shape[0] - 2, 0)),
        lambda x, y: x[y.astype(np.int32)],
        lambda x, y: ft.ops.scatter_add(x, y.astype(np.uint64) - 1, 1),
        lambda x, y: ft.ops.scan(lambda s, _: (s + np.sum(np.exp(ft.ops.ones(x.size - 3))), None), 0.0, y)[0],
        lambda x, y: ft.ops.scan(lambda s, r: (s + x * y[0], r), x, y),
        lambda x, y: ft.ops.scan(lambda s, _: (s + 1, x), 0, length=y.shape[0] - 2),
        lambda x, y: ft.ops.cond(x.size == y.size, lambda: x @ y, lambda: x[0]),
    ],
)
def test_sizes_and_indices_that_do_not_fit(function):
    computation = ft.numpy_computation(function, "float32[?]", "float32[?]")
    for first, second in np.ndindex(5, 5):
        assert_backends_agree(computation, *(np.arange(n, dtype=np.float32) for n in (first, second)))
