import asyncio
import collections
import csv
import datetime
import logging
import os
import time

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.program import (
    AwaitableValueReference,
    CSVFileReleaseManager,
    CSVSaveMode,
    FilteringReleaseManager,
    GroupingReleaseManager,
    LoggingReleaseManager,
    MemoryReleaseManager,
    PeriodicReleaseManager,
    TensorBoardReleaseManager,
)
from tests.boards import read_board

run = asyncio.run


def reference(value):
    async def fetch():
        assert value is not None, "this was not to be fetched"
        return value

    return AwaitableValueReference(fetch, "int32")


def release_all(manager, keys):
    for key in keys:
        run(manager.release({"n": reference(10 * key)}, key))
    return manager


def lines(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_memory_logging_and_grouping(caplog):
    memory = MemoryReleaseManager()
    with caplog.at_level(logging.INFO):
        group = release_all(GroupingReleaseManager([memory, LoggingReleaseManager()]), [1, 2])
    assert memory.values() == {1: {"n": 10}, 2: {"n": 20}}
    assert caplog.messages == ["released 1: {'n': 10}", "released 2: {'n': 20}"]
    run(group.rewind(1, 1))
    assert list(memory.values()) == [1]


def test_filtering_never_fetches_what_it_leaves_out():
    memory, pair = MemoryReleaseManager(), collections.namedtuple("Pair", "loss secret")
    manager = FilteringReleaseManager(memory, lambda path: "secret" not in path and path != ("list", 0))
    value = {"train": pair(reference(1), reference(None)), "list": [1, 2], "secret": {"a": reference(None)}}
    run(manager.release(value, 1))
    run(manager.release({"secret": 1}, 2))
    assert memory.values() == {1: {"train": {"loss": 1}, "list": [2]}}


def test_a_period_counts_releases_and_survives_a_resume():
    memory = MemoryReleaseManager()
    release_all(PeriodicReleaseManager(memory, 3), range(1, 8))
    assert list(memory.values()) == [3, 6]
    resumed = PeriodicReleaseManager(memory, 3)
    run(resumed.rewind(5, 5))
    release_all(resumed, range(6, 11))
    assert list(memory.values()) == [3, 6, 9]


def test_a_period_of_time(monkeypatch):
    memory, now = MemoryReleaseManager(), [0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    manager = PeriodicReleaseManager(memory, datetime.timedelta(seconds=10))
    for now[0] in range(0, 30, 4):
        release_all(manager, now)
    assert list(memory.values()) == [12, 24]


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: GroupingReleaseManager([]), ValueError),
        (lambda: GroupingReleaseManager([print]), TypeError),
        (lambda: FilteringReleaseManager(MemoryReleaseManager(), None), TypeError),
        (lambda: PeriodicReleaseManager(MemoryReleaseManager(), 0), ValueError),
        (lambda: PeriodicReleaseManager(MemoryReleaseManager(), datetime.timedelta(0)), ValueError),
        (lambda: CSVFileReleaseManager(None), TypeError),
        (lambda: TensorBoardReleaseManager(""), ValueError),
    ],
)
def test_bad_arguments(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("mode", CSVSaveMode)
def test_csv_gains_columns_and_replaces_repeated_keys(tmp_path, mode):
    path = tmp_path / "new" / "metrics.csv"
    release_all(CSVFileReleaseManager(path, mode), [1, 2, 3])
    manager = CSVFileReleaseManager(path, mode)
    run(manager.release({"test": {"loss": np.float32(-0.1)}, "v": [np.arange(2), ft.Dataset.range(2)]}, 2))
    release_all(manager, [3, 4])
    run(manager.rewind(3, 3))
    assert lines(path) == [
        ["key", "n", "test/loss", "v/0", "v/1"],
        ["1", "10", "", "", ""],
        ["2", "", "-0.1", "[0, 1]", "[0, 1]"],
        ["3", "30", "", "", ""],
    ]


@pytest.mark.parametrize("torn", [b"3,3", b'3,"two\r\n'])
def test_csv_drops_a_row_that_was_cut_short(tmp_path, torn):
    path = tmp_path / "metrics.csv"
    release_all(CSVFileReleaseManager(path), [1, 2])
    path.write_bytes(path.read_bytes() + torn)
    release_all(CSVFileReleaseManager(path), [4])
    assert lines(path)[1:] == [["1", "10"], ["2", "20"], ["4", "40"]]


def test_a_file_is_replaced_once_its_reader_has_closed_it(tmp_path, monkeypatch):
    def replace_as_windows_does(source, target, replace=os.replace):
        if not reader.closed:
            raise PermissionError("Access is denied")
        replace(source, target)

    path = tmp_path / "metrics.csv"
    manager = CSVFileReleaseManager(path, CSVSaveMode.WRITE)
    if os.name != "nt":
        monkeypatch.setattr(os, "replace", replace_as_windows_does)
    with path.open("rb") as reader:
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        with pytest.raises(ft.FedtypesError, match="no other program has the file open"):
            release_all(manager, [1])
        monkeypatch.setattr(time, "sleep", lambda seconds: reader.close())
        release_all(manager, [2])
    assert lines(path)[1:] == [["2", "20"]] and list(tmp_path.iterdir()) == [path]


def test_csv_leaves_a_foreign_file_alone(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="no column 'key'"):
        CSVFileReleaseManager(path)
    assert path.read_text() == "a,b\n1,2\n"


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "007", "1/2", "1e5"])
def test_text_stays_text_in_a_spreadsheet(tmp_path, text):
    path = tmp_path / "metrics.csv"
    run(CSVFileReleaseManager(path).release({text: np.str_(text), "plain": 'é, "b"\nc'}, 1))
    release_all(CSVFileReleaseManager(path), [2])
    assert lines(path)[:2] == [["key", f"'{text}", "plain", "n"], ["1", f"'{text}", 'é, "b"\nc', ""]]


def test_tensorboard_reads_scalars_and_histograms(tmp_path):
    value = {"train": {"loss": reference(2)}, "w": np.array([0.5, 1.5, np.nan]), "ints": np.array([3, 3, 5])}
    run(TensorBoardReleaseManager(tmp_path).release({**value, "text": "left out", "none": np.zeros(0)}, 7))
    scalars, histograms = read_board(tmp_path)
    assert scalars == {"train/loss": [(7, 2)]}
    (_, floats), (step, integers) = histograms["w"][0], histograms["ints"][0]
    assert (floats.min, floats.max, floats.num) == (0.5, 1.5, 2)
    assert (step, integers.bucket, integers.bucket_limit) == (7, [2, 0, 1], [3.5, 4.5, 5.5])


def test_tensorboard_rewinds_wherever_the_file_was_cut(tmp_path):
    release_all(TensorBoardReleaseManager(tmp_path), [1, 2])
    (path,) = tmp_path.iterdir()
    at_checkpoint = path.read_bytes()
    release_all(TensorBoardReleaseManager(tmp_path / "longer"), [1, 2, 3, 4])
    tail = next((tmp_path / "longer").iterdir()).read_bytes()[len(at_checkpoint) :]
    manager = TensorBoardReleaseManager(tmp_path)
    for size in range(len(tail) + 1):
        path.write_bytes(at_checkpoint + tail[:size])
        run(manager.rewind(2, 2))
        assert path.read_bytes() == at_checkpoint
    release_all(manager, [3])
    assert len(list(tmp_path.glob("events*"))) == 2
    assert read_board(tmp_path)[0] == {"n": [(1, 10), (2, 20), (3, 30)]}
