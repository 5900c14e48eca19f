"""Whatever traced arrays learn to do gets a case and a line in the manual."""

import collections
import pathlib
import re

import fedtypes as ft
from fedtypes.core.tensor import array
from tests.core.tensor.cases import declared_types, plain_arguments
from tests.core.tensor.catalogue import CASES

SUPPORTED = {
    key for key, function in array.IMPLEMENTATIONS.items() if getattr(function, "__name__", "") != "refuse"
}
MANUAL = pathlib.Path(__file__).parents[3] / "docs" / "numpy.md"


def test_each_function_has_a_case(monkeypatch):
    called = set()

    class Recording(dict):
        def get(self, key):
            called.add(key)
            return super().get(key)

    monkeypatch.setattr(array, "IMPLEMENTATIONS", Recording(array.IMPLEMENTATIONS))
    for case in CASES:
        arrays = plain_arguments(case, collections.defaultdict(lambda: 4))
        ft.numpy_computation(case.function, *declared_types(case, arrays, ()))
    assert SUPPORTED - called == set()


def test_the_manual_names_each_function():
    names = {key[1] if isinstance(key, tuple) else key.__name__ for key in SUPPORTED} - {"getitem"}
    names |= {*ft.ops.__all__, *ft.ops.random.__all__} - {"random"}
    assert names - set(re.findall(r"`(\w+)[`(]", MANUAL.read_text(encoding="utf-8"))) == set()
