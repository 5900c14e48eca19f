"""Ops whose lowering has cases of its own."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.core.tensor.cases import assert_same
from tests.runtime.comparing import COMPILED, check, integers


@pytest.mark.parametrize(
    ("channels", "filters", "strides"), [(1, 6, 1), (3, 20, 1), (16, 24, 1), (6, 40, (1, 2))]
)
def test_a_convolutions_gradients_over_a_large_batch(channels, filters, strides):
    def gradients(x, w):
        return ft.grad(lambda x, w: np.sum(np.abs(ops.conv2d(x, w, strides, "same"))), (0, 1))(x, w)

    x, w = integers(9, 17, 18, channels), integers(3, 3, channels, filters)
    computation = check(gradients, x, w, unknown=[0])
    x, w = x * np.float32(0.1), w * np.float32(0.7)
    with COMPILED:
        alone = computation(x, w)
    with ft.LocalExecutor(3, server_mesh=ft.Mesh(3)):
        assert_same(computation(x, w), alone, slack=0)


def test_a_reshape_to_nothing_still_checks_its_size():
    with pytest.raises(ft.FedtypesError, match="cannot reshape"):
        ft.numpy_computation(lambda x: x.reshape(0), "float32[?]")([1, 2, 3])
