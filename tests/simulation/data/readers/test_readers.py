"""NPZ files, LEAF's JSON and plays."""

import json

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import ClientData

PLAY = """\
First Citizen:
Hear me, for this I say:
we eat.

ROMÉO:
Speak.

Ghost:

First Citizen:
No.
"""


def text_of(tokens):
    return "".join(chr(token) for token in np.ravel(tokens) if token)


def speeches(data):
    """What each speaker says, put together from the first input and all targets."""
    rows = {name: list(data.create_dataset_for_client(name)) for name in data.client_ids}
    return {name: text_of(r[0]["x"][0]) + text_of([row["y"] for row in r]) for name, r in rows.items()}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "data"


@pytest.mark.parametrize("length", [1, 6, 80])
@pytest.mark.parametrize(
    "content",
    [
        PLAY.encode(),
        PLAY.replace("\n", " \r\n").encode("cp1252"),
        PLAY.replace(" ", "\u00a0").encode("utf-16"),
        PLAY.replace("\n\nROMÉO:\n", "\nROMÉO: ").strip().encode(),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
def test_a_play_is_split_by_speaker_and_loses_no_character(file, content, length):
    file.write_bytes(content)
    data = ClientData.from_play(file, length)
    assert speeches(data) == {
        "First Citizen": "Hear me, for this I say:\nwe eat.\nNo.\n",
        "ROMÉO": "Speak.\n",
    }
    assert data.element_type == ft.parse_type(f"<x=int32[{length}],y=int32[{length}]>")


def test_a_plays_targets_are_the_next_tokens_and_padding_is_zero(file):
    file.write_text("A:\nabcab\n")
    data = ClientData.from_play(file, 3, vocabulary="abc\n")
    assert {k: v.tolist() for k, v in data.to_arrays().items()} == {
        "x": [[1, 2, 3], [1, 2, 0]],
        "y": [[2, 3, 1], [2, 4, 0]],
    }
    with pytest.raises(ValueError, match="vocabulary lacks: 'c'"):
        ClientData.from_play(file, vocabulary="ab\n")


def test_a_speakers_last_lines_can_be_held_out(file):
    file.write_text("A:\none\ntwo\nsix\nten\n")
    _, test = ClientData.from_play(file, 4).train_test_split(0.25, shuffle=False)
    assert speeches(test) == {"A": "ten\n"}


def test_text_that_nobody_speaks_is_reported(file):
    file.write_text("A Comedy\n\nA:\nHello\n")
    with pytest.warns(UserWarning, match="before the first speech"):
        assert speeches(ClientData.from_play(file)) == {"A": "Hello\n"}
    file.write_text("Just prose.\n")
    with pytest.raises(ValueError, match="no speeches"):
        ClientData.from_play(file)


def leaf(**users):
    data = {name: {"x": x, "y": y} for name, (x, y) in users.items()}
    return {"users": list(users), "num_samples": [len(y) for _, y in users.values()], "user_data": data}


def test_leaf_images_come_from_all_files_of_a_folder(tmp_path):
    (tmp_path / "0.json").write_text(json.dumps(leaf(b=([[1, 1], [0, 1]], [3, 61]), none=([], []))))
    (tmp_path / "1.json").write_text(json.dumps(leaf(a=([[0.5, 1]], [7]), b=([[0, 0]], [0]))))
    data = ClientData.from_leaf(tmp_path)
    assert (data.client_ids, data.client_sizes.tolist()) == (["a", "b", "none"], [1, 3, 0])
    assert data.element_type == ft.parse_type("<x=float32[2],y=int32>")
    assert data.to_arrays()["x"].tolist() == [[0.5, 1], [1, 1], [0, 1], [0, 0]]
    assert data.to_arrays()["y"].tolist() == [7, 3, 61, 0]


def test_leaf_text_becomes_tokens(file):
    file.write_text(json.dumps(leaf(KING=(["to b", "o be"], ["e", " "]))))
    arrays = ClientData.from_leaf(file).to_arrays()
    assert (text_of(arrays["x"][1]), arrays["y"].tolist()) == ("o be", [ord("e"), ord(" ")])
    assert ClientData.from_leaf(file, vocabulary=" beto").to_arrays()["x"][0].tolist() == [4, 5, 1, 2]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ('{"users": [}', "row 1, column 12: not JSON"),
        ([1], "not in LEAF's format"),
        (leaf(), "no examples"),
        (leaf(a=([1], [1])) | {"users": ["a", "b"]}, "user 'b': it is in only one"),
        (leaf(a=([1], [1])) | {"num_samples": [2]}, "user 'a': `num_samples` is 2"),
        (leaf(a=([1, 2], [1])), "user 'a': expected the lists"),
        (leaf(a=([[1], [1, 2]], [1, 1])), "user 'a', field 'x': the examples differ"),
        (leaf(a=([[1]], [1]), b=([[1, 2]], [1])), r"user 'b', field 'x': expected numbers of shape \[1\]"),
        (leaf(a=([[1], [None]], [1, 1])), "user 'a', field 'x', row 1"),
        (leaf(a=([1, 2], [1, "n/a"])), "user 'a', field 'y', row 1"),
        (leaf(a=([1, np.nan], [1, 1])), "user 'a', field 'x', row 1"),
        (
            '{"users": ["a"], "user_data": {"a": {"x": [1], "y": [1]}, "a": {"x": [2], "y": [2]}}}',
            "'a' twice",
        ),
    ],
)
def test_a_faulty_leaf_file_is_refused(file, document, message):
    file.write_text(document if isinstance(document, str) else json.dumps(document))
    with pytest.raises(ft.FedtypesError, match=message):
        ClientData.from_leaf(file)


def test_npz_arrays_are_grouped_or_chosen(tmp_path):
    path = tmp_path / "data.npz"
    np.savez_compressed(path, who=["b", "a", "b"], x_train=np.arange(3, dtype=">i4"), x_test=[9])
    data = ClientData.from_npz(path, "who", fields={"x": "x_train"})
    assert (data.client_ids, data.to_arrays()["x"].tolist()) == (["a", "b"], [1, 0, 2])
    assert data.element_type == ft.parse_type("<x=int32>")
    with pytest.raises(ValueError, match=r"(?s)one length.*fields="):
        ClientData.from_npz(path)
    with pytest.raises(ValueError, match="did you mean 'who'"):
        ClientData.from_npz(path, "whom")


def test_an_npz_file_is_never_unpickled_and_may_be_damaged(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, x=np.array([{}, {}]))
    with pytest.raises(ft.FedtypesError, match="pickle"):
        ClientData.from_npz(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ft.FedtypesError, match="cannot read"):
        ClientData.from_npz(path)


@pytest.mark.parametrize(
    ("labels", "asked", "dtype"),
    [
        ([2.0, 0.0], None, np.float32),
        ([2, 0], None, np.int32),
        ([950.0, 1200.0], "int32", np.int32),
        ([2, 0], "float32", np.float32),
    ],
)
def test_leaf_classes_may_be_written_as_floats(file, labels, asked, dtype):
    file.write_text(json.dumps(leaf(a=([1], labels[:1]), b=([2], labels[1:]))))
    y = ClientData.from_leaf(file, label_dtype=asked).to_arrays()["y"]
    assert (y.dtype, y.tolist()) == (dtype, labels)


def test_leaf_labels_are_never_rounded(file):
    file.write_text(json.dumps(leaf(a=([1], [0.5]))))
    with pytest.raises(ft.FedtypesError, match="int32 does not hold"):
        ClientData.from_leaf(file, label_dtype="int32")
