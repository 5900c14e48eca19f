"""Features, labels, vocabularies, scaling and missing values, in each kind of table."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fedtypes as ft
from fedtypes.simulation import ClientData, TableSchema

pa = pytest.importorskip("pyarrow")
pd = pytest.importorskip("pandas")

TABLE = {
    "user": ["a", "a", "a", "b", "b", "b"],
    "age": [10, 20, 90, 30, 40, 70],
    "mass": [1.5, 2.5, 3.5, 4.5, 5.5, 6.5],
    "city": ["Rome", "Oslo", "Bern", "Oslo", "Rome", "Oslo"],
    "kind": ["yes", "no", "no", "yes", "no", "yes"],
}
FITTED = {"categorical": ["city"], "scaling": "standard", "missing": "mean"}
GAPS = {**TABLE, "age": [10, None, 90, 30, 40, 70], "city": ["Rome", "Oslo", "Bern", "Oslo", None, "Oslo"]}


@pytest.fixture(params=["csv", "parquet", "pandas", "arrow"])
def read(request, tmp_path):
    def read(columns, client_column="user", **options):
        frame, path = pd.DataFrame(columns), tmp_path / "table"
        if request.param == "csv":
            frame.to_csv(path, index=False)
            return ClientData.from_csv(path, client_column, **options)
        if request.param == "parquet":
            frame.to_parquet(path)
            return ClientData.from_parquet(path, client_column, **options)
        table = frame if request.param == "pandas" else pa.table(columns)
        return ClientData.from_dataframe(table, client_column, **options)

    return read


def test_rows_are_structs_of_the_columns(read):
    data = read(TABLE, dtypes={"age": np.uint8}, categorical=["kind"])
    assert data.element_type == ft.parse_type("<age=uint8,mass=float32,city=str,kind=int32>")
    assert next(iter(data.create_dataset_for_client("b"))) == {
        "age": 30,
        "mass": 4.5,
        "city": "Oslo",
        "kind": 1,
    }


def test_features_are_a_vector_with_categories_one_hot(read):
    data = read(TABLE, features=["mass", "city", "age"], label="kind", categorical=["city"])
    arrays = data.to_arrays()
    assert data.element_type == ft.parse_type("<x=float32[5],y=int32>")
    assert arrays["x"][:3].tolist() == [[1.5, 0, 0, 1, 10], [2.5, 0, 1, 0, 20], [3.5, 1, 0, 0, 90]]
    assert arrays["y"].tolist() == [1, 0, 0, 1, 0, 1]
    assert data.schema.num_classes == 2


def test_a_label_alone_makes_all_else_features(read):
    data = read(TABLE, label="mass", categorical=["city", "kind"], dtypes={"age": np.float64})
    assert data.element_type == ft.parse_type("<x=float64[6],y=float32>")
    assert data.schema.num_classes is None


def test_features_alone_give_only_x(read):
    assert read(TABLE, features=["age"]).element_type == ft.parse_type("<x=float32[1]>")


def test_a_text_feature_must_be_declared_categorical(read):
    with pytest.raises(ValueError, match=r"(?s)column 'city': 'Rome' is not a number.*`categorical`"):
        read(TABLE, label="kind")


def test_supplied_vocabularies_and_scaling_are_used(read):
    options = {
        "categorical": {"kind": ["yes", "maybe", "no"]},
        "scaling": {"age": (10, 20), "mass": "minmax"},
    }
    arrays = read(TABLE, features=["age", "mass"], label="kind", **options).to_arrays()
    assert_allclose(arrays["x"].T, [[0, 0.5, 4, 1, 1.5, 3], [0, 0.2, 0.4, 0.6, 0.8, 1]])
    assert arrays["y"].tolist() == [0, 2, 2, 0, 2, 0]


def test_numbers_as_categories_are_in_numeric_order(read):
    data = read({"user": [1, 1, 2], "a": [10, 9, 100]}, categorical=["a"])
    assert (data.client_ids, data.schema["a"].vocabulary) == (["1", "2"], ("9", "10", "100"))


@pytest.mark.parametrize("typo", ["Yes", "yes.", "ｙｅｓ"])
def test_categories_that_look_alike_are_reported(read, typo):
    with pytest.warns(UserWarning, match="column 'kind': .* count as two categories"):
        read(TABLE | {"kind": [typo, *TABLE["kind"][1:]]}, features=["age"], label="kind")


def test_a_constant_column_scales_to_zero(read):
    data = read({"user": ["a"] * 3, "a": [0.1] * 3}, scaling="standard")
    assert data.to_arrays()["a"].tolist() == [0, 0, 0]


def test_a_split_fits_on_its_training_part_alone(read):
    data = read(GAPS | {"city": TABLE["city"]}, features=["age", "city"], label="kind", **FITTED)
    with pytest.warns(UserWarning, match="'Bern' is not in the vocabulary"):
        train, test = data.train_test_split(1 / 3, shuffle=False)
    known = np.array([10, 30, 40])
    assert train.schema == test.schema
    assert train.schema["city"].vocabulary == ("Oslo", "Rome")
    assert_allclose(train.to_arrays()["x"][1], [0, 1, 0], atol=1e-6)
    scaled = (np.array([90, 70]) - known.mean()) / known.std()
    assert_allclose(test.to_arrays()["x"], [[scaled[0], 0, 0], [scaled[1], 1, 0]], rtol=1e-6)


def test_held_out_clients_do_not_reach_the_scaling(read):
    train, _ = read(TABLE, features=["age"], scaling="minmax").train_test_client_split(1)
    assert train.schema["age"].center == {"a": 10, "b": 30}[train.client_ids[0]]


def test_a_saved_schema_encodes_other_rows_alike(read):
    train = read(GAPS, label="kind", **FITTED)
    schema = TableSchema.from_json(train.schema.to_json())
    other = read({name: GAPS[name][1:3] for name in reversed(GAPS)}, schema=schema)
    assert schema == train.schema
    assert_array_equal(other.to_arrays()["x"], train.to_arrays()["x"][1:3])
    assert other.train_test_split(0.5)[0].schema == schema
    with pytest.raises(ValueError, match="column 'kind': 'perhaps' is not in the vocabulary"):
        read(TABLE | {"kind": ["perhaps"] * 6}, schema=schema)
    with pytest.raises(ValueError, match="another label"):
        read(TABLE, schema=schema, label="age")


def test_the_first_version_of_the_schema_format_opens(read):
    stored = """{"format": "fedtypes table schema", "version": 1, "features": ["age"], "label": "kind",
    "drop_missing": false, "columns": [
    {"name": "age", "dtype": "float32", "vocabulary": null, "fill": 50.0, "center": 10.0, "scale": 20.0},
    {"name": "kind", "dtype": "int32", "vocabulary": ["yes", "no"], "fill": null, "center": 0.0,
    "scale": 1.0}]}"""
    arrays = read(GAPS, schema=TableSchema.from_json(stored)).to_arrays()
    assert (arrays["x"][:3, 0].tolist(), arrays["y"][:3].tolist()) == ([0, 2, 4], [0, 1, 1])
    for damaged in (
        stored[:-9],
        stored.replace('"version": 1', '"version": 2'),
        stored.replace("20.0", "0"),
        "3",
    ):
        with pytest.raises(ft.FedtypesError, match="cannot read this table schema"):
            TableSchema.from_json(damaged)


@pytest.mark.parametrize(("policy", "filled"), [("mean", 48), ("median", 40), (-1, -1)])
def test_missing_values_are_filled(read, policy, filled):
    arrays = read(GAPS, missing=policy, categorical=["city"]).to_arrays()
    assert arrays["age"].tolist() == [10, filled, 90, 30, 40, 70]
    assert arrays["city"].tolist() == [2, 1, 0, 1, 3, 1]


@pytest.mark.parametrize("categorical", [[], ["age"]])
def test_nothing_is_fitted_to_an_empty_column(read, categorical):
    with pytest.raises(ValueError, match="column 'age': the training rows have no values"):
        read(TABLE | {"age": [np.nan] * 6}, missing="mean", categorical=categorical)


def test_a_missing_label_is_never_filled(read):
    with pytest.raises(ValueError, match="column 'age': the value is missing"):
        read(GAPS, features=["mass"], label="age", missing="mean")


def test_dropped_rows_are_reported_at_the_users_line(read):
    columns = GAPS | {"user": ["a", "gone", "a", "b", "b", None]}
    with pytest.warns(UserWarning, match="column 'age': .* dropped 3 of 6 rows") as caught:
        data = read(columns, missing="drop")
    assert caught[0].filename == __file__
    assert (data.client_ids, data.to_arrays()["mass"].tolist()) == (["a", "b"], [1.5, 3.5, 4.5])


@pytest.mark.parametrize(("name", "dtype"), [("mass", np.int32), ("age", bool), ("big", np.int8)])
def test_a_value_that_its_dtype_cannot_hold_is_refused(read, name, dtype):
    with pytest.raises(ValueError, match=rf"column '{name}': .* is not a finite {np.dtype(dtype)}"):
        read(TABLE | {"big": [128] * 6}, dtypes={name: dtype})


def test_typed_tables_have_vectors_categories_and_an_index():
    frame = pd.DataFrame({"user": pd.Categorical(["b", "a", "b"]), "v": [[1, 2], [3, 4], [5, 6]]}, [4, 2, 9])
    assert ClientData.from_dataframe(frame, "user").to_arrays()["v"].tolist() == [[3, 4], [1, 2], [5, 6]]
    assert ClientData.from_dataframe(frame.set_index("user"), "user", features="v").client_ids == ["a", "b"]
    with pytest.raises(ValueError, match="row 1, column 'v': the list"):
        ClientData.from_dataframe({"v": [[1, 2], [3]]})
    with pytest.raises(ValueError, match="row 1, column 'user': the client id is missing"):
        ClientData.from_dataframe(pd.DataFrame({"user": [1, np.nan], "v": [1, 2]}), "user")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lable": "kind"}, "did you mean 'label'"),
        ({"label": "knd"}, "did you mean 'kind'"),
        ({"label": ["kind"]}, "name of one column"),
        ({"label": "age", "features": ["age"]}, "also among"),
        ({"label": "age", "features": ["AGE"]}, "chosen twice"),
        ({"label": "age", "columns": ["mass"]}, "either"),
        ({"features": ["age"], "dtypes": {"age": str}}, "'age' is text"),
        ({"features": []}, "must name some"),
        ({"features": [1]}, "list of column names"),
        ({"missing": "skip"}, "cannot be 'skip'"),
        ({"missing": np.inf}, "finite number"),
        ({"scaling": "standrd"}, "did you mean 'standard'"),
        ({"scaling": {"age": (0, 0)}}, r"`scale` must be a number in \(0, inf\)"),
        ({"scaling": {"age": "minmax"}, "dtypes": {"age": int}}, "cannot be scaled"),
        ({"scaling": {"age": "minmax"}, "categorical": ["age"]}, "cannot be scaled"),
        ({"dtypes": {"age": "number"}}, "kind of number"),
        ({"dtypes": np.float32}, "dict by column"),
        ({"categorical": {"city": ["a", "a"]}}, "twice"),
        ({"categorical": {"city": []}}, "vocabulary of 'city'"),
        ({"schema": "schema.json"}, "must be a TableSchema"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        ClientData.from_dataframe(TABLE, "user", **options)


def test_ids_in_the_names_of_parquet_folders_stay_text(tmp_path):
    pd.DataFrame({"user": ["007", "7", "7"], "a": [1, 2, 3]}).to_parquet(tmp_path, partition_cols=["user"])
    data = ClientData.from_parquet(tmp_path, "user")
    assert (data.client_ids, data.to_arrays()["a"].tolist()) == (["007", "7"], [1, 2, 3])


def test_a_file_that_is_not_parquet_is_named(tmp_path):
    (tmp_path / "table").write_text("user,a\nx,1\n")
    with pytest.raises(ft.FedtypesError, match=r"cannot read .*table"):
        ClientData.from_parquet(tmp_path / "table")


def test_only_tables_need_the_extra():
    script = """
import sys
sys.modules["pyarrow"] = None
from fedtypes.simulation import ClientData, load_digits
print(ClientData.from_arrays(load_digits()[0]).client_sizes, "numba" in sys.modules)
ClientData.from_csv("data.csv")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[1438] False\n"
    assert 'pip install "fedtypes[data]"' in result.stderr


def with_texts(column, texts):
    return {"user": ["a"] * len(texts), "age": range(len(texts)), "kind": ["k"] * len(texts), column: texts}


@pytest.mark.parametrize("column", ["user", "kind"])
@pytest.mark.parametrize(
    "texts",
    [
        *(["yes", "no", mark] for mark in ("NA", "?", "null", "", " \u00a0", "N/A", "nan", " NULL")),
        ["YES", "NO", "NA"],
        ["F", "M", "NA"],
        ["DE", "US", "?"],
        ["101", "102", "None"],
    ],
)
def test_marks_among_ids_and_labels_are_missing(read, column, texts):
    with pytest.raises(ft.FedtypesError, match=f"column '{column}': the .* is missing"):
        read(with_texts(column, texts), label="kind", missing="mean")
    with pytest.warns(ft.FedtypesWarning, match="dropped 1 of 3 rows"):
        data = read(with_texts(column, texts), label="kind", missing="drop")
    assert sorted(data.to_arrays()["x"][:, 0]) == [0, 1]


@pytest.mark.parametrize(
    "texts",
    [["DE", "NA", "US"], ["APAC", "EU", "NA"], ["de", "na"], ["Mild", "None"], ["Li", "Na", "Nan", "Null"]],
)
def test_codes_and_names_are_no_marks(read, texts):
    data = read(with_texts("user", texts) | {"kind": texts}, label="kind")
    assert data.client_ids == list(data.schema["kind"].vocabulary) == texts


def test_a_mark_can_be_declared_an_id_or_a_class(read):
    columns = with_texts("user", ["?", "b"]) | {"kind": ["NA", "yes"]}
    data = read(columns, label="kind", dtypes={"user": str}, categorical={"kind": ["yes", "NA"]})
    for each in (data, read(columns, schema=data.schema, dtypes={"user": str})):
        assert (each.client_ids, each.to_arrays()["y"].tolist()) == (["?", "b"], [1, 0])


def test_blanks_make_no_second_client_or_class(read):
    texts = ["North Ward", " North Ward\t", "\u00a0North\u00a0Ward", "North\u202fWard\u200b", "South"]
    data = read(with_texts("user", texts) | {"kind": texts}, label="kind")
    assert data.client_ids == list(data.schema["kind"].vocabulary) == ["North Ward", "South"]
    assert len(data.create_dataset_for_client(texts[2])) == 4


def test_polars_categories_and_views_are_text():
    views = pa.array(["b", "a"], pa.string_view())
    categories = pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.uint32()), views)
    table = pa.table({"user": categories, "city": categories, "kind": views})
    data = ClientData.from_dataframe(table, "user", label="kind", categorical=["city"])
    assert data.client_ids == ["a", "b"]
    assert [x.tolist() for x in data.to_arrays().values()] == [[[1, 0], [0, 1]], [1, 0]]


def test_decimals_that_are_declared_integers_keep_every_digit():
    column = pa.array([1700000000123456789, 5], pa.decimal128(22, 2))
    data = ClientData.from_dataframe({"n": column}, dtypes={"n": "int64"})
    assert data.to_arrays()["n"].tolist() == [1700000000123456789, 5]
