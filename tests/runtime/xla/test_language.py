"""Holds each op to the evaluator, at clients of different sizes that run in lockstep.

Compiling costs far more than running, so several cases share a program.
"""

import random
import warnings

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.errors import Code
from fedtypes.core.graph.nodes import OPS
from fedtypes.core.tensor.primitives.effects import warn_unless
from fedtypes.core.tensor.primitives.elementwise import UFUNC_OPS
from fedtypes.runtime.xla.rules import RULES
from tests.core.tensor import catalogue
from tests.core.tensor.cases import (
    EFFORT,
    EVERYTHING,
    declared_types,
    letters_of,
    make_arguments,
    quietly,
    weighed,
)
from tests.core.tensor.loops import LOOPS
from tests.runtime.cpu.codegen.test_elementwise import hard_values, keeps_dtype
from tests.runtime.programs import EXACT, PROBE_ROWS, SMOOTH, random_program
from tests.runtime.test_against_evaluator import CASES, gradient_of
from tests.runtime.xla.comparing import (
    EVALUATOR,
    assert_agrees,
    assert_agrees_in_lockstep,
    assert_on_device,
    xla,
)

SIZES = (3, 0, 8, 1, 5, 2, 7, 4, 6, 3, 5)  # With eight devices of two lanes, some lanes stay empty.
TOGETHER = 6
each_device_count = pytest.mark.parametrize("devices", [1, 8])


def draw(case, function, variant, smooth=False):
    """A computation for the case, and the arguments of the clients that it does not refuse."""
    choose, rng = random.Random(f"{case} {variant}"), np.random.default_rng(variant)
    known = {letter: choose.choice([1, 2, 3, 5, 7]) for letter in letters_of(case)}
    unknown = [letter for letter in known if letter.islower() and choose.random() < 0.7]
    dtypes = [choose.choice(case.dtypes[:2] if choose.random() < 0.7 else case.dtypes) for _ in range(3)]
    # All floats have one width, since a float64 result is held to a tolerance that float32 steps miss.
    width = next((dtype for dtype in dtypes if "float" in dtype), None)
    dtypes = ["float32"] * 3 if smooth else [width if "float" in dtype else dtype for dtype in dtypes]
    try:
        types = declared_types(case, make_arguments(case, known, rng, dtypes), unknown)
        computation = ft.numpy_computation(lambda xs: function(*xs), types)
    except ft.FedtypesError:  # NumPy refuses these dtypes or sizes too, so draw others.
        return draw(case, function, variant + 1000, smooth)
    sound = []
    for client, first in enumerate(SIZES):
        sizes = known | {letter: choose.choice(SIZES) if i else first for i, letter in enumerate(unknown)}
        arrays = make_arguments(case, sizes, rng, dtypes, special=client % 2, smooth=smooth)
        try:
            with EVALUATOR:
                computation(arrays)
        except ft.FedtypesError:
            continue
        sound.append(arrays)
    return (computation, sound) if sound else draw(case, function, variant + 1000, smooth)


def compare_together(drawn, devices):
    types = [computation.type_signature.parameter for computation, _ in drawn]
    together = ft.numpy_computation(lambda xs: [f(x) for (f, _), x in zip(drawn, xs)], types)
    cohort = [[[sound[i % len(sound)] for _, sound in drawn]] for i in range(len(SIZES))]
    assert_agrees_in_lockstep(together, cohort, devices)


def groups(cases):
    parts = [cases[start : start + TOGETHER] for start in range(0, len(cases), TOGETHER)]
    return pytest.mark.parametrize("cases", parts, ids=[str(part[0]) for part in parts])


@each_device_count
@pytest.mark.parametrize("variant", range(EFFORT))
@groups(CASES)
def test_values(cases, variant, devices):
    compare_together([draw(case, case.function, 8 * variant + devices) for case in cases], devices)


@each_device_count
@pytest.mark.parametrize("variant", range(EFFORT))
@groups([case for case in catalogue.OPS if case.smooth])
def test_gradients(cases, variant, devices):
    drawn = [draw(case, gradient_of(case.function, case), 8 * variant + devices, True) for case in cases]
    compare_together(drawn, devices)


@pytest.mark.parametrize("loop", LOOPS)
def test_gradients_of_loops(loop):
    case = catalogue.Case(loop.__name__, "tm m mm", smooth=(-0.5, 0.5))
    function = gradient_of(lambda *xs: loop(ft.ops.scan, ft.ops.cond, *xs), case)
    compare_together([draw(case, function, 0, smooth=True)], devices=1)


@each_device_count
@pytest.mark.parametrize("seed", range(10 * EFFORT))
def test_random_programs(seed, devices):
    is_exact = seed % 3 > 0
    program = random_program(EXACT if is_exact else SMOOTH, 8 * seed + devices, length=6 if is_exact else 4)
    function = program.function
    if not is_exact:
        function = ft.grad(lambda *xs: weighed(program.function(*xs)), (0, 1, 2))
    computation = ft.numpy_computation(lambda xs: function(*xs), program.types)
    cohort = [[program.arguments(rows, i)] for i, rows in enumerate((PROBE_ROWS, 0, 1, 19, 2))]
    assert_agrees_in_lockstep(computation, cohort, devices, slack=0 if is_exact else 50)


def without_subnormals(x):
    """XLA reads and writes them as zeros."""
    return np.where(abs(x) < 2 * np.finfo(x.dtype).tiny, x * 0, x) if x.dtype.kind == "f" else x


@pytest.mark.parametrize("dtype", [dtype for dtype in EVERYTHING if dtype != "float16"])
def test_ufuncs_and_casts_on_hard_values(dtype):
    ufuncs = [ufunc for ufunc in UFUNC_OPS if keeps_dtype(ufunc, dtype)]

    def apply_all(x, y):
        exponent = y >> 1 & 63 if x.dtype.kind == "i" else y  # A negative one raises.
        return [f(*(x, exponent if f is np.power else y)[: f.nin]) for f in ufuncs]

    values = quietly(without_subnormals, hard_values(dtype))
    x, y = map(np.ravel, np.meshgrid(values, values))
    with xla():
        found = ft.numpy_computation(apply_all)(x, y)
    for ufunc, ours, expected in zip(ufuncs, found, quietly(apply_all, x, y)):
        assert ours.dtype == expected.dtype
        ours, expected = (quietly(without_subnormals, each) for each in (ours, expected))
        if ours.dtype.kind == "f":
            rtol = 32 * np.finfo(ours.dtype).eps
            quietly(np.testing.assert_allclose, ours, expected, rtol, 0, True, str(ufunc))
        else:
            np.testing.assert_array_equal(ours, expected, str(ufunc))
    cast = ft.numpy_computation(lambda x: [x.astype(other) for other in EVERYTHING], f"{dtype}[?]")
    assert assert_agrees(cast, values, slack=0)


def test_signed_and_unsigned_compare_by_value():
    compare = ft.numpy_computation(lambda x, y: (x[:, None] < y, y[:, None] >= x), "uint64[?]", "int64[?]")
    assert assert_agrees(compare, hard_values("uint64"), hard_values("int64"))


def test_random_numbers_are_the_evaluators_along_any_unknown_axis():
    @ft.numpy_computation("uint64", "int32[?,?]")
    def drawn(key, x):
        ops = ft.ops.random
        first, second = ops.split(ops.fold_in(key, x.shape[0]))
        return ops.uniform(first, (2, *x.shape, 3)), ops.normal(second, x.shape), ops.permutation(key, x)

    shapes = [(3, 5), (0, 2), (7, 1), (2, 8)]
    cohort = [[np.uint64(2**64 - 1 - n), np.arange(n * m, dtype="i4").reshape(n, m)] for n, m in shapes]
    assert_agrees_in_lockstep(drawn, cohort, devices=1, slack=0.1)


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
        lambda x, y: ft.ops.scan(lambda s, r: (s + x * y[1], r), x, y),
        lambda x, y: ft.ops.cond(x.size == y.size, lambda: x @ y, lambda: x[0]),
    ],
)
def test_sizes_and_indices_that_do_not_fit(function):
    computation = ft.numpy_computation(function, "float32[?]", "float32[?]")
    is_sound = [
        assert_agrees(computation, *(np.arange(n, dtype=np.float32) for n in sizes))
        for sizes in np.ndindex(5, 5)
    ]
    assert any(is_sound) and not all(is_sound)


def test_a_loop_that_a_lane_does_not_take_need_not_end():
    def halvings(x):
        def count():
            return ft.ops.while_loop(lambda s: s[0] != 1, lambda s: (s[0] // 2, s[1] + 1), (x, 0))[1]

        return ft.ops.cond(x > 0, count, lambda: np.int32(-1))

    assert_agrees_in_lockstep(ft.numpy_computation(halvings, "int32"), [[8], [0], [100]], devices=1)


def test_a_rounding_that_the_program_asks_for_is_kept():
    rounded = ft.numpy_computation(lambda x: (x * 3).astype("f2").astype("f4") - x, "float32[?]")
    assert assert_agrees(rounded, np.linspace(0, 1, 7, dtype="f4"), slack=0)


def test_a_warning_keeps_its_stage_on_the_device():
    @ft.numpy_computation("float32")
    def doubled(x):
        warn_unless(x > 0, "it is not positive", Code.MISFIT)
        return 2 * x

    with xla():
        assert_on_device(doubled)
        with warnings.catch_warnings(action="error"):
            assert doubled(1) == 2
        with pytest.warns(ft.FedtypesWarning, match="it is not positive"):
            assert doubled(-1) == -2


def test_every_tensor_op_has_a_rule_or_an_expansion():
    ops = [op for op in OPS.values() if op.infer.__module__.startswith("fedtypes.core.tensor")]
    assert {op.name for op in ops if op.expand is None} - set(RULES) == {"debug_print", "opaque", "warn"}
