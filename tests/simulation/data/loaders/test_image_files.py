"""Image folders, and Hugging Face's Parquet and Arrow folders."""

import io
import json

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import load_hugging_face, load_image_folder

Image = pytest.importorskip("PIL.Image")
pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

IMAGES = np.random.default_rng(0).integers(256, size=(6, 2, 3, 3), dtype=np.uint8)


def png(pixels, **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def write(root, files):
    """A number stands for that image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(png(IMAGES[content]) if isinstance(content, int) else content)
    return root


def check(data, images, labels):
    np.testing.assert_array_equal(data.to_arrays()["x"], IMAGES[images], strict=True)
    np.testing.assert_array_equal(data.to_arrays()["y"], np.int32(labels), strict=True)


def test_the_training_split_names_the_classes(tmp_path):
    files = {"Train/dog/b.png": 0, "Train/dog/a/z.PNG": 1, "Train/cat/c.png": 2, "val/dog/d.png": 3}
    hidden = dict.fromkeys(["Train/dog/._b.png", "Train/.cache/a.png", "Train/cat/Thumbs.db", "README"], b"?")
    train, test = load_image_folder(write(tmp_path, files | hidden))
    check(train, [2, 1, 0], [0, 1, 1])
    check(test, [3], [1])
    assert test.schema["label"].vocabulary == ("cat", "dog")
    check(load_image_folder(tmp_path / "val", schema=train.schema)[0], [3], [1])
    assert load_image_folder(tmp_path, max_examples=2)[0].client_sizes.tolist() == [2]
    with pytest.raises(ft.FedtypesError, match="'fox', which is no class of the training data"):
        load_image_folder(write(tmp_path, {"val/fox/e.png": 4}))


def test_a_class_may_be_called_train_or_by_a_number(tmp_path):
    train, test = load_image_folder(write(tmp_path, {"train/a.png": 0, "2/a.png": 1, "10/a.png": 2}))
    check(train, [2, 1, 0], [0, 1, 2])
    assert test is None


def test_images_get_one_mode_and_size(tmp_path):
    grey = IMAGES[0, ..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    write(tmp_path, {"a/1.png": png(grey.astype(np.uint16) * 257), "a/2.png": png(np.rot90(grey), exif=exif)})
    assert np.array_equal(load_image_folder(tmp_path)[0].to_arrays()["x"], [grey[..., None]] * 2)
    mixed = load_image_folder(write(tmp_path, {"b/1.png": 1}))[0].to_arrays()["x"]
    assert np.array_equal(mixed, [np.dstack([grey] * 3)] * 2 + [IMAGES[1]])
    write(tmp_path, {"b/2.png": png(np.full((9, 9), 7, np.uint8))})
    with pytest.raises(ft.FedtypesError, match=r"(?s)2.png has 9 by 9 pixels.*2 by 3.*image_size"):
        load_image_folder(tmp_path)
    resized = load_image_folder(tmp_path, image_size=(4, 5), color_mode="grayscale")[0].to_arrays()["x"]
    assert np.array_equal(resized[3], np.full((4, 5, 1), 7))


def test_what_is_left_out_of_a_folder_is_told(tmp_path):
    with pytest.warns(ft.FedtypesWarning) as told:
        train, _ = load_image_folder(write(tmp_path, {"a/1.png": 0, "a/2.heic": b"?", "stray.png": 1}))
    assert "2.heic" in str(told[0].message) and "1 images that have no label" in str(told[1].message)
    check(train, [0], [0])


def test_two_spellings_of_a_class_are_told(tmp_path):
    write(tmp_path, {"1.png": 0, "metadata.csv": b"file_name,label\n1.png,dog\n1.png,Dog\n"})
    with pytest.warns(ft.FedtypesWarning, match="'Dog' and 'dog' count as two classes"):
        load_image_folder(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        "file_name,label,site\ntrain/a.png,7,007\ntrain/b.png,2,7\ntest/c.png,2,7\n",
        "\ufeffFile Name;Label;Site\r\n\r\ntrain\\a.png;7;007\r\ntrain\\b.png; 2;7\r\ntest\\c.png;2;7\r\n",
    ],
)
def test_a_table_gives_labels_and_clients(tmp_path, table):
    write(tmp_path, {"train/a.png": 0, "train/b.png": 1, "test/c.png": 2, "metadata.csv": table.encode()})
    train, test = load_image_folder(tmp_path, "site")
    check(train, [0, 1], [7, 2])
    check(test, [2], [2])
    assert (train.client_ids, test.client_ids) == (["007", "7"], ["7"])


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"a/1.png": b"text"}, {}, "1.png is not an image"),
        ({"a/1.png": png(IMAGES[0])[:-30]}, {}, "cannot read the image .*1.png"),
        ({"notes.txt": b""}, {}, "has no labelled images"),
        ({"a/1.png": 0}, {"client_column": "site"}, "has no metadata.csv"),
        ({"train/a/1.png": 0}, {"test_split": "dev"}, "has no split 'dev'"),
        ({"metadata.csv": b"file_name,label\ngone.png,a\n"}, {}, "gone.png"),
        ({"metadata.csv": b"file_name,kind\n1.png,a\n", "1.png": 0}, {}, "has no column 'label'"),
        ({"metadata.csv": b"file_name,label\n1.png,0.5\n", "1.png": 0}, {}, "has the label 0.5"),
    ],
)
def test_a_bad_folder_is_named(tmp_path, files, options, message):
    with pytest.raises(ft.FedtypesError, match=message):
        load_image_folder(write(tmp_path, files), **options)


def table(rows, labels):
    features = {"img": {"_type": "Image"}, "character": {"_type": "ClassLabel", "names": ["z", "y", "x"]}}
    cells = [{"bytes": None, "path": x} if isinstance(x, str) else {"bytes": png(IMAGES[x])} for x in rows]
    images = pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
    columns = {"img": images, "character": labels, "writer_id": [f"w{label}" for label in labels]}
    return pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})


def parquet(rows, labels):
    pq.write_table(table(rows, labels), file := io.BytesIO())
    return file.getvalue()


def saved(folder, *shards):
    """The files that `save_to_disk` writes for a split. Their order is not that of their names."""
    files = {}
    for i, shard in enumerate(shards):
        with pa.ipc.new_stream(file := io.BytesIO(), shard.schema) as stream:
            stream.write_table(shard)
        files[f"data-{9 - i}.arrow"] = file.getvalue()
    files["state.json"] = json.dumps({"_data_files": [{"filename": name} for name in files]}).encode()
    return {f"{folder}/{name}": content for name, content in files.items()}


SHARDS = {
    "data/train-00000-of-00002.parquet": parquet([0, 1], [1, 0]),
    "data/train-00001-of-00002.parquet": parquet(["images/a.png"], [1]),
    "data/test-00000-of-00001-5f3a.parquet": parquet([3], [0]),
    "images/a.png": 2,
}


def test_parquet_shards_are_told_apart_by_split(tmp_path):
    train, test = load_hugging_face(write(tmp_path, SHARDS))
    check(train, [0, 1, 2], [1, 0, 1])
    check(test, [3], [0])
    assert train.schema["label"].vocabulary == ("z", "y", "x")
    writers, _ = load_hugging_face(tmp_path, "writer_id")
    check(writers, [1, 0, 2], [0, 1, 1])
    assert (writers.client_ids, writers.client_sizes.tolist()) == (["w0", "w1"], [1, 2])


def test_a_saved_folder_is_read_in_the_order_of_its_state_without_unlabelled_rows(tmp_path):
    files = saved("train", table([0], [2]), table([1], [0])) | saved("test", table([2, 3], [-1, 1]))
    write(tmp_path, files | {"dataset_dict.json": b'{"splits": ["train", "test"]}'})
    with pytest.warns(ft.FedtypesWarning, match="left out 1 images that have no label"):
        train, test = load_hugging_face(tmp_path)
    check(train, [0, 1], [2, 0])
    check(test, [3], [1])
    assert load_hugging_face(tmp_path / "train")[1] is None


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({"data/train-00001-of-00002.parquet": None}, {}, "1 shards of 'train', and not 2"),
        ({"other/train-00000-of-00001.parquet": parquet([0], [0])}, {}, "hold the same split"),
        ({"data/test-00000-of-00001-5f3a.parquet": b"version 1"}, {}, "git lfs pull"),
        ({"data/test-00000-of-00001-5f3a.parquet": parquet([0], [3])}, {}, "row 0 has the label '3'"),
        ({"dataset_dict.json": b"{"}, {}, "damaged dataset_dict.json"),
        ({}, {"label": "charcter"}, "did you mean 'character'"),
        ({}, {"image": "writer_id"}, "not image files"),
        ({}, {"train_split": "test", "test_split": "test"}, "cannot serve for both"),
    ],
)
def test_a_bad_data_set_is_named(tmp_path, more, options, message):
    write(tmp_path, {name: content for name, content in (SHARDS | more).items() if content is not None})
    with pytest.raises(ft.FedtypesError, match=message):
        load_hugging_face(tmp_path, **options)
