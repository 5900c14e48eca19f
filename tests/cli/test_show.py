import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import fedtypes as ft
from fedtypes.cli import main
from fedtypes.runtime.cpu.pipeline import PASSES
from tests.runtime.rounds import train

pytestmark = pytest.mark.quotes_source

SOURCE = """
import fedtypes as ft

@ft.federated_computation("float32@SERVER", "{float32}@CLIENTS")
def step(state, values):
    return ft.federated_mean(values)

process = ft.IterativeProcess(ft.federated_computation(lambda: ft.federated_value(0.0, ft.SERVER)), step)
by_name = {"mean": process}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "shown").mkdir()
    for name in ("averaging.py", "shown/__init__.py", "shown/inner.py"):
        (tmp_path / name).write_text(SOURCE)
    (tmp_path / "broken.py").write_text("import fedtypes\n1 / 0\n")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "target", ["averaging:step", "averaging.py:process", "shown:process.next", "shown.inner:by_name[mean]"]
)
def test_it_prints_the_signature_the_traffic_the_flow_and_the_graph(target, capsys):
    assert main(["show", target]) == 0
    text = capsys.readouterr().out
    assert "(<state=float32@SERVER,values={float32}@CLIENTS> -> float32@SERVER)" in text
    assert "0 B down, 4 B up, 1 round trip" in text
    assert "client data reaches the server through `federated_mean`" in text
    assert ".py:6  return ft.federated_mean(values)" in text


def test_it_draws(capsys):
    assert main(["show", "averaging:step", "--format", "mermaid"]) == 0
    assert "C->>S: federated_mean: 4 B up" in capsys.readouterr().out
    assert main(["show", "averaging:step", "--format", "svg", "--output", "step.svg"]) == 0
    assert "federated_mean: 4 B up" in ElementTree.parse("step.svg").getroot().itertext()


def test_it_opens_a_saved_file(capsys):
    ft.save(ft.federated_computation(ft.federated_broadcast, "int64@SERVER"), "saved.ftc")
    assert main(["show", "saved.ftc"]) == 0
    assert "8 B down" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("averaging.py", "names no computation"),
        ("missing:step", "no Python file, folder or module named 'missing'"),
        ("averaging:stpe", "did you mean 'step'"),
        ("averaging:ft", "it has step, process.initialize"),
        ("broken:step", "broken.py:2"),
    ],
)
def test_misuse_is_explained(target, message, capsys):
    assert main(["show", target]) == 2
    assert message in capsys.readouterr().err


def test_it_never_loads_the_compiler():
    root = str(Path(ft.__file__).parents[1])
    script = (
        f"import sys; sys.path.insert(0, {root!r}); from fedtypes.cli import main;"
        "sys.exit(main(['show', 'averaging:step']) or 'numba' in sys.modules or 'llvmlite' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_what_a_file_prints_does_not_spoil_a_picture(tmp_path, capsys):
    file = tmp_path / "chatty.py"
    file.write_text("import fedtypes as ft\nprint('chatter')\none = ft.federated_computation(lambda: 1)")
    assert main(["show", f"{file}:one", "--format", "svg"]) == 0
    assert capsys.readouterr().out.startswith("<svg")


@pytest.mark.parametrize("after", [None, "input", *(each.name for each in PASSES)])
def test_it_prints_the_ir_after_any_pass(after, capsys):
    assert main(["show", "tests.runtime.rounds:train", "--ir", *filter(None, [after])]) == 0
    assert capsys.readouterr().out == f"{ft.explain(train).ir(after)}\n"


def test_it_prints_the_ir_of_a_process_and_of_a_saved_file(capsys):
    assert main(["show", "averaging.py:process", "--ir"]) == 0
    assert "at each client, with the aggregation streamed" in capsys.readouterr().out
    ft.save(train, "saved.ftc")
    assert main(["show", "saved.ftc", "--ir", "--output", "saved.txt"]) == 0
    assert Path("saved.txt").read_text() == f"{ft.explain(train).ir()}\n"


def test_an_unknown_pass_is_explained(capsys):
    assert main(["show", "averaging:step", "--ir", "fuson"]) == 2
    assert "did you mean 'fusion'" in capsys.readouterr().err


def test_the_ir_is_the_same_in_another_process():
    command = [sys.executable, "-m", "fedtypes", "show", "tests.runtime.rounds:train", "--ir"]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(command, cwd=Path(ft.__file__).parents[1], env=environment, text=True)
    assert printed == f"{ft.explain(train).ir()}\n"
