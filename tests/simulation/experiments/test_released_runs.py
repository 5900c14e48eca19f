"""Run folders that release 0.1.0 left after two rounds go on to the rows that it wrote for four.

`NAME.toml` made the folder `NAME`, and `NAME_round_4.csv` is the `metrics.csv` of that release's own resume.
"""

import csv
import shutil
from pathlib import Path

import pytest

from fedtypes import simulation
from tests.boards import read_board
from tests.simulation.experiments.conftest import REAL_TIMES

STORED = Path(__file__).parent / "stored" / "release_0.1_continued"


def columns(path, number=float):
    def value(cell):
        try:
            return number(float(cell))
        except ValueError:
            return cell

    with Path(path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    return {name: [value(row[name]) for row in rows] for name in rows[0] if name not in REAL_TIMES}


@pytest.mark.parametrize("name", ["personal", "fed_buff", "gossip", "private"])
def test_a_released_run_goes_on_as_it_did(name, shell):
    pytest.importorskip("dp_accounting" if name == "private" else "pyarrow")
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    record = Path(name, "run.json")  # It names the data by its absolute path.
    record.write_text(record.read_text().replace("/project", Path.cwd().as_posix()))
    (run,) = simulation.load_runs(name)
    assert (run.status, run.final["round_number"]) == ("finished", 2)
    assert simulation.TableSchema.from_json(Path(name, "schema.json").read_text()).num_classes == 2

    printed = shell.ok("run", f"{name}.toml", "--out", name, set=["rounds=4"])
    assert "Resumed from the checkpoint of round 2" in printed
    found = columns(Path(name, "metrics.csv"))
    for column, expected in columns(f"{name}_round_4.csv", lambda x: pytest.approx(x, rel=1e-5)).items():
        if column != "privacy/not_covered":  # That list has grown since.
            assert found[column] == expected, column
    assert [step for step, _ in read_board(name)[0]["test/loss"]] == [0, 1, 2, 3, 4]
