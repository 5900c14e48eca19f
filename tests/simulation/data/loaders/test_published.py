"""CIFAR, EMNIST and TensorFlow Federated's data sets, on small files in their layouts."""

import contextlib
import gzip
import hashlib
import lzma
import os
import pickle
import shutil
import sqlite3
import struct

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import simulation
from fedtypes.simulation.data.loaders import cifar, emnist

IMAGES = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
PLANES = np.concatenate([IMAGES[..., channel].reshape(6, -1) for channel in range(3)], axis=1)
BATCHES = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
GREY = IMAGES[:, :28, :28, 0]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def pack(folder, name, format):
    """Replaces the folder by an archive beside it."""
    archive = shutil.make_archive(folder.parent / name, format, folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.parent / os.path.basename(archive)


def python2_pickle(planes, label):
    """As in the published files, the pixels and keys are Python 2's `str`."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T\x00\x0c\x00\x00" + planes.tobytes() + b"tb"
    )
    return b"\x80\x02}(U\x04data" + array + b"U\x06labels]K" + bytes([label]) + b"au."


def cifar10_files(form):
    if form == "binary":
        return {f"{name}.bin": bytes([i]) + PLANES[i].tobytes() for i, name in enumerate(BATCHES)}
    if form == "python 2":
        return {name: python2_pickle(PLANES[i], i) for i, name in enumerate(BATCHES)}
    return {
        name: pickle.dumps({b"data": PLANES[[i]], b"labels": [i]}, form) for i, name in enumerate(BATCHES)
    }


def check_cifar10(train, test):
    np.testing.assert_array_equal(train["x"], IMAGES[:5], strict=True)
    np.testing.assert_array_equal(train["y"], np.arange(5, dtype=np.int32), strict=True)
    assert np.array_equal(test["x"], IMAGES[5:]) and test["y"].tolist() == [5]


@pytest.mark.parametrize("form", ["binary", "python 2", 2, 4, 5])
def test_cifar10_is_the_same_in_every_form(tmp_path, form):
    folder = write(tmp_path / "cifar-10-batches", cifar10_files(form))
    check_cifar10(*simulation.load_cifar10(folder))
    check_cifar10(*simulation.load_cifar10(tmp_path))
    check_cifar10(*simulation.load_cifar10(pack(folder, "cifar-10-python", "gztar")))
    check_cifar10(*simulation.load_cifar10(tmp_path))


@pytest.mark.parametrize("suffix", [".bin", ""])
def test_cifar100_has_two_kinds_of_label(tmp_path, suffix):
    batch = {"data": PLANES[:1], "coarse_labels": [19], "fine_labels": np.array([99])}
    content = bytes([19, 99]) + PLANES[0].tobytes() if suffix else pickle.dumps(batch)
    write(tmp_path, {f"train{suffix}": content, f"test{suffix}": content})
    train, _ = simulation.load_cifar100(tmp_path)
    assert np.array_equal(train["x"], IMAGES[:1]) and train["y"].tolist() == [99]
    assert simulation.load_cifar100(tmp_path, label_mode="coarse")[1]["y"].tolist() == [19]


def test_a_pickle_can_call_nothing(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    write(tmp_path, cifar10_files(4) | {"test_batch": pickle.dumps({"data": MakesFolder()})})
    with pytest.raises(ft.FedtypesError, match=r"test_batch.*mkdir, and only arrays are allowed"):
        simulation.load_cifar10(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("form", "content", "message"),
    [
        ("binary", None, "lacks test_batch.bin"),
        ("binary", bytes(3072), "c.zip.test_batch.bin is damaged"),
        ("binary", bytes([10]) * 3073, "has the label 10"),
        (4, b"<html>", "as a pickled dict"),
        (4, pickle.dumps({"data": PLANES, "labels": [1]}), "3072 bytes for each"),
        (4, pickle.dumps({"data": np.array([None]), "labels": [1]}), "an array of object"),
    ],
    ids=range(6),
)
def test_a_damaged_cifar_file_is_named(tmp_path, form, content, message):
    files = cifar10_files(form)
    name, _ = files.popitem()
    archive = pack(write(tmp_path / "c", files | ({name: content} if content else {})), "c", "zip")
    with pytest.raises(ft.FedtypesError, match=message):
        simulation.load_cifar10(archive)


def test_a_damaged_archive_is_refused(tmp_path):
    archive = pack(write(tmp_path / "c", cifar10_files("binary")), "c", "gztar")
    whole = archive.read_bytes()
    for content in (b"<html>", whole[:9000], whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:]):
        archive.write_bytes(content)
        with pytest.raises(ft.FedtypesError, match=r"c\.tar\.gz"):
            simulation.load_cifar10(archive)


def test_cifar_is_downloaded_once_and_checked(tmp_path, url, cache, monkeypatch):
    archive = pack(write(tmp_path / "c", cifar10_files("binary")), "cifar-10-binary", "gztar")
    with pytest.raises(ft.FedtypesError, match="wrong checksum"):
        simulation.load_cifar10(url=url)
    assert not any(path.is_file() for path in cache.rglob("*"))
    monkeypatch.setitem(cifar._CHECKSUMS, "cifar-10", hashlib.sha256(archive.read_bytes()).hexdigest())
    check_cifar10(*simulation.load_cifar10(url=url))
    archive.unlink()
    check_cifar10(*simulation.load_cifar10(url=url))


def idx(array):
    return gzip.compress(struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes())


def test_emnist_is_upright_and_its_letters_count_from_zero(tmp_path, url, monkeypatch):
    files = {"images-idx3": idx(GREY[:2].transpose(0, 2, 1)), "labels-idx1": idx(np.uint8([1, 26]))}
    names = [f"emnist-{split}-{part}" for split in ("letters", "balanced") for part in ("train", "test")]
    folder = write(tmp_path / "gzip", {f"{x}-{kind}-ubyte.gz": files[kind] for x in names for kind in files})
    assert simulation.load_emnist(folder, split="balanced")[1]["y"].tolist() == [1, 26]
    monkeypatch.setattr(
        emnist, "_CHECKSUM", hashlib.sha256(pack(folder, "gzip", "zip").read_bytes()).hexdigest()
    )
    train, _ = simulation.load_emnist(split="letters", url=url)
    np.testing.assert_array_equal(train["x"], GREY[:2, ..., None], strict=True)
    assert train["y"].tolist() == [0, 25]
    with pytest.raises(ft.FedtypesError, match="lacks emnist-digits-train-images"):
        simulation.load_emnist(tmp_path, split="digits")


def varint(n):
    return bytes([n]) if n < 128 else bytes([n & 127 | 128]) + varint(n >> 7)


def field(number, content):
    return bytes([8 * number + 2]) + varint(len(content)) + content


def example(**features):
    def feature(value):
        if isinstance(value, str):
            return field(1, field(1, value.encode()))
        if np.asarray(value).dtype.kind == "f":
            return field(2, field(1, value.astype("<f4").tobytes()))
        return field(3, field(1, b"".join(map(varint, np.ravel(value).tolist()))))

    return field(
        1, b"".join(field(1, field(1, k.encode()) + field(2, feature(v))) for k, v in features.items())
    )


def write_sqlite(path, rows, empty=()):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        database.execute(
            "CREATE TABLE client_metadata AS SELECT client_id, split_name, count(*) AS num_examples"
            " FROM examples GROUP BY 1, 2"
        )
        database.executemany("INSERT INTO client_metadata VALUES (?, ?, 0)", empty)
    return path


WRITERS = [("train", "w2", 0), ("train", "w1", 1), ("train", "w2", 2), ("test", "w1", 3)]


@pytest.fixture
def emnist_sqlite(tmp_path):
    rows = [(f"digits_only_{split}", w, example(pixels=GREY[i] / 255, label=i)) for split, w, i in WRITERS]
    rows += [(f"all_{split}", "w9", example(pixels=GREY[0] / 255, label=61)) for split in ("train", "test")]
    return write_sqlite(tmp_path / "emnist_all.sqlite", rows)


def check_writers(train, test):
    assert (train.client_ids, train.client_sizes.tolist(), test.client_ids) == (["w1", "w2"], [1, 2], ["w1"])
    np.testing.assert_array_equal(train.to_arrays()["x"], GREY[[1, 0, 2], ..., None], strict=True)
    np.testing.assert_array_equal(train.to_arrays()["y"], np.int32([1, 0, 2]), strict=True)


def test_federated_emnist_from_sqlite_packed_or_not(emnist_sqlite, tmp_path, url, cache):
    assert example(label=7).hex() == "0a100a0e0a056c6162656c12051a030a0107"
    check_writers(*simulation.load_federated_emnist(emnist_sqlite))
    assert simulation.load_federated_emnist(tmp_path, only_digits=False)[0].to_arrays()["y"].tolist() == [61]
    packed, content = tmp_path / "emnist_all.sqlite.lzma", lzma.compress(emnist_sqlite.read_bytes(), preset=0)
    emnist_sqlite.unlink()
    packed.write_bytes(content[:-20])
    with pytest.raises(ft.FedtypesError, match="cannot download"):
        simulation.load_federated_emnist(url=url)
    assert not any(path.is_file() for path in cache.rglob("*"))
    packed.write_bytes(content)
    check_writers(*simulation.load_federated_emnist(tmp_path))
    check_writers(*simulation.load_federated_emnist(url=url))
    packed.unlink()
    check_writers(*simulation.load_federated_emnist(url=url))


def test_federated_emnist_from_the_older_hdf5_archive(tmp_path):
    h5py = pytest.importorskip("h5py")
    folder = write(tmp_path / "h5", {})
    for split, clients in {"train": {"w1": [1], "w2": [0, 2]}, "test": {"w1": [3]}}.items():
        with h5py.File(folder / f"fed_emnist_digitsonly_{split}.h5", "w") as file:
            for client, rows in clients.items():
                file[f"examples/{client}/pixels"] = GREY[rows] / np.float32(255)
                file[f"examples/{client}/label"] = np.int32(rows)
    check_writers(*simulation.load_federated_emnist(pack(folder, "fed_emnist_digitsonly", "bztar")))


def test_federated_cifar100(tmp_path):
    rows = [(split, "0", example(image=IMAGES[0], label=99, coarse_label=0)) for split in ("train", "test")]
    path = write_sqlite(tmp_path / "cifar100.sqlite", rows)
    arrays = simulation.load_federated_cifar100(path)[0].to_arrays()
    np.testing.assert_array_equal(arrays["x"], IMAGES[:1], strict=True)
    coarse = simulation.load_federated_cifar100(path, label_mode="coarse")[1].to_arrays()
    assert (arrays["y"].tolist(), coarse["y"].tolist()) == ([99], [0])


def test_federated_shakespeare_keeps_roles_without_test_lines(tmp_path):
    lines = [("train", "LEAR", "ab"), ("train", "FOOL", "b"), ("train", "LEAR", "ba"), ("test", "LEAR", "a")]
    rows = [(split, role, example(snippets=text)) for split, role, text in lines]
    path = write_sqlite(tmp_path / "shakespeare.sqlite", rows, [("FOOL", "test")])
    train, test = simulation.load_federated_shakespeare(path, 3, vocabulary="ab\n")
    assert train.to_arrays()["x"].tolist() == [[2, 0, 0], [1, 2, 3], [2, 1, 0]]
    assert train.to_arrays()["y"].tolist() == [[3, 0, 0], [2, 3, 2], [1, 3, 0]]
    assert (test.client_ids, test.client_sizes.tolist()) == (["FOOL", "LEAR"], [0, 1])


@pytest.mark.parametrize(
    ("split", "record", "message"),
    [
        ("all_train", example(label=1), "has no split 'digits_only_train'"),
        ("digits_only_train", example(label=1), "client 'w', example 0: it lacks 'pixels'"),
        ("digits_only_train", example(label=1)[:-1], "the record is damaged"),
        ("digits_only_train", example(pixels=GREY[0] * 1.0, label=1), "pixels are out of range"),
        ("digits_only_train", example(pixels=GREY[0] / 255, label=2**64 - 1), r"one class.*\[-1\]"),
    ],
    ids=range(5),
)
def test_a_bad_record_is_named(tmp_path, split, record, message):
    with pytest.raises(ft.FedtypesError, match=message):
        simulation.load_federated_emnist(write_sqlite(tmp_path / "a.sqlite", [(split, "w", record)]))
