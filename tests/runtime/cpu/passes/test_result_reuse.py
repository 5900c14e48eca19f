"""An intermediate array that waits in a result's memory changes neither that result nor any other."""

import numpy as np
import pytest

from tests.runtime.comparing import check, integers


def applied(w, total):
    update = total - np.max(total)
    return np.where(np.min(update) > -9, w - update, w)


def twice(w, total):
    update = total - np.max(total)
    scale = np.min(update)
    return w - scale * update, w + scale * update


def transposed(w, total):
    update = total - np.max(total)
    return w - np.min(update) * update.T


def read_afterwards(w, total):
    update = total - np.max(total)
    new = w - np.min(update) * update
    return new, np.max(new * np.max(new) + update)


@pytest.mark.parametrize("function", [applied, twice, transposed, read_afterwards])
@pytest.mark.parametrize("size", [131, 256])
def test_results_agree_with_the_evaluator(function, size):
    check(function, integers(size, size), integers(size, size, high=6))
