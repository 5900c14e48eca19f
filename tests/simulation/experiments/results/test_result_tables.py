import csv
import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import fedtypes as ft
from fedtypes.simulation import load_runs, tabulate_runs

STORED = Path(__file__).parents[1] / "stored" / "release_0.1"
PROX = {"kind": "weighted_fed_prox", "proximal_strength": 0.1}


def cells(table):
    """The lines of its Markdown, but for the rule."""
    lines = [line for line in table.render("markdown").splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line[1:-1].split("|")] for line in lines[:1] + lines[2:]]


def test_each_column_has_its_worked_value(write_run):
    clients = [(0.2, 5), (0.4, 1), (0.0, 0), *[(0.9, 3)] * 9]  # A tenth of the 11 with data is 2.
    write_run("runs/a", [0.1, 0.5, 0.9, 0.8], seed=0, clients=clients)
    write_run("runs/b", [0.1, 0.2, 0.3, 0.6], seed=1, clients=[(0.5, 1), (0.7, 1)])
    assert cells(tabulate_runs("runs", target=0.5))[1] == [
        "weighted_fed_avg",
        "2",
        "70.00 ± 14.14",
        "75.00 ± 21.21",
        "40.00 ± 14.14",
        "2.0 ± 1.4",
        "80 ± 57 B",
        "200 ± 141 B",
    ]
    (row,) = tabulate_runs("runs", metrics="test/loss", target=0.45).rows
    found = [row[name] for name in ("last", "best", "worst tenth", "rounds to target", "last std")]
    assert found == pytest.approx([0.3, 0.25, 0.6, 2.5, np.std([0.2, 0.4], ddof=1)])
    assert tabulate_runs("runs", metrics="test/loss", mode="max").rows[0]["best"] == pytest.approx(0.9)
    both = tabulate_runs("runs", metrics=["test/accuracy", "test/loss"], columns="last")
    assert cells(both)[0][2:] == ["test/accuracy last", "test/loss last"]


def test_what_is_left_out_of_a_mean_is_counted_and_named(write_run):
    write_run("runs/good", [0.1, 0.8], seed=0)
    write_run("runs/slow", [0.1, 0.4], seed=1)
    write_run("runs/killed", [0.1], seed=2, rounds=1, status="unfinished")
    write_run("runs/wild", [0.1, 0.0], seed=3, status="diverged")
    shutil.copytree("runs/good", "runs/good2")
    table = tabulate_runs(["runs", "runs/good"], target=0.5, columns=["last", "rounds"])
    assert cells(table)[1][1:] == ["4", "60.00 ± 28.28 (2 of 4)", "1.0 (1 of 4)"]
    for format in ("text", "markdown", "csv", "latex"):
        for words in ("unfinished, at round 0 of 1", "has diverged", "repeats seed 0", "seed 1, the target"):
            assert words in table.render(format)
    assert cells(tabulate_runs("runs/wild"))[1][2:] == ["diverged"] * 2


@pytest.mark.skipif(os.name != "nt", reason="needs drive letters")
def test_data_on_several_drives_is_named_by_whole_paths(write_run):
    paths = ["C:/data/a.csv", "D:/data/b.csv"]
    for folder, path in zip("ab", paths):
        write_run(f"runs/{folder}", [0.1, 0.5], data={"kind": "csv", "path": path, "label": "y"})
    text = tabulate_runs("runs").render("csv")
    assert all(path in text for path in paths)


def test_one_seed_with_two_results_is_not_averaged(write_run):
    for seed in (0, 1):
        write_run(f"before/{seed}", [0.1, 0.2 + seed / 10], seed=seed)
        write_run(f"after/{seed}", [0.1, 0.8 + seed / 10], seed=seed)
    table = tabulate_runs(["before", "after"], columns="last")
    assert cells(table)[1:] == [["before", "2", "25.00 ± 7.07"], ["after", "2", "85.00 ± 7.07"]]
    assert "same config and seed, and other results" in table.notes[0]


def test_runs_that_are_less_alike_than_their_settings_get_a_note(write_run):
    write_run("runs/a", [0.1], record={"files": {"mine.py": "1"}})
    write_run("runs/b", [0.1], seed=1, record={"files": {"mine.py": "2"}, "versions": [{"fedtypes": "2"}]})
    write_run("runs/c", [0.1], algorithm=PROX, record={"data": ["x", "y"]})
    notes = "\n".join(tabulate_runs("runs").notes)
    for words in ("versions of fedtypes", "mine.py changed", "[0] or [0, 1]", "have other data"):
        assert words in notes


def test_rows_are_named_by_what_differs_and_by_gives_columns(write_run):
    for index, algorithm in enumerate([{}, PROX, PROX | {"proximal_strength": 1.0}]):
        for rate in (10, 2):
            optimizer = {"learning_rate": rate}
            write_run(f"runs/{index},{rate}", [rate / 100], algorithm=algorithm, client_optimizer=optimizer)
    table = tabulate_runs("runs", by="client_optimizer", columns="best")
    rates = [f"client_optimizer.learning_rate={rate}" for rate in (2, 10)]
    assert cells(table) == [
        ["algorithm", "algorithm.proximal_strength", "runs", *rates],
        ["weighted_fed_avg", "", "1", "2.00", "10.00"],
        ["weighted_fed_prox", "0.1", "1", "2.00", "10.00"],
        ["weighted_fed_prox", "1.0", "1", "2.00", "10.00"],
    ]


def test_long_differences_give_way_to_folders_or_numbers(write_run):
    deep = {"layers": [{"kind": "Dense", "units": 8, "activation": "relu"}] * 4, "loss": "MeanSquaredError"}
    for folder, changes in {"linear": {}, "deep": {"model": deep}}.items():
        write_run(f"named/{folder}", [0.5], **changes)
        write_run(f"swept/model={folder}", [0.5], **changes)
    assert [row["folder"] for row in tabulate_runs("named").rows] == ["deep", "linear"]
    assert [row["model"] for row in tabulate_runs("swept").rows] == ["#1", "#2"]


def name_variants(write_run, names):
    for index, name in enumerate(names):
        variant = {"axis": "method", "name": name, "position": index, "keys": []}
        write_run(f"runs/{index}", [0.5], record={"variants": [variant]})


def test_names_stay_text_in_markdown(write_run):
    names = ["a|b", "*x* _y_ `z`", "<b>&amp;</b>", "[a](b) ![c](d)", "back\\|slash", "$1 ~~2~~ $"]
    name_variants(write_run, names)
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(tabulate_runs("runs").render("markdown"))
    inlines = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inlines for child in children} == {"text"}
    assert ["".join(child.content for child in children) for children in inlines[5::4]] == names


def test_names_stay_text_in_latex_a_spreadsheet_and_a_terminal(write_run):
    name_variants(write_run, ["=1+1", '@a,"b"', "[α]_{1} 5% & #\\", "a\n\x1b[0m", "-x--y"])
    table = tabulate_runs("runs", columns="last")
    rows = list(csv.DictReader(io.StringIO(table.render("csv"))))
    assert [row["method"] for row in rows] == [
        "'=1+1",
        '\'@a,"b"',
        "[α]_{1} 5% & #\\",
        r"a\n\x1b[0m",
        "'-x--y",
    ]
    assert (rows[0]["last"], rows[0]["last std"], rows[0]["last n"]) == ("0.5", "", "1")
    latex = table.render("latex")
    assert r"{[}$\alpha${]}\_\{1\} 5\% \& \#\textbackslash{}" in latex and "-x-{}-y" in latex
    assert "\x1b" not in str(table) and len(str(table).splitlines()) == 9


def test_the_command_and_its_mistakes(shell, write_run):
    write_run("runs/a", [0.01, 0.07])
    write_run("runs/b", [0.01], seed=1, rounds=1, status="unfinished")
    assert "1.0 (1 of 2)" in shell.ok("table", "runs", "--target", "7%")
    assert "is unfinished" in shell.ok("table", "runs", "--out", "paper/table.tex")
    assert Path("paper/table.tex").read_text(encoding="utf-8") == tabulate_runs("runs").render("latex") + "\n"
    assert "test.per_client" in shell.ok("table", "runs", "--columns", "worst")
    for arguments, message in {
        "--target 80": "write 0.8",
        "--target nan": "`target` must be a number",
        "--columns rounds": "needs a target",
        "--columns lats": "did you mean 'last'",
        "--metric test/acuracy": "did you mean 'test/accuracy'",
        "--by seed": "are averaged",
        "--by algoritm": "did you mean 'algorithm'",
        "--out table.doc": "give --format",
    }.items():
        assert message in shell.fails("table", "runs", *arguments.split())
    Path("runs/a/run.json").write_text(Path("runs/a/run.json").read_text().replace('"scores"', '"x"'))
    assert "run.json is damaged" in shell.fails("table", "runs")
    with pytest.raises(ft.FedtypesError, match="expected a folder"):
        load_runs([3])


def test_damaged_and_foreign_metrics(shell, write_run):
    for seed in range(4):
        write_run(f"runs/{seed}", [0.1, 0.9, 0.5], seed=seed)
    whole = Path("runs/0/metrics.csv").read_text()
    Path("runs/1/metrics.csv").unlink()
    Path("runs/2/metrics.csv").write_text(whole.replace(whole.splitlines(keepends=True)[2], ""))
    Path("runs/3/metrics.csv").write_bytes(b"\xef\xbb\xbf" + whole.replace("\n", "\r\n\r\n").encode())
    table = tabulate_runs("runs", columns="best")
    assert cells(table)[1][2] == "90.00 ± 0.00 (2 of 4)" and "lost rows" in table.notes[1]
    Path("runs/3/metrics.csv").write_text(whole.replace(",", ";"))
    assert "with commas" in shell.fails("table", "runs")
    Path("mine").mkdir()
    Path("mine/metrics.csv").write_text("key,evaluation/loss\n0,2\n1,1\n2,\n")
    table = tabulate_runs("mine", target=1.5, columns=["last", "rounds"])
    assert cells(table)[1] == ["mine", "1", "1.000", "n/a"]


def test_a_round_without_examples_has_no_score(write_run):
    write_run("run", [0, 0])
    Path("run/metrics.csv").write_text("round_number,train/accuracy,train/num_examples\n0,0.5,8\n1,0.0,0\n")
    table = tabulate_runs("run", metrics="train/accuracy")
    assert table.rows[0]["last"] == 0.5 and "that of round 0" in table.notes[0]


def test_loading_imports_nothing_that_a_config_names(write_run):
    Path("planted.py").write_text("raise SystemExit")
    write_run("run", [0.5], algorithm={"kind": "planted:build"})
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path.cwd())
        assert load_runs("run")[0].config["algorithm"] == {"kind": "planted:build"}


def test_the_folders_of_release_0_1(shell):
    shutil.copytree(STORED, "old")
    plain, stopped = load_runs("old")
    assert (plain.status, stopped.status) == ("finished", "finished")
    assert stopped.final["round_number"] == 3  # That release restored no earlier round.
    table = tabulate_runs("old/plain", target=0.01, columns=["last", "worst", "rounds", "bytes"])
    assert cells(table)[1][2:] == ["8.72", "n/a", "0.0", "n/a", "n/a"]
    assert all("an earlier fedtypes did not record" in note for note in table.notes) and len(table.notes) == 2
    shell.ok("run", "small.toml", "--out", "new", set=["rounds=2", "seed=1"])
    assert [row["last n"] for row in tabulate_runs(["old/plain", "new"]).rows] == [2]
    Path("old/stopped/weights.safetensors").unlink()
    assert load_runs("old/stopped")[0].status == "unfinished"
    assert "Resumed" in shell.ok("run", "old/plain/config.toml", "--out", "old/plain")
    assert load_runs("old/plain")[0].metrics["bytes_down"][-1] > 8 * 650 * 4
