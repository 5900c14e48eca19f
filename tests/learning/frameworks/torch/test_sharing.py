import numpy as np
import pytest

from fedtypes.core.shared import is_shared, share

torch = pytest.importorskip("torch")

from fedtypes.learning.frameworks.torch import sharing  # noqa: E402


def frozen_layer(rows=300):
    torch.manual_seed(0)
    return torch.nn.Linear(300, rows).requires_grad_(False)


def test_the_module_its_copy_and_the_array_lie_on_the_same_memory():
    layer = frozen_layer()
    private = sharing.copy_module(layer)
    array = sharing.to_array(private.weight)
    sharing.bind(private.weight, array)
    private(torch.ones(2, 300))
    assert is_shared(array) and sharing.read_back(private.weight, array) is array
    assert sharing.holds(layer.weight, array) and sharing.holds(private.weight, array)


@pytest.mark.parametrize("through", ["data", "an earlier NumPy view"])
def test_a_later_write_to_the_module_reaches_neither(through):
    layer = frozen_layer()
    expected = layer.weight.clone().numpy()
    view = layer.weight.data if through == "data" else layer.weight.numpy()
    private = sharing.copy_module(layer)
    array = sharing.to_array(private.weight)
    view += 1
    np.testing.assert_array_equal(array, expected)
    np.testing.assert_array_equal(private.weight, expected)
    np.testing.assert_array_equal(layer.weight, expected + 1)
    assert not sharing.holds(layer.weight, array)


@pytest.mark.parametrize("rows", [2, 300])
def test_a_pass_uses_the_values_that_it_gets_and_cannot_write_to_them(rows):
    private, ones = sharing.copy_module(frozen_layer(rows)), share(np.ones((rows, 300), np.float32))
    for _ in range(2):
        sharing.bind(private.weight, ones)
        assert private.weight.sum() == ones.size and sharing.read_back(private.weight, ones) is ones
        private.weight.data.mul_(2)
        assert (sharing.read_back(private.weight, ones) == 2).all() and (ones == 1).all()


def test_a_parameter_on_borrowed_memory_holds_the_array_until_it_changes():
    layer = frozen_layer()
    view = layer.weight.numpy()
    array = sharing.to_array(sharing.copy_module(layer).weight)
    assert sharing.holds(layer.weight, array)
    view[-1, -1] += 1
    assert not sharing.holds(layer.weight, array)
