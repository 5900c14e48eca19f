import math

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core import checks


def raised(check, *args):
    with pytest.raises(ft.FedtypesError, match="`n` must be") as caught:
        check("n", *args)
    return TypeError if isinstance(caught.value, TypeError) else ValueError


@pytest.mark.parametrize("check", [checks.check_integer, checks.check_number])
@pytest.mark.parametrize("value", [True, np.True_, "1", None, [1]])
def test_what_is_no_number_is_a_type_error(check, value):
    assert raised(check, value) is TypeError


def test_integers():
    assert [checks.check_integer("n", n, 1, 3) for n in (1, np.uint8(3))] == [1, 3]
    assert type(checks.check_integer("n", np.int64(2))) is int
    assert [raised(checks.check_integer, n, 1, 3) for n in (0, 4, 2.0)] == [ValueError, ValueError, TypeError]


@pytest.mark.parametrize(
    ("interval", "inside", "outside"),
    [("[0, 1)", [0, 0.5], [-0.1, 1]), ("(0, inf]", [1, math.inf], [0]), ("(-inf, inf)", [0], [-math.inf])],
)
def test_the_brackets_say_whether_an_end_belongs_to_the_interval(interval, inside, outside):
    assert [checks.check_number("n", x, interval) for x in inside] == inside
    assert {raised(checks.check_number, x, interval) for x in [*outside, math.nan]} == {ValueError}


def test_a_hint_gives_the_nearest_name_or_a_bounded_list():
    assert checks.choices("rleu", ["relu", "tanh"]) == "did you mean 'relu'?"
    assert checks.choices("?", map(str, range(100))).endswith("'18', '19', ...")
