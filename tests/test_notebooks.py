"""The notebooks in `examples/`: their cells run in order, as plain Python, for two rounds."""

import json
import warnings
from pathlib import Path

import pytest

import fedtypes as ft

EXAMPLES = Path(__file__).parents[1] / "examples"


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.name)
def test_a_notebook_is_stored_without_outputs(path):
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in code_cells(path))


def test_from_a_pytorch_module_to_a_plot(monkeypatch):
    pytest.importorskip("torch")
    pyplot = pytest.importorskip("matplotlib.pyplot")
    pyplot.switch_backend("agg")
    train = ft.simulation.run_training_process

    def train_two_rounds(process, selection, total_rounds, **options):
        return train(process, selection, 2, **options)

    monkeypatch.setattr(ft.simulation, "run_training_process", train_two_rounds)
    made = {"__name__": "__main__"}
    with (
        warnings.catch_warnings(action="error", category=ft.FedtypesWarning),
        ft.LocalExecutor(backend="numpy"),
    ):
        for cell in code_cells(EXAMPLES / "pytorch_to_plot.ipynb"):
            exec("".join(cell["source"]), made)
    pyplot.close(made["figure"])

    assert made["model"].converted
    curves = {line.get_label(): line.get_ydata() for line in made["axes"].get_lines()}
    assert {name: len(curve) for name, curve in curves.items()} == {"FedAvg": 3, "FedAvgM": 3}
    assert curves["FedAvgM"][0] < curves["FedAvgM"][-1] == pytest.approx(made["torch_accuracy"], abs=0.003)
