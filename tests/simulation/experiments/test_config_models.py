"""The ways in which a config names its model."""

import json
from pathlib import Path

import pytest
import safetensors.numpy

NETWORKS = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, num_classes, hidden=3):
        super().__init__(nn.Linear(64, hidden), nn.ReLU(), nn.Linear(hidden, num_classes))

ready = Net(10)

def nothing():
    return 1
"""
TORCH = "model={kind='torch', module='networks:Net', loss={kind='torch.nn:CrossEntropyLoss'}}"
FEW = ["rounds=1", "data.test_fraction=0.98", "test.batch_size=2000"]


def shapes(folder):
    return {name: x.shape for name, x in safetensors.numpy.load_file(f"{folder}/weights.safetensors").items()}


def test_a_ready_made_model_gets_the_classes_of_the_data(shell):
    output = shell.ok("run", "small.toml", "--out", "run", set=[*FEW, "model=cnn"])
    assert "Held-out accuracy" in output and shapes("run")["dense_1/kernel"] == (512, 10)
    assert "Resumed" in shell.ok("run", "run/config.toml", "--out", "run", set=["rounds=2"])
    assert "did you mean" in shell.fails("run", "small.toml", set=["model={kind='resnet', dept=20}"])


@pytest.mark.parametrize("model", ["{kind='shakespeare_lstm', units=4}", "{kind='transformer', width=8}"])
def test_models_of_text_learn_a_play(shell, model):
    Path("play.txt").write_text("".join(f"{name}:\n{'to be or not ' * 9}\n\n" for name in ("ANNE", "JOHN")))
    Path("play.toml").write_text(
        f"rounds = 2\nmodel = {model}\nclient_optimizer.learning_rate = 0.5\n"
        "data = {kind = 'play', path = 'play.txt', sequence_length = 8}"
    )
    shell.ok("run", "play.toml", "--out", "run")
    first, *_, last = (float(row["test/loss"]) for row in shell.rows("run"))
    assert last < first


def test_containers_nest(shell):
    stack = "[{kind='Residual', layers=[{kind='Dense', units=5}, 'RMSNormalization'], "
    stack += "shortcut=[{kind='Dense', units=5}]}, 'Dense']"
    shell.ok("run", "small.toml", "--out", "run", set=[*FEW, f"model.layers={stack}"])
    assert shapes("run")["residual/shortcut/dense/kernel"] == (64, 5)


def test_a_pytorch_module_is_drawn_from_the_seed(shell):
    pytest.importorskip("torch")
    Path("networks.py").write_text(NETWORKS)
    for folder, seed in [("a", 0), ("b", 0), ("c", 1)]:
        settings = [*FEW, "rounds=0", TORCH, "model.arguments={hidden=5}", f"seed={seed}"]
        shell.ok("run", "small.toml", "--out", folder, set=settings)
    assert shapes("a")["2.weight"] == (10, 5)
    assert shell.weights("a") == shell.weights("b") != shell.weights("c")
    shell.ok("run", "small.toml", set=[*FEW, TORCH, "model.module=networks:ready"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([TORCH, "model.module=networks:nothing"], "must give a `torch.nn.Module`"),
        ([TORCH, "model.module=networks.Net"], "module:name"),
        ([TORCH, "model.module=networks:Nett"], "has no 'Nett'"),
        ([TORCH, "model.arguments={hiden=5}"], "hiden"),
        ([TORCH, "model.module=networks:ready", "model.arguments={hidden=5}"], "takes no `arguments`"),
        (["model={kind='networks:Net'}"], 'write `kind = "torch"`'),
    ],
)
def test_mistakes_with_pytorch(shell, settings, message):
    pytest.importorskip("torch")
    Path("networks.py").write_text(NETWORKS)
    assert message in shell.fails("run", "small.toml", set=settings)


@pytest.mark.parametrize(
    ("loss", "units", "dtype"),
    [
        ('{kind="SparseCategoricalCrossentropy",from_logits=true}', 3, "int32"),
        ('"MeanSquaredError"', 1, "float32"),
    ],
)
def test_whole_leaf_labels_are_classes_only_for_a_loss_that_takes_classes(shell, loss, units, dtype):
    user = {"x": [[1.0]] * 6, "y": [0.0, 1.0, 2.0] * 2}
    Path("leaf.json").write_text(json.dumps({"users": ["a", "b"], "user_data": {"a": user, "b": user}}))
    Path("leaf.toml").write_text(
        f'rounds = 1\ndata = {{kind="leaf",path="leaf.json"}}\nclient_optimizer.learning_rate = 0.1\n'
        f'model = {{layers=[{{kind="Dense",units={units}}}],loss={loss}}}'
    )
    assert f"y={dtype}[?]" in shell.ok("run", "leaf.toml", "--out", "run")
