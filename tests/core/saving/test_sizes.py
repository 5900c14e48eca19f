"""Unknown sizes in a saved computation."""

from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from tests.core.graph.test_dims import repeated

pytestmark = pytest.mark.usefixtures("evaluator")


@pytest.mark.parametrize("step", ["crop", "valid", "tail"])
def test_thirty_steps_on_an_unknown_size_are_saved(step, tmp_path):
    gradient = ft.numpy_computation(ft.grad(lambda x: np.sum(repeated(step, 30)(x) ** 2)), "float32[?]")
    ft.save(gradient, tmp_path / "saved.ftc")
    x = np.linspace(1, 2, 100, dtype=np.float32)
    np.testing.assert_array_equal(ft.load(tmp_path / "saved.ftc")(x), gradient(x))


def features(x):
    kernel = np.float32([0.5, 0.25, 0.25]).reshape(3, 1, 1, 1)
    x = x[1:-1].reshape(1, -1, 1, 1)
    for padding, stride in [("valid", 1), ("valid", 1), ("same", 2), ("valid", 2)]:
        x = ft.ops.conv2d(x, kernel, (stride, 1), padding) + np.float32([1])
    return np.ravel(x)


def test_sizes_that_were_saved_unsimplified_still_load():
    loaded, x = ft.load(Path(__file__).with_name("features_v1.ftc")), np.arange(30, dtype=np.float32)
    np.testing.assert_allclose(loaded(x), features(x), rtol=1e-6)
