import csv
from pathlib import Path

import pytest

import fedtypes as ft
from fedtypes.cli import main

REAL_TIMES = ("wall_clock_time_in_seconds", "training_time_in_seconds")
SMALL = """
rounds = 3
rounds_per_checkpoint = 2
[data]
kind = "digits"
test_fraction = 0.9
[partition]
kind = "iid"
num_clients = 4
[model]
layers = ["Dense"]
loss = {kind = "SparseCategoricalCrossentropy", from_logits = true}
metrics = ["SparseCategoricalAccuracy"]
[client_optimizer]
learning_rate = 0.1
"""


class Shell:
    """Runs the command in an empty folder that holds small.toml."""

    def __init__(self, capsys):
        self._capsys = capsys
        Path("small.toml").write_text(SMALL)

    def _call(self, arguments, settings, status):
        found = main([*map(str, arguments), *(part for setting in settings for part in ("--set", setting))])
        output = self._capsys.readouterr()
        assert found == status, output.err
        return output.out + output.err

    def ok(self, *arguments, set=()):
        return self._call(arguments, set, 0)

    def fails(self, *arguments, set=()):
        return self._call(arguments, set, 2)

    def diverges(self, *arguments, set=()):
        return self._call(arguments, set, 1)

    @staticmethod
    def rows(folder):
        """The rows of metrics.csv without the real times, which differ from run to run."""
        with Path(folder, "metrics.csv").open(newline="") as file:
            return [{k: v for k, v in row.items() if k not in REAL_TIMES} for row in csv.DictReader(file)]

    @staticmethod
    def weights(folder):
        return Path(folder, "weights.safetensors").read_bytes()


@pytest.fixture
def compiled_shell(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)


@pytest.fixture
def shell(compiled_shell, monkeypatch):
    """The same on the NumPy evaluator, so that trying many models compiles nothing."""
    executor = ft.LocalExecutor
    monkeypatch.setattr(
        ft, "LocalExecutor", lambda devices: executor(devices, backend="numpy"), raising=False
    )
    return compiled_shell
