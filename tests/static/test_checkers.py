"""mypy and pyright on users' files. They come with `make lint`, whose cache mypy also shares."""

import inspect
import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fedtypes as ft
from fedtypes.algorithms.rounds.options import BuilderOptions

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def run(module, *args):
    pytest.importorskip(module)
    done = subprocess.run([sys.executable, "-m", module, *args], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and not done.stderr, done.stdout + done.stderr
    return done.stdout


def mypy(files):
    found = re.findall(r"^(.*?):(\d+): error: (.*)$", run("mypy", "--strict", *files), re.M)
    return [(Path(file).name, int(line), message) for file, line, message in found if ROOT / file in files]


def pyright(files):
    """With `--outputjson` it does not look for a newer release of itself."""
    report = json.loads(run("pyright", "--outputjson", "--pythonpath", sys.executable, *files))
    return [
        (Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"])
        for each in report["generalDiagnostics"]
    ]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_each_mistake_is_flagged_and_no_correct_line(checker, tmp_path):
    readme = tmp_path / "readme.py"
    readme.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1])
    lines = enumerate((HERE / "mistakes.py").read_text("utf-8").splitlines(), 1)
    wrong = {("mistakes.py", number) for number, line in lines if line.endswith("# wrong")}

    found = checker([HERE / "mistakes.py", HERE / "correct.py", readme])

    assert [each for each in found if each[:2] not in wrong] == []
    assert {each[:2] for each in found} == wrong


def test_the_correct_file_runs():
    assert runpy.run_path(str(HERE / "correct.py"))["run"]() == [2, 2, 5, 3, 2]


def test_the_checkers_know_each_option_of_the_builders():
    parameters = inspect.signature(ft.algorithms.build_algorithm).parameters.values()
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == set(BuilderOptions.__annotations__)
