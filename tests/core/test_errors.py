import pickle
import traceback

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.extras import require

pytestmark = pytest.mark.quotes_source


def frames_of(function, kind=ft.FedtypesError):
    with pytest.raises(kind) as caught:
        ft.federated_computation(lambda x: ft.federated_map(function, x), "{float32[2]}@CLIENTS")
    return [frame.filename == __file__ for frame in traceback.extract_tb(caught.value.__traceback__)]


def test_a_traceback_has_the_users_frames_alone():
    assert frames_of(lambda x: x @ np.ones(3)) == [True] * 3
    assert frames_of(lambda x: 1 / 0, ZeroDivisionError) == [True] * 3


def test_the_full_traceback_can_be_had(monkeypatch):
    monkeypatch.setenv("FEDTYPES_FULL_TRACEBACK", "1")
    assert frames_of(lambda x: x @ np.ones(3)).count(False) > 5


def test_the_carets_stand_under_the_expression():
    with pytest.raises(TypeError) as caught:
        ft.numpy_computation(lambda größe: 2 * float(größe), np.float32)
    source, carets = str(caught.value).splitlines()[2:4]
    assert source[carets.index("^") : len(carets)] == "float(größe)"


def test_a_function_without_a_source_file():
    namespace = {"ft": ft}
    exec("double = ft.numpy_computation(lambda x: 2 * x, 'int32')", namespace)
    assert namespace["double"](2) == 4
    with pytest.raises(TypeError, match="<string>:2\nhint"):
        exec("\nft.numpy_computation(lambda x: float(x), 'int32')", namespace)


def test_an_error_pickles():
    with pytest.raises(KeyError) as caught:
        ft.parse_type("<model=int32>")["modle"]
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, copy.span) == (caught.type, caught.value.code, caught.value.span)
    assert "did you mean 'model'" in str(copy)


def test_a_missing_extra_names_what_to_install():
    assert require("numpy.linalg", "data") is np.linalg
    with pytest.raises(ImportError, match=r"fedtypes\[data\]") as caught:
        require("not_installed.part", "data")
    assert isinstance(caught.value, ft.FedtypesError) and "`not_installed`" in str(caught.value)
