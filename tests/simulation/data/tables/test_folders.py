"""A folder of files gives the table that one file with all their rows would."""

import gzip

import pytest

import fedtypes as ft
from fedtypes.simulation import ClientData

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pytestmark = pytest.mark.filterwarnings("error::fedtypes.FedtypesWarning")

NORTH = "dose,outcome\n0.5,well\n2,well\n"


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            if isinstance(content, dict):
                pq.write_table(pa.table(content), tmp_path / name)
            else:
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path

    return folder


@pytest.mark.parametrize(
    ("name", "south"),
    [
        ("south.csv", "dose,outcome\n1.250,ill\n"),
        ("south.CSV", "Visits in the south\n\nOUTCOME;Dose\n\nill;1,250\n"),
        ("south.tsv", "dose\toutcome\r\n1.25\till\r\n".encode("utf-16")),
        ("south.csv.gz", gzip.compress(b"dose,outcome\n1.25,ill\n")),
    ],
)
def test_each_file_is_a_client_however_it_was_saved(folder, name, south):
    others = {"README.txt": "Two sites", "._north.csv": b"\0\5", "~$north.csv": b"\0"}
    data = ClientData.from_csv(folder({"north.csv": NORTH, name: south} | others), label="outcome")
    assert (data.client_ids, data.client_sizes.tolist()) == (["north", "south"], [2, 1])
    assert [x.tolist() for x in data.to_arrays().values()] == [[[0.5], [2], [1.25]], [1, 1, 0]]


def test_a_column_of_ids_takes_the_place_of_the_files_names(folder):
    path = folder({"0.data": "b,1700000000123456789\na,2\n", "1.data": "b;3,0\n"})
    data = ClientData.from_csv(path, "user", names=["user", "n"], dtypes={"n": "int64"})
    assert (data.client_ids, data.to_arrays()["n"].tolist()) == (["a", "b"], [2, 1700000000123456789, 3])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"south.csv": "dose,outcome\n1,ill\n\nmuch,ill\n"}, r"south\.csv, row 4, column 'dose': 'much'"),
        ({"south.csv": "dose,outcome\n,ill\n"}, r"south\.csv, row 2, column 'dose': the value is missing"),
        ({"south.csv": "doze,outcome\n1,ill\n"}, r"south\.csv has no column 'dose', which other files have"),
        ({"south.csv": ""}, r"south\.csv has no header"),
        ({"north.tsv": NORTH}, "2 files named 'north'"),
    ],
)
def test_an_error_names_the_file(folder, files, message):
    with pytest.raises(ft.FedtypesError, match=message):
        ClientData.from_csv(folder({"north.csv": NORTH} | files), label="outcome")


def test_a_file_without_rows_is_reported(folder):
    with pytest.warns(ft.FedtypesWarning, match=r"east\.csv has no rows"):
        data = ClientData.from_csv(folder({"north.csv": NORTH, "east.csv": "dose;outcome\n"}))
    assert data.client_ids == ["north"]


@pytest.mark.parametrize("reader", [ClientData.from_csv, ClientData.from_parquet, ClientData.from_leaf])
def test_an_empty_folder_is_refused(tmp_path, reader):
    with pytest.raises(ft.FedtypesError, match=r"has no \w+ files"):
        reader(tmp_path)


def test_parquet_files_may_differ_in_order_case_and_type(folder):
    files = {"0.parquet": {"user": [7], "size": [1]}, "1.parquet": {"Size": [2.5], "user": ["b"]}}
    data = ClientData.from_parquet(folder(files), "user")
    assert (data.client_ids, data.to_arrays()["size"].tolist()) == (["7", "b"], [1, 2.5])
    assert ClientData.from_parquet(folder({})).client_ids == ["0"]


def test_a_column_that_the_first_parquet_file_lacks_is_not_dropped(folder):
    path = folder({"0.parquet": {"size": [1.0]}, "1.parquet": {"size": [2.0], "age": [5.0]}})
    with pytest.raises(ft.FedtypesError, match=r"0\.parquet has no column 'age'"):
        ClientData.from_parquet(path)
    with pytest.warns(ft.FedtypesWarning, match=r"0\.parquet has no column 'age'.* count as missing"):
        assert ClientData.from_parquet(path, missing=-1).to_arrays()["age"].tolist() == [-1, 5]
    assert ClientData.from_parquet(path, columns=["size"]).to_arrays()["size"].tolist() == [1, 2]
