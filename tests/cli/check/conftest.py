import json
import sys
from pathlib import Path

import pytest

from fedtypes.cli import main


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


@pytest.fixture
def check(capsys):
    def run(*args):
        status = main(["check", *args])
        captured = capsys.readouterr()
        return status, captured.out + captured.err

    return run


@pytest.fixture
def report(capsys):
    def run(*args):
        status = main(["check", "--format", "json", *args])
        found = json.loads(capsys.readouterr().out)
        assert status == bool(found["findings"])
        found["places"] = [(Path(each["file"]).as_posix(), each["line"]) for each in found["findings"]]
        found["names"] = [each["name"] for each in found["computations"]]
        return found

    return run
