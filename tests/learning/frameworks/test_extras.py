import subprocess
import sys

import pytest

import fedtypes as ft


def test_no_framework_is_imported_until_it_is_used():
    code = (
        "import sys, fedtypes.learning; print(sorted({'jax', 'keras', 'numba', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("jax", lambda: ft.jax_computation(lambda: 1)),
        ("keras", lambda: ft.learning.from_keras_model(None, None, None)),
        ("torch", lambda: ft.learning.from_torch_module(None, None, None)),
    ],
)
def test_a_missing_framework_names_its_extra(extra, use, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ft.FedtypesError, match=rf"fedtypes\[{extra}\]"):
        use()
