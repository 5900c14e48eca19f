"""No example gives a warning. Each runs for a round or two, on noise where it would download its data."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
NOISE = """
import numpy as np
def images():
    return {"x": np.ones((50, 28, 28, 1), "f"), "y": np.arange(50) % 10}
"""
# For each script, its function and that one's arguments. The others have tests of their own.
RUNS = {
    "algorithms.py": (),
    "async_vs_sync.py": ("learning_curves",),
    "fashion_mnist.py": ("main",),
    "jax_softmax.py": ("main",),
    "private_and_secure.py": ("main",),
    "shakespeare_lstm.py": ("main", "play.txt"),
}


@pytest.fixture(autouse=True)
def strict(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        warnings.catch_warnings(action="error", category=ft.FedtypesWarning),
        ft.LocalExecutor(backend="numpy"),
    ):
        yield


@pytest.mark.parametrize("config", sorted(EXAMPLES.glob("configs/*.toml")), ids=lambda path: path.name)
def test_a_config_gives_no_warning(config, capsys):
    settings = ["rounds=2", "client.epochs=1"]
    if "mnist" in config.read_text().lower():
        Path("noise.py").write_text(NOISE)
        settings += ["data={kind='noise:images'}", "partition.num_clients=2"]
        settings += ["partition.min_size=15"] * ("min_size = 40" in config.read_text())
    if "[privacy]" in config.read_text():
        pytest.importorskip("dp_accounting")
    status = main(["run", str(config), "--backend=numpy", *(f"--set={setting}" for setting in settings)])
    assert (status, capsys.readouterr().err) == (0, "")


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"lora.py", "learned_rate.py"})
)
def test_a_script_gives_no_warning(name, monkeypatch):
    if name.startswith("jax"):
        pytest.importorskip("jax")
    if name.startswith("private"):
        pytest.importorskip("dp_accounting")
    train = ft.simulation.run_training_process

    def train_one_round(process, selection, total_rounds, *args, **options):
        return train(process, selection, 1, *args, **options)

    images = {"x": np.random.default_rng(0).random((10_000, 784), np.float32), "y": np.arange(10_000) % 10}
    monkeypatch.setattr(ft.simulation, "run_training_process", train_one_round)
    monkeypatch.setattr(
        ft.simulation, "load_fashion_mnist", lambda *_: (images, ft.tree_map(lambda x: x[:9], images))
    )
    Path("play.txt").write_text("HAMLET:\n" + "To be, or not to be.\n" * 40)
    things = runpy.run_path(str(EXAMPLES / name))
    if RUNS[name]:
        function, *arguments = RUNS[name]
        things[function](*arguments)


def test_the_learned_rate_grows_until_it_works():
    (first_rate, first_loss), *_, (rate, loss) = runpy.run_path(str(EXAMPLES / "learned_rate.py"))["main"]()
    assert rate > 100 * first_rate
    assert loss < first_loss / 3
