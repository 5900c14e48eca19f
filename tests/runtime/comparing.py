"""Runs one computation on both backends."""

import os
from unittest import mock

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
