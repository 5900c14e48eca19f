"""What a run says of its result, and that the weights which it exports are those that it scored."""

from pathlib import Path

import pytest
from safetensors.numpy import load_file

RENTS = """
rounds = 20
data = {kind = "csv", path = "train.csv", client_column = "town", label = "y"}
test = {path = "test.csv"}
client_optimizer = {learning_rate = 0.125}
[model]
layers = [{kind = "Dense", units = 1, use_bias = false, kernel_initializer = "zeros"}]
loss = "MeanSquaredError"
"""
RUN = ("run", "rents.toml", "--out", "out")


@pytest.fixture(autouse=True)
def rents(shell):
    """Round 1 reaches the weight 2.5, which fits the test data, and later ones go on towards 10."""
    pytest.importorskip("pyarrow")
    Path("rents.toml").write_text(RENTS)
    Path("train.csv").write_text("town,x,y\nlima,1,10.0\noslo,1,10.0\n")
    Path("test.csv").write_text("town,x,y\nlima,1,2.5\noslo,1,2.5\n")


def test_a_diverged_run_is_saved_and_fails(shell):
    rate = "client_optimizer.learning_rate=1e38"
    said = shell.diverges(*RUN, set=[rate, "rounds=3"])
    assert said.count("[FT405]") == 1 and "('lima', 'oslo')" in said and "error[FT109]" in said
    assert "train/loss nan" in said and Path("out/weights.safetensors").exists()
    shell.diverges(*RUN, set=[rate, "rounds=3"])
    assert "after round 10: 10 rounds in a row have diverged" in shell.diverges(*RUN, set=[rate])
    assert len(shell.rows("out")) == 11


def test_a_sweep_goes_on_after_a_diverged_run(shell):
    said = shell.diverges(
        "run", "rents.toml", "--sweep", "client_optimizer.learning_rate=1e38,0.1", set=["rounds=1"]
    )
    assert "(training has diverged)\nclient_optimizer.learning_rate=0.1 " in said


@pytest.mark.parametrize("first_rounds", [2, 20])
def test_early_stopping_exports_and_reports_the_best_round(shell, first_rounds):
    for rounds in (first_rounds, 20):
        said = shell.ok(*RUN, set=["early_stopping.patience=3", f"rounds={rounds}"])
    assert "Stopped after round 4" in said and "best round, 1." in said and "Held-out loss: 0\n" in said
    assert load_file("out/weights.safetensors")["dense/kernel"].item() == 2.5


def test_personal_weights_are_exported(shell):
    Path("train.csv").write_text("town,x,y\nlima,0,4.0\noslo,0,8.0\n")
    said = shell.ok(
        *RUN, set=["rounds=1", "model.layers.0.use_bias=true", 'algorithm.local_weights=["dense/bias"]']
    )
    personal = {name: x.item() for name, x in load_file("out/weights.personal.safetensors").items()}
    assert personal == {"lima/dense/bias": 1, "oslo/dense/bias": 2} and "weights.personal.safetensors" in said


@pytest.mark.parametrize("kept", [[], [0, 1], [0, 1, 3, 4]])
def test_resuming_over_lost_metrics_says_so(shell, kept):
    shell.ok(*RUN, set=["rounds=2"])
    assert "FT403" not in shell.ok(*RUN, set=["rounds=3"])
    lines = Path("out/metrics.csv").read_text().splitlines(keepends=True)
    Path("out/metrics.csv").write_text("".join(lines[i] for i in kept))
    assert f"metrics.csv has {max(len(kept) - 1, 0)} of the 4 rows" in shell.ok(*RUN, set=["rounds=4"])
