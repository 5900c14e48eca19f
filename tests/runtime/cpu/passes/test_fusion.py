"""Loops that merge."""

import numpy as np

from tests.runtime.comparing import check, integers


def test_a_long_chain_of_ops():
    def chain(x):
        for i in range(1500):
            x = np.maximum(x, x[::-1] - i % 3) if i % 50 == 0 else -x
        return x

    check(chain, integers(37))
