import sys
from pathlib import Path

import numpy as np
import pytest

from fedtypes.simulation import plot_runs

pytest.importorskip("matplotlib")


def test_seeds_share_a_curve_and_the_data_has_a_picture(shell):
    sweeps = ["--sweep", "seed=0,1", "--sweep", "client.epochs=1,2"]
    shell.ok("run", "small.toml", "--out", "runs", *sweeps)
    figure = plot_runs(["runs"], x="uploads")
    accuracy, _, _, picture = figure.axes
    assert [text.get_text() for text in figure.legends[0].texts] == [
        f"client.epochs={n} (2 runs)" for n in (1, 2)
    ]
    runs = [
        [float(row["test/accuracy"]) for row in shell.rows(f"runs/seed={n},client.epochs=2")] for n in (0, 1)
    ]
    assert accuracy.lines[1].get_xdata().tolist() == [0, 4, 8, 12]
    np.testing.assert_allclose(accuracy.lines[1].get_ydata(), np.mean(runs, axis=0))
    band = accuracy.collections[1].get_paths()[0].vertices
    assert {*band[band[:, 0] == 12, 1].round(6)} == {*np.round(runs, 6)[:, 3]}
    counts = picture.images[0].get_array()
    assert counts.shape == (10, 4) and counts.sum(axis=0).tolist() == [45] * 4
    shell.ok("plot", "runs", "runs/seed=0,client.epochs=1", "--x", "time")
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_table_that_python_wrote_and_mistakes(shell, monkeypatch):
    Path("_a$b$").mkdir()
    Path("_a$b$/metrics.csv").write_text(
        "key,round_number,evaluation/loss,note\n0,0,2,a\n1,1,,b\n2,2,1,c\n3,3"
    )
    figure = plot_runs("_a$b$")
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 2], [2, 1]]
    assert figure.legends[0].texts[0].get_text() == "_a$b$"
    assert "did you mean 'evaluation/loss'" in shell.fails("plot", ".", "--y", "evaluation/los")
    assert "holds no metrics.csv" in shell.fails("plot", "missing")
    assert "cannot draw a .doc" in shell.fails("plot", ".", "--out", "a.doc")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "fedtypes[plot]" in shell.fails("plot", ".")
