"""Runs one computation on both backends."""

import os
from unittest import mock

import numpy as np
import pytest

import fedtypes as ft
from tests.core.tensor.cases import assert_same

WIDTHS = (4, 8, 16)
EVALUATOR, COMPILED = ft.LocalExecutor(backend="numpy"), ft.LocalExecutor(devices=1)


def guarded(width):
    """Compiles for vectors of `width`, and puts each buffer between bytes that no kernel may change."""
    return mock.patch.dict(os.environ, FEDTYPES_VECTOR_WIDTH=str(width), FEDTYPES_GUARD_BYTES="1")


def assert_backends_agree(computation, *arrays, width=8, slack=1.0):
    """Both give the same results, up to `slack` times the rounding, or both raise. The inputs survive."""
    before = [x.copy() for x in arrays]
    try:
        with EVALUATOR:
            expected = computation(*arrays)
    except ft.FedtypesError as error:
        with guarded(width), COMPILED, pytest.raises(type(error)):
            computation(*arrays)
        return
    with guarded(width), COMPILED:
        assert_same(computation(*arrays), expected, slack)
    assert_same(arrays, before, slack=0)


def integers(*shape, low=-2, high=3, dtype=np.float32):
    """Their sums and products are exact in any order."""
    return np.random.default_rng(sum(shape)).integers(low, high, shape).astype(dtype)


def check(function, *arrays, unknown=(), width=16):
    """The first axis of the arrays at `unknown` has no declared size."""
    types = [
        ft.TensorType(x.dtype, (None, *x.shape[1:]) if i in unknown else x.shape)
        for i, x in enumerate(arrays)
    ]
    computation = ft.numpy_computation(function, *types)
    assert_backends_agree(computation, *arrays, width=width, slack=0)
    return computation
