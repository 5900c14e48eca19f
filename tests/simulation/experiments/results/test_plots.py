import sys
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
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


def legend(figure):
    return [text.get_text() for text in figure.legends[0].texts]


def test_a_panel_for_each_value_and_one_colour_for_each_name(shell, write_run):
    prox = {"kind": "weighted_fed_prox", "proximal_strength": 0.1}
    for index, (algorithm, alpha) in enumerate([({}, 0.1), (prox, 0.1), (prox, 1.0)]):
        partition = {"kind": "dirichlet", "num_clients": 4, "alpha": alpha}
        write_run(f"runs/{index}", [0.1, index / 10], algorithm=algorithm, partition=partition)
    assert legend(plot_runs("runs"))[0] == "weighted_fed_avg, partition.alpha=0.1"
    figure = plot_runs("runs", y=["test/accuracy"], by="partition.alpha", x="bytes")
    left, right = figure.axes
    assert legend(figure) == ["weighted_fed_avg", "weighted_fed_prox"]
    assert [axes.get_title() for axes in figure.axes] == ["partition.alpha=0.1", "partition.alpha=1.0"]
    assert left.lines[1].get_color() == right.lines[0].get_color() != left.lines[0].get_color()
    assert right.lines[0].get_xydata().tolist() == [[0, 0.1], [40, 0.2]]
    shell.ok("plot", "runs", "--by", "algorithm", "--no-data", "--out", "figure.pdf")
    content = Path("figure.pdf").read_bytes()
    assert content.startswith(b"%PDF") and b"/Type3" not in content
    assert "[clock]" in shell.fails("plot", "runs", "--x", "virtual_time")


def test_a_mean_is_of_finished_runs_in_the_rounds_that_all_have(write_run):
    write_run("runs/a", [0.1, 0.2, 0.9], seed=0, rounds=5)
    write_run("runs/b", [0.3, 0.4], seed=1, rounds=5)
    write_run("runs/c", [0.0, 1e30], seed=2, rounds=5, status="diverged")
    with pytest.warns(ft.FedtypesWarning, match="c is left out: it has diverged"):
        figure = plot_runs("runs", y=["test/accuracy"])
    mean, rest, diverged = (line.get_ydata() for line in figure.axes[0].lines)
    np.testing.assert_allclose(mean, [0.2, 0.3])
    assert (rest.tolist(), diverged.tolist()) == ([0.2, 0.9], [0, 1e30])
    assert figure.axes[0].get_ylim()[1] < 1
    assert legend(figure) == ["weighted_fed_avg (2 runs, 1 diverged)"]
    write_run("runs/d", [0.0, 1e30], status="diverged")
    with pytest.warns(ft.FedtypesWarning):
        assert plot_runs("runs", y=["test/accuracy"], by="rounds").axes[1].get_ylim()[1] < 1
