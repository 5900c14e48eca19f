"""Order statistics and interpolation next to infinities."""

import itertools

import numpy as np
import pytest

import fedtypes as ft

INF = np.inf


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([2, -INF, 1], [-INF, -INF, 1, 1.5, 2]),
        ([1, INF, 2], [1, 1.5, 2, INF, INF]),
        ([INF, 1, INF], [1, INF, INF, INF, INF]),
        ([-INF, INF], [-INF, np.nan, np.nan, np.nan, INF]),
        ([-3e38, 3e38], [-3e38, -1.5e38, 0, 1.5e38, 3e38]),
    ],
)
def test_a_quantile_next_to_an_infinity_is_the_limit(x, expected, backend):
    shares = np.float32([0, 0.25, 0.5, 0.75, 1])
    both = ft.numpy_computation(
        lambda x: (np.quantile(x, shares), np.percentile(x, 100 * shares)), "float32[?]"
    )
    for found in both(x):
        np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_an_infinity_beside_a_quantile_leaves_its_gradient_finite():
    gradient = ft.grad(lambda x: np.quantile(x, 0.5))(np.float32([1, INF, 2]))
    assert gradient.tolist() == [0, 0, 1]


def test_interpolation_between_infinities_is_numpys(backend):
    interp = ft.numpy_computation(lambda x, xp, fp: np.interp(x, xp, fp), *["float64[?]"] * 3)
    x = np.array([-INF, -1, 0, 0.5, 1, 1.5, 2, 3, INF, np.nan])
    for xp, fp in itertools.product(
        [[0, 1, 2], [-INF, 1, INF]], itertools.product([-INF, 1, 4, INF], repeat=3)
    ):
        np.testing.assert_array_equal(interp(x, xp, fp), np.interp(x, xp, fp), err_msg=f"{xp}, {fp}")


@pytest.mark.parametrize("exponent", [1, -0.5, -1, -2.0])
def test_a_power_with_a_cheap_form_is_numpys(exponent, backend):
    x = np.float32([0, 1e-10, 0.3, 7, -2, 1e15, INF, np.nan])
    with np.errstate(all="ignore"):
        found, expected = ft.numpy_computation(lambda x: x**exponent)(x), x**exponent
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)
