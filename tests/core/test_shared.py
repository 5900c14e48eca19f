import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.shared import share

LARGE = np.arange(2**16, dtype=np.float32)
TYPE = ft.type_from_tensors(LARGE)


def test_a_shared_array_cannot_change():
    given = LARGE.copy()
    shared = share(given)
    given[0] = 7
    np.testing.assert_array_equal(shared, LARGE)
    with pytest.raises(ValueError, match="WRITEABLE"):
        shared.flags.writeable = True


def test_only_the_same_bits_are_taken_for_the_same_array():
    shared = share(LARGE)
    assert share(shared[...]) is shared and share(LARGE.copy(), like=shared) is shared
    assert np.signbit(share(np.where(LARGE == 0, -LARGE, LARGE), like=shared)[0])
    square = share(LARGE.reshape(256, 256))
    np.testing.assert_array_equal(share(square.T), LARGE.reshape(256, 256).T)


def test_a_call_hands_it_back_and_copies_any_other_array(backend):
    identity, shared = ft.numpy_computation(lambda x: x, TYPE), share(LARGE)
    read_only_view = LARGE[...]
    read_only_view.flags.writeable = False
    assert identity(shared) is shared
    assert not np.shares_memory(identity(read_only_view), LARGE)


def test_a_python_computation_may_still_write_to_its_argument(backend):
    @ft.python_computation(TYPE, returns=np.float32)
    def overwrite(x):
        x[0] = 5
        return x[0]

    shared = share(LARGE)
    assert (overwrite(shared), shared[0]) == (5, 0)
