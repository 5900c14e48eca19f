"""The federated data sets of TensorFlow Federated, from their SQLite or their older HDF5 files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import attrs
import numpy as np

from fedtypes.core.checks import check_integer, look_up
from fedtypes.simulation.data.client_data import ClientData, from_clients
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.loaders.downloads import cached_lzma, cached_lzma_download
from fedtypes.simulation.data.readers.archives import locating
from fedtypes.simulation.data.readers.files import PathLike, reading
from fedtypes.simulation.data.readers.hdf5 import read_hdf5
from fedtypes.simulation.data.readers.plays import next_character_examples
from fedtypes.simulation.data.readers.tf_examples import Features, read_split

T = TypeVar("T")
_URL = "https://storage.googleapis.com/tff-datasets-public"


@attrs.frozen
class _Files:
    """The names of a data set's SQLite and HDF5 files, and what the names of its splits start with."""

    sqlite: str
    hdf5: str
    split_prefix: str = ""


def load_federated_emnist(
    path: PathLike | None = None, *, only_digits: bool = True, url: str | None = None
) -> tuple[ClientData, ClientData]:
    """EMNIST by writer, for training and test: `x` (uint8 `[28, 28, 1]`) and `y` (int32).

    The background is 255, as it is 1 in TFF, and unlike MNIST's.

    Args:
        path: The `.sqlite` file, or its `.sqlite.lzma`, which is unpacked into the cache; the older
            `.tar.bz2`; or a folder with one of those or with the two `.h5` files, which need the extra
            `data`. Without it, the SQLite file is downloaded once. TFF lists no checksums, so only that of
            the compression is checked.
        only_digits: 10 classes and 3,383 writers, or else 62 and 3,400.
        url: A mirror's folder.
    """
    hdf5, prefix = ("fed_emnist_digitsonly", "digits_only_") if only_digits else ("fed_emnist", "all_")

    def convert(features: Features) -> tuple[np.ndarray, int]:
        return _image(features["pixels"] * 255, (28, 28, 1)), _label(features["label"])

    train, test = _read(_Files("emnist_all", hdf5, prefix), path, url, convert)
    return _from_images(train), _from_images(test)


def load_federated_cifar100(
    path: PathLike | None = None, *, label_mode: str = "fine", url: str | None = None
) -> tuple[ClientData, ClientData]:
    """CIFAR-100 as Reddi et al. (2021) divide it: `x` (uint8 `[32, 32, 3]`) and `y` (int32).

    The 100 test clients are not among the 500 training clients, although they have the same ids.
    `label_mode` is as in `load_cifar100`, and `path` and `url` are as in `load_federated_emnist`.
    """
    label = look_up({"fine": "label", "coarse": "coarse_label"}, label_mode, "label mode")

    def convert(features: Features) -> tuple[np.ndarray, int]:
        return _image(features["image"], (32, 32, 3)), _label(features[label])

    train, test = _read(_Files("cifar100", "fed_cifar100"), path, url, convert)
    return _from_images(train), _from_images(test)


def load_federated_shakespeare(
    path: PathLike | None = None,
    sequence_length: int = 80,
    *,
    vocabulary: str | None = None,
    url: str | None = None,
) -> tuple[ClientData, ClientData]:
    """Shakespeare's plays by role, for training and test, as the tokens that `ClientData.from_play` gives.

    A role's snippets are joined by line ends. `path` and `url` are as in `load_federated_emnist`.
    """
    length = check_integer("sequence_length", sequence_length, 1)

    def to_tokens(lines: dict[str, list[str]]) -> ClientData:
        arrays, counts = next_character_examples(lines, length, vocabulary, "Shakespeare")
        return from_clients(arrays, list(lines), counts)

    train, test = _read(_Files("shakespeare", "shakespeare"), path, url, _snippet)
    return to_tokens(train), to_tokens(test)


def _read(
    files: _Files, path: PathLike | None, url: str | None, convert: Callable[[Features], T]
) -> list[dict[str, list[T]]]:
    """Each client's converted examples, for training and for test."""
    name, splits = f"{files.sqlite}.sqlite", ("train", "test")

    def read_sqlite(file: Path) -> list[dict[str, list[T]]]:
        file = cached_lzma(file, name) if file.suffix.lower() == ".lzma" else file
        return [read_split(file, files.split_prefix + split, convert) for split in splits]

    if path is None:
        return read_sqlite(cached_lzma_download(f"{(url or _URL).rstrip('/')}/{name}.lzma", name))
    with reading(path) as given:
        if given.is_file() and given.suffix.lower() in (".sqlite", ".sqlite3", ".db", ".lzma"):
            return read_sqlite(given)
    layouts = [[name], [f"{files.hdf5}_{split}.h5" for split in splits], [f"{name}.lzma"]]
    with locating(path, layouts, [f"{files.hdf5}.tar.bz2"]) as found:
        return read_sqlite(*found) if len(found) == 1 else [_read_hdf5(file, convert) for file in found]


def _read_hdf5(path: Path, convert: Callable[[Features], T]) -> dict[str, list[T]]:
    arrays, names, sizes = read_hdf5(path, "examples", None)
    rows = ({name: array[row : row + 1] for name, array in arrays.items()} for row in range(sum(sizes)))
    try:
        return {name: [convert(next(rows)) for _ in range(size)] for name, size in zip(names, sizes)}
    except (ValueError, TypeError, KeyError) as error:
        raise data_error(
            f"{path}: {f'it lacks {error}' if isinstance(error, KeyError) else error}"
        ) from error


def _image(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if not 0 <= values.min() <= values.max() <= 255:
        raise ValueError("its pixels are out of range")
    return np.round(values).astype(np.uint8).reshape(shape)


def _label(values: np.ndarray) -> int:
    if values.size != 1 or values.dtype.kind not in "iu" or not 0 <= values.item() < 2**31:
        raise ValueError(f"expected one class for its label, found {values}")
    return int(values.item())


def _snippet(features: Features) -> str:
    text: Any = features["snippets"].item()
    return text if isinstance(text, str) else str(text, "utf-8")


def _from_images(clients: dict[str, list[tuple[np.ndarray, int]]]) -> ClientData:
    # In the order of the ids, so that the images are not copied once more.
    names = sorted(clients)
    examples = [example for name in names for example in clients[name]]
    if not examples:
        raise data_error("a split of the data has no examples")
    images, labels = zip(*examples)
    arrays = {"x": np.stack(images), "y": np.array(labels, np.int32)}
    return from_clients(arrays, names, [len(clients[name]) for name in names])
