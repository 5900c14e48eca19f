"""Each elementwise kernel on every pair of hard values, and the accuracy of the vectorised functions."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.tensor.primitives.elementwise import UFUNC_OPS
from tests.core.tensor.cases import NUMBERS, quietly
from tests.runtime.comparing import COMPILED, WIDTHS, assert_backends_agree, guarded

DTYPES = (*NUMBERS, "bool")
# The widths take turns, since each gets the same code for a dtype.
DTYPES_AND_WIDTHS = [(dtype, WIDTHS[i % 3]) for i, dtype in enumerate(DTYPES)]


def hard_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        small = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2.5, 3, 7, 127.5, 255.9]
        sizes = np.array([*small, 2**31, 2**32, 2**63, 2**64, info.max, np.inf], dtype)
        return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])
    info = np.iinfo(dtype)
    values = [
        info.min,
        info.min + 1,
        -7,
        -2,
        -1,
        0,
        1,
        2,
        7,
        info.bits - 1,
        info.bits,
        info.max - 1,
        info.max,
    ]
    return np.array([value for value in values if value >= info.min], dtype)


def keeps_dtype(ufunc, dtype):
    try:
        return ufunc.resolve_dtypes((np.dtype(dtype),) * ufunc.nin + (None,))[0] == dtype
    except TypeError:
        return False


@pytest.mark.parametrize(("dtype", "width"), DTYPES_AND_WIDTHS)
def test_ufuncs(dtype, width):
    ufuncs = [ufunc for ufunc in UFUNC_OPS if keeps_dtype(ufunc, dtype)]
    if np.dtype(dtype).kind == "i":
        ufuncs.remove(np.power)  # It raises on a negative exponent.

    @ft.numpy_computation(f"{dtype}[?]", f"{dtype}[?]")
    def apply_all(x, y):
        return {ufunc.__name__: ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs}

    x, y = map(np.ravel, np.meshgrid(hard_values(dtype), hard_values(dtype)))
    with guarded(width), COMPILED:
        found = apply_all(x, y)
    for ufunc in ufuncs:
        ours, expected = found[ufunc.__name__], quietly(ufunc, *(x, y)[: ufunc.nin])
        assert ours.dtype == expected.dtype
        if ours.dtype.kind == "f":
            info = np.finfo(ours.dtype)
            tolerances = {"rtol": 8 * info.eps, "atol": 4 * info.smallest_subnormal}
            quietly(lambda: np.testing.assert_allclose(ours, expected, **tolerances, err_msg=str(ufunc)))  # noqa: B023
        else:
            np.testing.assert_array_equal(ours, expected, str(ufunc))


@pytest.mark.parametrize(("dtype", "width"), DTYPES_AND_WIDTHS)
def test_casts(dtype, width):
    cast = ft.numpy_computation(lambda x: [x.astype(other) for other in DTYPES], f"{dtype}[?]")
    assert_backends_agree(cast, hard_values(dtype), width=width, slack=0)


def test_signed_and_unsigned_compare_by_value():
    compare = ft.numpy_computation(lambda x, y: (x[:, None] < y, x[:, None] == y), "uint64[?]", "int64[?]")
    assert_backends_agree(compare, hard_values("uint64"), hard_values("int64"))


def assert_within(ulp, function, width, *args):
    with guarded(width), COMPILED:
        found = ft.numpy_computation(lambda args: function(*args), ["float32[?]"] * len(args))(args)
    with np.errstate(all="ignore"):
        exact = function(*(x.astype(np.float64) for x in args))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(found[finite]), np.signbit(rounded[finite]))
    spacing = np.spacing(np.minimum(np.abs(rounded[finite]), 2.0**127))
    assert np.max(np.abs(found[finite] - exact[finite]) / spacing) <= ulp
    return found


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    ("function", "ulp"),
    [
        *((function, 3) for function in (np.exp, np.log, np.tanh, ft.ops.sigmoid)),
        *((ft.ops.erf, 7), (ft.ops.rsqrt, 2), (np.sin, 1), (np.cos, 1)),
    ],
)
def test_float32_is_close_to_float64(function, ulp, width):
    every_binade = np.arange(0, 2**32, 40_009).astype(np.uint32).view(np.float32)
    dense = [np.linspace(*interval, 50_001, dtype=np.float32) for interval in [(-105, 90), (-4, 4)]]
    quarter_turns = (np.arange(0, 800_000, 7) * (np.pi / 2)).astype(np.float32)
    x = np.concatenate([every_binade, *dense, quarter_turns, hard_values("float32")])
    found = assert_within(ulp, function, width, x)
    if function in (ft.ops.erf, np.sin, np.cos):
        assert np.nanmax(np.abs(found)) == 1


@pytest.mark.parametrize("width", WIDTHS)
def test_float32_power_is_close_to_float64(width):
    rng = np.random.default_rng(0)
    bases = np.concatenate([2.0 ** rng.uniform(-149, 128, 50_000), rng.uniform(0.7, 1.5, 50_000)])
    spread = bases, rng.uniform(-155, 130, len(bases)) / np.log2(bases)  # The results fill every binade.
    whole = rng.normal(0, 3, 20_000), rng.integers(-40, 40, 20_000)
    hard = map(np.ravel, np.meshgrid(hard_values("float32"), hard_values("float32")))
    assert_within(
        1, np.power, width, *(np.concatenate(x).astype(np.float32) for x in zip(spread, whole, hard))
    )


def test_float64_erf_and_rsqrt():
    both = ft.numpy_computation(lambda x: (ft.ops.erf(x), ft.ops.rsqrt(x)), "float64[?]")
    assert_backends_agree(both, hard_values("float64"))
