"""An update that touches only a few rows of a table rounds as the dense one does."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.runtime.comparing import COMPILED

UPDATES = {
    "minus": lambda w, g: w - 0.01 * g,
    "the rate last": lambda w, g: w - g * 0.01,
    "plus": lambda w, g: w + -0.01 * g,
    "the table last": lambda w, g: -g / 100 + w,
    "two factors": lambda w, g: w - 0.1 * (g * 0.1),
    "without a rate": lambda w, g: w - g,
    "the gradient minus the table": lambda w, g: 0.01 * g - w,
    "divided by the gradient": lambda w, g: w - 1 / (g + 1),
}
each_update = pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)


def assert_as_numpy(update, table, tokens, steps):
    def step(w, tokens, steps):
        return update(w, ops.scatter_add(np.zeros_like(w), tokens, steps))

    gradient = np.zeros_like(table)
    np.add.at(gradient, tokens, steps)
    with COMPILED:
        found = ft.numpy_computation(step)(table, tokens, steps)
    np.testing.assert_allclose(found, update(table, gradient), rtol=2e-7)


@each_update
def test_steps_too_small_for_a_row_count_together(update):
    table, tokens = np.ones((8000, 2), np.float32), np.int32([0] * 990 + [7, 7999] * 5)
    assert_as_numpy(update, table, tokens, np.full((1000, 2), 2.0**-25, np.float32) * np.float32([1, 64]))


@pytest.mark.parametrize("shape", [(), (0,), (7,), (3, 4)])
def test_indices_of_any_shape_that_repeat(shape):
    rng = np.random.default_rng(0)
    table, steps = (rng.integers(1, 9, size).astype(np.float32) for size in ((200, 3), (*shape, 3)))
    tokens = rng.choice(np.int32([0, 1, 199]), shape)
    assert_as_numpy(lambda w, g: w - 0.5 * g, table, tokens, steps)
