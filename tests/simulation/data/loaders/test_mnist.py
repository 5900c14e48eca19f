"""The image data sets, IDX files and downloads."""

import gzip
import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.simulation import load_digits, load_fashion_mnist, load_mnist, read_idx
from fedtypes.simulation.data.loaders import mnist

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
PIXELS = np.array([[[0, 51], [102, 255]], [[255, 0], [0, 0]]], np.uint8)


def idx(array, code=0x08):
    header = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


FILES = {
    "train-images-idx3-ubyte": idx(PIXELS),
    "train-labels-idx1-ubyte": idx(np.uint8([3, 9])),
    "t10k-images-idx3-ubyte": idx(PIXELS[1:]),
    "t10k-labels-idx1-ubyte": idx(np.uint8([9])),
}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "files").mkdir()
    for name, content in FILES.items():
        (tmp_path / "files" / f"{name}.gz").write_bytes(gzip.compress(content, mtime=0))
    return tmp_path / "files"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and checksums that make the small files pass for MNIST."""
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setitem(mnist._CHECKSUMS, "mnist", [hashlib.sha256(c).hexdigest() for c in FILES.values()])
    return tmp_path / "cache"


@pytest.fixture
def served(folder):
    return folder


def files_in(cache):
    return sorted(path for path in cache.rglob("*") if path.is_file())


def test_the_digits_are_all_there_with_a_fifth_held_out():
    train, test = load_digits()
    assert (train["x"].shape, test["x"].shape) == ((1438, 64), (359, 64))
    assert (train["x"].dtype, train["y"].dtype, train["x"].max()) == (np.float32, np.int32, 1)
    counts = np.bincount(np.concatenate([train["y"], test["y"]]))
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    nearest = np.argmin(np.sum(train["x"] ** 2, axis=1) - 2 * test["x"] @ train["x"].T, axis=1)
    assert np.mean(train["y"][nearest] == test["y"]) > 0.96
    assert np.array_equal(load_digits(flatten=False)[1]["x"], test["x"].reshape(-1, 8, 8, 1))
    assert not np.array_equal(load_digits(seed=1)[1]["y"], test["y"])


@pytest.mark.parametrize(("dtype", "code"), [("i1", 9), ("i2", 11), ("i4", 12), ("f4", 13), ("f8", 14)])
def test_idx_files_have_any_dtype(tmp_path, dtype, code):
    array = np.arange(-3, 3).reshape(2, 3).astype(dtype)
    (tmp_path / "a").write_bytes(idx(array, code))
    np.testing.assert_array_equal(read_idx(tmp_path / "a"), array, strict=True)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"<html>",
        idx(PIXELS)[:-1],
        idx(PIXELS)[:6],
        idx(PIXELS) + b"0",
        gzip.compress(idx(PIXELS), mtime=0)[:-9],
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    (tmp_path / "broken").write_bytes(content)
    with pytest.raises(ft.FedtypesError, match="broken"):
        read_idx(tmp_path / "broken")


def test_a_folder_may_hold_packed_and_unpacked_files(folder):
    (folder / "train-images-idx3-ubyte.gz").unlink()
    with pytest.raises(ValueError, match="neither train-images-idx3-ubyte nor"):
        load_mnist(folder)
    (folder / "train-images.idx3-ubyte").write_bytes(idx(PIXELS))
    train, test = load_mnist(folder)
    np.testing.assert_array_equal(train["x"], np.float32([[0, 0.2, 0.4, 1], [1, 0, 0, 0]]), strict=True)
    assert (train["y"].tolist(), test["y"].tolist()) == ([3, 9], [9])
    (folder / "train-images.idx3-ubyte").write_bytes(idx(PIXELS[:1]))
    with pytest.raises(ValueError, match="a label each"):
        load_mnist(folder)


def test_files_are_downloaded_once_and_again_if_damaged(cache, url):
    assert load_mnist(url=url)[0]["y"].tolist() == [3, 9]
    assert load_mnist(url=f"{url}/gone")[0]["y"].tolist() == [3, 9]
    files_in(cache)[-1].write_bytes(idx(np.uint8([0, 0])))
    assert load_mnist(url=url)[0]["y"].tolist() == [3, 9]
    assert len(files_in(cache)) == 4


def test_a_failed_download_leaves_nothing_in_the_cache(cache, url, folder):
    with pytest.raises(ft.FedtypesError, match=r"(?s)cannot download.*404.*`folder`"):
        load_mnist(url=f"{url}/gone")
    for content in (gzip.compress(idx(PIXELS), mtime=0)[:-9], gzip.compress(idx(PIXELS[::-1]))):
        (folder / "train-images-idx3-ubyte.gz").write_bytes(content)
        with pytest.raises(ft.FedtypesError, match="wrong checksum"):
            load_mnist(url=url)
    assert files_in(cache) == []


def test_the_folder_of_the_cache_may_start_with_a_tilde(cache, url, monkeypatch):
    monkeypatch.chdir(cache.parent)
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(cache.parent))
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", f"~/{cache.name}")
    load_mnist(url=url)
    assert len(files_in(cache)) == len(FILES)


def test_a_cache_that_cannot_be_written_is_named(cache, url):
    cache.write_text("a file, not a folder")
    with pytest.raises(ft.FedtypesError, match=r"(?s)cannot write.*FEDTYPES_CACHE_DIR"):
        load_mnist(url=url)


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's package dataset-fashion-mnist")
def test_the_real_fashion_mnist_has_the_known_checksums(cache):
    train, test = load_fashion_mnist(url=DEBIAN.as_uri(), flatten=False)
    assert (train["x"].shape, np.bincount(test["y"]).tolist()) == ((60000, 28, 28, 1), [1000] * 10)
    assert train["x"].mean() == pytest.approx(0.286, abs=0.001)
