"""Holds the type, the value and the gradient of every function to NumPy and to finite differences."""

import collections

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import fedtypes as ft
from tests.core.tensor.cases import (
    arguments,
    assert_gradient,
    assert_same,
    examples,
    plain_arguments,
    quietly,
    weighed,
)
from tests.core.tensor.catalogue import CASES, OPS

REFUSED = (IndexError, OverflowError, TypeError, ValueError, ZeroDivisionError)


def test_numpy_accepts_each_case():
    """Or else a slip in a case would pass for an error that we share with NumPy."""
    for case in CASES:
        quietly(case.reference, *plain_arguments(case, collections.defaultdict(lambda: 4)))


@pytest.mark.parametrize("case", CASES, ids=str)
@examples(6)
@given(st.data())
def test_type_and_value(case, data):
    types, arrays = data.draw(arguments(case))
    try:
        expected = quietly(case.reference, *arrays)
    except REFUSED:
        with pytest.raises(ft.FedtypesError):
            ft.numpy_computation(case.function, *types)(*arrays)
        return
    computation = ft.numpy_computation(case.function, *types)
    assert_same(computation(*arrays), expected)
    declared, found = computation.type_signature.result, ft.type_from_tensors(expected)
    is_known = all(None not in type_.shape for type_ in types)
    assert declared == found if is_known else declared.is_assignable_from(found)


@pytest.mark.parametrize("case", OPS, ids=str)
@examples(3)
@given(st.data())
def test_ops_take_ordinary_arrays(case, data):
    _, arrays = data.draw(arguments(case))
    try:
        expected = quietly(case.reference, *arrays)
    except REFUSED:
        with pytest.raises(ft.FedtypesError):
            case.function(*arrays)
        return
    before = [x.copy() for x in arrays]
    assert_same(quietly(case.function, *arrays), expected)
    assert_same(arrays, before, slack=0)


@pytest.mark.parametrize("case", [case for case in CASES if case.smooth], ids=str)
@examples(2)
@given(st.data())
def test_first_and_second_derivatives(case, data):
    types, arrays = data.draw(arguments(case, smooth=True))
    try:
        expected = quietly(case.reference, *arrays)
    except REFUSED:
        assume(False)
    assume(all(np.isfinite(x).all() for x in ft.tree_leaves(expected)))
    function, floats = case.function, [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]

    def loss(*xs):
        return np.sin(weighed(function(*xs)) / 50)

    assert_gradient(loss, types, arrays)
    assert_gradient(lambda *xs: weighed(ft.grad(loss, floats)(*xs)), types, arrays)
