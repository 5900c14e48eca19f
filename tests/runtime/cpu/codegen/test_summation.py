"""Long sums of floats do not drift. Equal terms are the worst case, since all their roundings go one way."""

import numpy as np
import pytest

import fedtypes as ft
from tests.runtime.comparing import COMPILED, WIDTHS, guarded

LONG = 400_003
SUMS = {
    "sum": lambda x: np.sum(x),
    "down the columns": lambda x: np.sum(x, 0),
    "along the rows": lambda x: np.sum(x.reshape(3, -1), 1),
    "along a middle axis": lambda x: np.sum(np.stack([x, x]), 1),
    "along the outer axes": lambda x: np.sum(x.reshape(-1, 3, 1) * np.ones(2, x.dtype), (0, 2)),
    "strided": lambda x: np.sum(x[::-1, 1]),
    "mean": lambda x: np.mean(x, 0),
    "norm": lambda x: np.linalg.norm(x),
    "dot": lambda x: np.dot(x.ravel(), x.ravel()),
    "matrix times vector": lambda x: x.reshape(3, -1) @ x[:, 0],
    "vector times matrix": lambda x: x[:, 0] @ x,
    "columns times columns": lambda x: x.T @ x,
    "rows times rows": lambda x: x.reshape(3, -1) @ x.reshape(3, -1).T,
}


def all_sums(x):
    return {name: function(x) for name, function in SUMS.items()}


def assert_accurate(found, expected, dtype):
    for name in SUMS:
        tolerance = 64 * np.finfo(dtype).eps
        np.testing.assert_allclose(found[name], expected[name].astype(dtype), tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "rows", "width"),
    [(np.float32, rows, width) for rows in (LONG, None) for width in WIDTHS]
    + [(np.float64, LONG, 16), (np.float64, None, 4)],
)
def test_sums_and_products_along_every_axis(dtype, rows, width):
    computation = ft.numpy_computation(all_sums, ft.TensorType(dtype, (rows, 3)))
    tenth, counts = dtype(0.1), all_sums(np.ones((LONG, 3)))
    is_product = {name: name == "dot" or "times" in name for name in SUMS}
    with guarded(width), COMPILED:
        x = np.full((LONG, 3), tenth)
        assert_accurate(
            computation(x), {n: counts[n] * float(tenth) ** (1 + is_product[n]) for n in SUMS}, dtype
        )
        for special in ([np.inf], [-np.inf], [np.nan], [np.inf, -np.inf]):
            for first in (0, LONG // 2, LONG - 2):
                x = np.ones((LONG, 3), dtype)
                x[first : first + len(special), 1] = special
                with np.errstate(invalid="ignore"):
                    assert_accurate(computation(x), all_sums(x.astype(np.float64)), dtype)


def test_a_sum_goes_on_growing_where_one_more_would_round_away():
    ones = ft.numpy_computation(
        lambda x: np.sum(x[:, None] * np.ones((5000, 1, 2), np.float32), (0, 1)), "float32[?]"
    )
    with COMPILED:
        assert ones(np.ones(4000)).tolist() == [20_000_000] * 2


def test_a_sum_that_overflows_is_infinite():
    with COMPILED:
        assert ft.numpy_computation(lambda x: np.sum(x), "float32[?]")(np.full(LONG, 1e35)) == np.inf
