"""CSV files as people save them give the data of a clean one, or an error that says where and why."""

import gzip
import unicodedata
import warnings

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import ClientData

pytest.importorskip("pyarrow")

CLEAN = """\
user,body_mass,steps,city,active
007,61.5,1200,Zürich,true
7,-0.25,30,Orléans,false
Zoë,1070.125,4,Zürich,true
007,62.0,-5,Malmö,false
"""
EXPECTED = {
    "007": [(61.5, 1200, "Zürich", True), (62.0, -5, "Malmö", False)],
    "7": [(-0.25, 30, "Orléans", False)],
    "Zoë": [(1070.125, 4, "Zürich", True)],
}
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def quoted(text, separator=","):
    return "".join(separator.join(f'"{c}"' for c in line.split(",")) + "\n" for line in text.splitlines())


SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "quoted decimal commas": quoted(CLEAN).replace(".", ","),
    "thousands points": GERMAN.replace("1070", "1.070").replace("1200", "1.200"),
    "thousands spaces": GERMAN.replace("1070", "1\u00a0070").replace("1200", "1\u202f200"),
    "thousands commas": CLEAN.replace("1070.125", '"1,070.125"').replace("1200", '"1,200"'),
    "minus signs": CLEAN.replace("-", "−"),
    "plus signs": CLEAN.replace(",30", ",+30"),
    "exponents": CLEAN.replace("61.5", "6.15E+01"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "separate accents": CLEAN.replace("ü", unicodedata.normalize("NFD", "ü"), 1),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n"),
    "rows of spaces and separators": CLEAN + "  \n,,,,\n,,\n",
    "title": "Steps by user, March\n\n" + CLEAN,
    "padded title": "Schritte;;;;\n;;;;\n" + GERMAN,
    "details above": 'user,all\nexported,2024\n"Two\nlines"\n' + CLEAN,
    "separator line": "sep=;\n" + GERMAN,
    "header in capitals": HEADER.upper() + "\n" + BODY,
    "header in words": CLEAN.replace("body_mass", "Body Mass "),
    "spaces": CLEAN.replace(",", " , "),
    "all quoted": quoted(CLEAN),
    "spaces and quotes": quoted(CLEAN, ", ").replace("\n", " \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators in rows only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "booleans in capitals": CLEAN.replace("true", "TRUE").replace("false", "False"),
    "gzipped": gzip.compress(CLEAN.encode()),
    "all at once": ("Bericht\n\n" + GERMAN.replace("user", "USER")).replace("\n", "\r\n").encode("cp1252"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, client_column="user", **options):
        path = tmp_path / "data.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ClientData.from_csv(path, client_column=client_column, **options)

    return read


def rows_by_client(data):
    return {
        client: [tuple(row.values()) for row in data.create_dataset_for_client(client)]
        for client in data.client_ids
    }


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_data(read, form):
    data = read(SAVED[form])
    assert rows_by_client(data) == EXPECTED
    assert data.element_type == ft.parse_type("<body_mass=float32,steps=int32,city=str,active=bool>")


@pytest.mark.parametrize("form", ["title", "padded title", "separator line", "tabs", "details above"])
def test_the_header_is_found_without_any_names(read, form):
    arrays = read(SAVED[form].replace("Zoë", "8"), None).to_arrays()
    assert arrays["steps"].tolist() == [1200, 30, 4, -5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,a\nx,1\n\ny,\n", r"row 4, column 'a': the value is missing"),
        ("user,a\nx,1\n  \ny,\n ", r"row 4, column 'a': the value is missing"),
        ("Title\n\nuser,a\nx,1\ny,n/a\n", r"row 5, column 'a': the value is missing"),
        ("user,a\nz,1\nz,\na,\n", r"row 3, column 'a'"),
        ("user,a\nx,1\n,2\n", r"row 3, column 'user': the client id is missing"),
        ("user,a\nx,1\ny,about 2\n", r"row 3, column 'a': 'about 2' is not a number"),
        ("user,a\nx,1\ny,#DIV/0!\n", r"row 3, column 'a': '#DIV/0!' is not a number"),
        ("user,a\nx,1\ny,0x10\n", r"row 3, column 'a': '0x10' is not a number"),
        ("user,a\nx,1\ny,inf\n", r"row 3, column 'a': .*infinite"),
        ("user,a\nx,1\ny,1e60\n", r"row 3, column 'a': .* not a finite float32"),
        ("user;a\nx;1\ny;1.234\n", r"row 3, column 'a': '1.234' is ambiguous"),
        ("user\ta\nx\t1,234\n", r"row 2, column 'a': '1,234' is ambiguous"),
        ('user,a\nx,"1,234"\n', r"row 2, column 'a': '1,234' is ambiguous"),
        ("user;a\nx;1,5\nx;2,5\ny;2.5\n", r"row 4, column 'a': '2.5' is not a number"),
        ("user,a,b\nx,1,2\ny,1\n", r"row 3, column 'b': expected 3 cells, found 2"),
        ("user,a\nx,1\ny,1,5\nz,2\n", r"row 3, column 3: expected 2 cells, found 3"),
        ('user,a\nx,"one\ny,two\n', r"row 2: a quoted cell does not end"),
        ('user,a\nx,"one\ny,two\nz,"three\n', r"row 2: a quoted cell does not end"),
        ('user,a,b\nx,"two\nlines",1\ny,b,\n', r"row 3, column 'b': the value is missing"),
        ("user,a\nx,1\ny,2\nTotal,3\n", r"row 4, column 'user': 'Total' looks like a row of totals"),
        ("user,a\nx,one\nuser,a\ny,two\n", r"row 3, column 'user': .*header"),
        ("x,1,2\nuser,a,b\ny,3,4\n", r"row 1: this looks like data"),
        ("x,1\ny,2\n", r"row 1: this looks like data"),
        ("user,a,a\nx,1,2\n", r"columns 2 and 3 are all named 'a'"),
        (",user,a\n0,x,1\n", r"column 1 has values and no name"),
        ("usr,a\nx,1\n", r"no column 'user'.*did you mean 'usr'"),
        ("user,a\n", r"has no rows"),
        ("", r"has no header"),
        ("user,a\nx,1\0\n", r"row 2: there is a NUL"),
        (b"PK\x03\x04...", r"is a workbook"),
        ("user,a\nŤuhýk,1\n".encode("cp1250"), r"row 2: the text is neither Unicode nor Windows-1252"),
        ('user,a\nx,"one\ntwo"\n"y,1\n', r"row 3: a quoted cell does not end"),
    ],
)
def test_what_is_ambiguous_or_missing_is_an_error_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=rf"(?s)data\.csv.*{message}") as caught:
        read(content)
    assert isinstance(caught.value, ft.FedtypesError)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("user;a\nx;1.234\n", {"decimal": "."}, {"x": [(np.float32(1.234),)]}),
        ("user;a\nx;1.234\n", {"decimal": ","}, {"x": [(1234,)]}),
        ("user,a\nx,1.234\n", {}, {"x": [(np.float32(1.234),)]}),
        ("user;a\nx;1,250\n", {}, {"x": [(1.25,)]}),
        ("user\ta\nx\t0,125\n", {}, {"x": [(0.125,)]}),
        (
            "user,zip\nx,01\ny,1\n",
            {"dtypes": {"zip": str}, "categorical": np.array(["zip"])},
            {"x": [(0,)], "y": [(1,)]},
        ),
        ("user;a\nx;0,125\n", {}, {"x": [(0.125,)]}),
        ("user:a\nx:1\n", {"delimiter": ":"}, {"x": [(1,)]}),
        ("user,a\nМария,1\n".encode("cp1251"), {"encoding": "cp1251"}, {"Мария": [(1,)]}),
        ('user,a\nNA,"b, ""c""\nd"\n', {}, {"NA": [('b, "c"\nd',)]}),
        ('user,a\nx,5" disk\n', {}, {"x": [('5" disk',)]}),
        ("user,a\nx,9007199254740993\n", {}, {"x": [(9007199254740993,)]}),
        ("user,0,1\nx,5,6\n", {}, {"x": [(5, 6)]}),
        ("user,a,A\nx,5,6\n", {"columns": ["A"]}, {"x": [(6,)]}),
        (",user,a\n0,x,1\n", {"columns": ["a"]}, {"x": [(1,)]}),
        ("user,a,notes\nx,1,\n", {"columns": ["a"]}, {"x": [(1,)]}),
        ("user,zip\nx,01234\n", {"dtypes": {"zip": str}}, {"x": [("01234",)]}),
        ("user,a\nx,NA\ny,EU\n", {}, {"x": [("NA",)], "y": [("EU",)]}),
    ],
)
def test_unusual_files_are_read_as_meant(read, content, options, expected):
    assert rows_by_client(read(content, **options)) == expected


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("user,a\nPlzeň,1\n".encode("cp1250"), "Plzeò"),
        ("user,a\nМария,1\n".encode("cp1251"), "Ìàðèÿ"),
        ("user,a\nZoë,1\n".encode() + "Zoë,2\n".encode("cp1252"), "ZoÃ"),
    ],
)
def test_windows_1252_is_a_guess_that_the_user_is_shown(read, content, shown):
    with pytest.warns(UserWarning, match=f"read as Windows-1252. If '{shown}.*encoding="):
        read(content)
    with warnings.catch_warnings(action="error"):
        read(content, encoding="cp1252")


def test_rows_of_uneven_length_keep_their_order_in_a_long_file(read):
    rows = (f"x,{i},{'.' * 200}{',' * (i % 3 == 0)}\n" + " \n" * (i % 1000 == 0) for i in range(25_000))
    assert read("user,a,b\n" + "".join(rows)).to_arrays()["a"].tolist() == list(range(25_000))


def test_what_shows_only_late_in_a_file_counts(read):
    early = "user;a;b\n" + "x;1;2\n" * 3000
    assert read(early + "y;0,5;2\n").to_arrays()["a"][-1] == 0.5
    with pytest.raises(ValueError, match="row 3002, column 'b': 'two' is not a number"):
        read(early + "y;1;two\n")


def test_names_that_the_user_gives_keep_their_spelling(read):
    assert list(read("USER,AGE,Size\nx,1,2\n", dtypes={"Age": np.int8}).to_arrays()) == ["Age", "size"]


@pytest.mark.parametrize("reader", ["from_csv", "from_parquet", "from_npz", "from_leaf", "from_play"])
def test_a_missing_file_is_named(tmp_path, reader):
    with pytest.raises(
        ft.FedtypesError, match=r"cannot read .*nowhere: .*(No such file|not found|cannot find)"
    ):
        getattr(ClientData, reader)(tmp_path / "nowhere")


@pytest.mark.parametrize("last_row", ["c,plain\n", 'c, "plain"\n', "c,plain\n  \n"])
def test_line_breaks_in_cells_are_kept_and_rows_count_as_in_a_spreadsheet(tmp_path, last_row):
    path = tmp_path / "notes.csv"
    text = f'user,note\na,"one\n,\n""two"""\n\nb,"x,\ny"\n{last_row}'
    path.write_text(text)
    notes = ClientData.from_csv(path, "user").to_arrays()["note"]
    assert notes.tolist() == ['one\n,\n"two"', "x,\ny", "plain"]
    path.write_text(text.replace("c,", ","))
    with pytest.raises(ValueError, match="row 5, column 'user'"):
        ClientData.from_csv(path, "user")


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize(
    "content",
    [
        BODY,
        "\n" + BODY.replace("\n", ",\r\n\r\n"),
        GERMAN.split("\n", 1)[1].encode("cp1252"),
        quoted(BODY, "\t").encode("utf-16"),
        SAVED["header in capitals"],
        SAVED["padded title"],
    ],
)
def test_a_file_without_a_header_takes_names(read, content):
    assert rows_by_client(read(content, names=HEADER.split(","))) == EXPECTED


@pytest.mark.parametrize(
    ("content", "names", "message"),
    [
        ("63,?,1\n67,3,0\n", None, r"row 1: this looks like data.*`names="),
        ("63,,1\n67,3,NA\n", None, "row 1: this looks like data"),
        ("x,63,1\ny,null,0\n", None, "row 1: this looks like data"),
        ("1;2;3\n", ["a", "b"], "row 1, column 3: expected 2 cells, found 3"),
        ("1,2\n", ["a", "b", "c"], "row 1, column 'c': expected 3 cells, found 2"),
        ("x,y\n1,2\n", ["a", "b"], "row 1, column 'a': 'x' is not a number"),
        ("\nTrial,,\nx,1,2\n", ["a", "b", "c"], "row 2: 'Trial' stands alone, like a title"),
        ("1,2\n", ["a", "a"], "each once"),
    ],
)
def test_no_row_of_data_passes_for_a_header_nor_the_reverse(read, content, names, message):
    with pytest.raises(ft.FedtypesError, match=f"(?s){message}"):
        read(content, None, names=names, missing=0)


@pytest.mark.parametrize(
    "content",
    [
        'user a b\nx 1 "p  q"\n y 2 r\n',
        'user a b \nx 1 "p  q" \n y 2 r\n',
        '  user  a  b\n  x     1  "p  q"\n\n  y     2  r  \n',
    ],
)
def test_stray_spaces_between_spaces_shift_no_cell(read, content):
    assert rows_by_client(read(content, delimiter=" ")) == {"x": [(1, "p  q")], "y": [(2, "r")]}


@pytest.mark.parametrize("content", ["user a b\nx  2\n", "user a b \nx  2 \n", 'user a b\n"x"  "2"\n'])
def test_two_spaces_in_a_regular_file_are_a_missing_cell(read, content):
    assert rows_by_client(read(content, delimiter=" ", missing=0)) == {"x": [(0, 2)]}


def test_a_leading_space_does_not_make_up_for_a_missing_cell(read):
    with pytest.raises(ft.FedtypesError, match="row 3, column 'b': expected 3 cells, found 2"):
        read("user a b\nx 1 2 \n 3 4\n", delimiter=" ", missing="drop")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rows", ["Chan,5,0\nLee,9,0\nSum,2,0", "Chan,5,1\nSum,14,0", "Sum,1,1\nSum,1,1"])
def test_a_client_may_be_called_sum(read, rows):
    assert read(f"user,a,b\n{rows}\n").client_ids[-1] == "Sum"


@pytest.mark.parametrize(
    "rows", ["x;1,5;1\ny;2,25;0\nSum;3,8;0,5", "x;1.000,5;1\ny;NA;0\nSUM;1.000,5;", "x;1;1\ny;2;1\nSum;3;2"]
)
def test_a_row_of_sums_is_refused(read, rows):
    with pytest.raises(ft.FedtypesError, match=r"row 4, column 'user': .* row of totals"):
        read(f"user;a;b\n{rows}\n", missing=0)


@pytest.mark.parametrize("row", ["Total,2,2", "Sum,2,"])
def test_a_row_that_only_looks_like_totals_is_read_with_a_warning(read, row):
    with pytest.warns(ft.FedtypesWarning, match="row 4.* holds no sums"):
        assert len(read(f"user,a,b\nx,5,5\ny,9,9\n{row}\n", missing=0).client_ids) == 3


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        (["1700000000123456789", "5.0"], "int64", [1700000000123456789, 5]),
        (["-9007199254740993.00", "1e3", "NA"], "int64", [-9007199254740993, 1000, 0]),
        (["1700000000123456789", "NA", "5.0"], "int64", [1700000000123456789, 0, 5]),
        (["18446744073709551615", "1"], "uint64", [2**64 - 1, 1]),
        (["1700000000123456789.5", "1"], "int64", None),
        (["9223372036854775808", "1"], "int64", None),
        (["1e999999999", "1"], "int64", None),
    ],
)
def test_declared_integers_keep_every_digit(read, cells, dtype, expected):
    content = "user,n\n" + "".join(f"x,{cell}\n" for cell in cells)
    if expected is None:
        with pytest.raises(ft.FedtypesError, match="row 2, column 'n'"):
            read(content, dtypes={"n": dtype})
    else:
        assert read(content, dtypes={"n": dtype}, missing=0).to_arrays()["n"].tolist() == expected
