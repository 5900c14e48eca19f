import pytest

import fedtypes as ft
from tests.corpus import cases, to_type


def holds(assertion, *types):
    try:
        assertion(*types)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("case", cases("relations"))
def test_the_assertions_follow_the_recorded_relations(case):
    a, b = to_type(case["a"]), to_type(case["b"])
    assert holds(ft.testing.assert_type_assignable_from, a, b) == case["assignable"]
    assert holds(ft.testing.assert_types_equivalent, a, b) == case["equivalent"]
    assert holds(ft.testing.assert_types_identical, a, b) == case["equivalent"]


def test_a_failure_shows_each_difference_by_its_path():
    with pytest.raises(AssertionError) as caught:
        ft.testing.assert_types_equivalent(
            "({<a=<b=int32[?]>,c=bool>}@CLIENTS -> float32)", "({<a=<b=int32[3]>,c=bool>}@CLIENTS -> float64)"
        )
    assert str(caught.value).splitlines()[1:3] == [
        "parameter.a.b: expected int32[?], found int32[3]",
        "result: expected float32, found float64",
    ]


def test_identical_types_have_the_same_classes():
    first, second = {"layers": ["float32"]}, {"layers": ("float32",)}
    ft.testing.assert_types_equivalent(first, second)
    with pytest.raises(AssertionError, match="layers: expected list, found tuple"):
        ft.testing.assert_types_identical(first, second)
