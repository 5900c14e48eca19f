"""Copies that exchange axes."""

import numpy as np
import pytest

from tests.runtime.comparing import WIDTHS, check, integers


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, bool])
def test_transposed_copies(width, dtype):
    x = integers(19, 3, 37, low=0, high=2 if dtype is bool else 200, dtype=dtype)
    check(lambda x: (x.T, x[:, 1, 5:10].T), x, unknown=[0], width=width)
