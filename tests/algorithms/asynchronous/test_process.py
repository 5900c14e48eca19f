import numpy as np
import pytest

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.cli import main
from fedtypes.learning import optimizers
from tests.algorithms.linear import MODEL

local = ft.numpy_computation
PARTS = {
    "initialize": local(lambda: np.float32(1)),
    "send": local(lambda state: state * np.ones(5, np.float32), "float32"),
    "work": local(lambda message, data, key: message[:2] * data, "float32[5]", "float32", "uint64"),
    "receive": local(lambda state, upload, staleness: state + upload.sum(), "float32", "float32[2]", "int32"),
    "step": local(lambda state: (state / 2, {"sum": state}), "float32"),
}


def test_the_exchange_is_a_round_without_staleness():
    process = algorithms.AsynchronousProcess(**PARTS, buffer_size=2)
    assert process.exchange(process.initialize(), [1.0, 3.0], [0, 1]) == (4.5, {"sum": 9})
    traffic = ft.analyze_traffic(process.exchange)
    assert (traffic.download, traffic.upload, traffic.round_trips) == (20, 8, 1)


def test_the_flow_shows_that_the_server_sees_each_upload():
    process = algorithms.build_fed_buff(MODEL, optimizers.build_sgdm(0.1))
    assert {flow.through for flow in ft.analyze_flow(process.exchange)} == {"federated_collect"}


def taking(*types, gives=lambda first: first):
    return local(lambda argument: gives(argument[0]), ft.StructType(list(types)))


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("initialize", local(lambda: 1), "`receive` does not take the state that `initialize` returns"),
        ("initialize", PARTS["send"], "`initialize` must take nothing"),
        ("initialize", ft.federated_computation(lambda: ft.federated_value(1.0, ft.SERVER)), "unplaced"),
        ("send", lambda state: state, "`send` must be a computation"),
        ("send", local(lambda state: np.ones(5, "f4"), "int32"), "`send` does not take the state"),
        ("send", local(lambda state: state, "float32"), "`work` does not take the message"),
        ("work", taking("float32[5]", "float32"), "`work` must take the message, the client's data, a key"),
        ("work", taking("float32[5]", "float32", "int32"), "`work` must take a key last"),
        ("work", taking("float32[5]", "float32", "uint64"), "`receive` does not take the upload"),
        ("receive", taking("float32", "float32[2]", "float32"), "must take the staleness last"),
        ("receive", taking("float32", "float32[2]", "int32", gives=np.isnan), "`receive` does not return"),
        ("step", local(lambda state: state, "float32"), "`step` must return the state and metrics"),
        ("step", local(lambda state: (1, ()), "float32"), "`step` does not return the state"),
        ("step", local(lambda state: (1.0, ()), "int32"), "`step` does not take the state"),
        ("get_model_weights", PARTS["send"], "`set_model_weights` must be a Computation"),
    ],
)
def test_parts_are_checked_against_one_another(name, part, message):
    with pytest.raises(TypeError, match=message):
        algorithms.AsynchronousProcess(**PARTS | {name: part}, buffer_size=2)


@pytest.mark.parametrize("timing", [{}, {"buffer_size": 2, "quorum": 0.5}])
def test_one_thing_must_say_when_a_round_ends(timing):
    with pytest.raises(ValueError, match="either `buffer_size` or `quorum`"):
        algorithms.AsynchronousProcess(**PARTS, **timing)


SOURCE = """
import fedtypes as ft
process = ft.algorithms.AsynchronousProcess(
    ft.numpy_computation(lambda: 0.0),
    ft.numpy_computation(lambda state: state, "float32"),
    ft.numpy_computation(lambda message, data, key: data, "float32", "UPLOAD", "uint64"),
    ft.numpy_computation(lambda state, upload, staleness: state + upload, "float32", "float32", "int32"),
    ft.numpy_computation(lambda state: (state, ()), "float32"),
    buffer_size=3,
)
"""


@pytest.mark.parametrize(
    ("upload", "status", "words"),
    [("float32", 0, "6 computations well typed"), ("int32", 1, "`receive` does not take the upload")],
)
def test_fedtypes_check_finds_and_checks_the_parts(tmp_path, monkeypatch, capsys, upload, status, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "counting.py").write_text(SOURCE.replace("UPLOAD", upload))
    assert main(["check", "counting.py"]) == status
    assert words in capsys.readouterr().out
