"""CIFAR-10 and CIFAR-100, from their binary or their Python files."""

from collections.abc import Sequence
from pathlib import Path

import attrs
import numpy as np

from fedtypes.core.checks import look_up
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.loaders.downloads import cached_download
from fedtypes.simulation.data.readers.archives import locating
from fedtypes.simulation.data.readers.examples import Examples, joined
from fedtypes.simulation.data.readers.files import PathLike, read_bytes
from fedtypes.simulation.data.readers.pickles import read_pickled_dict

_URL = "https://www.cs.toronto.edu/~kriz"
_CHECKSUMS = {
    "cifar-10": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    "cifar-100": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
}
_IMAGE_BYTES = 3 * 32 * 32


@attrs.frozen
class _Label:
    """Where a label is: under `key` in a pickle, or at `position` of the `count` before a binary image."""

    key: str
    position: int
    count: int
    classes: int


def load_cifar10(path: PathLike | None = None, *, url: str | None = None) -> tuple[Examples, Examples]:
    """CIFAR-10 (Krizhevsky 2009): training and test dicts of `x` (uint8 `[n, 32, 32, 3]`) and `y` (int32).

    Args:
        path: The binary or the Python archive, or a folder that holds it, packed or not. Its pickles can run
            no code. Without it, the archive is downloaded once, and its checksum is checked.
        url: A mirror's folder.
    """
    files = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    return _load("cifar-10", files, _Label("labels", 0, 1, 10), path, url)


def load_cifar100(
    path: PathLike | None = None, *, label_mode: str = "fine", url: str | None = None
) -> tuple[Examples, Examples]:
    """CIFAR-100, as in `load_cifar10`. `label_mode` is `"fine"`, for 100 classes, or `"coarse"`, for 20."""
    labels = {"coarse": _Label("coarse_labels", 0, 2, 20), "fine": _Label("fine_labels", 1, 2, 100)}
    return _load("cifar-100", ["train", "test"], look_up(labels, label_mode, "label mode"), path, url)


def _load(
    name: str, files: Sequence[str], label: _Label, path: PathLike | None, url: str | None
) -> tuple[Examples, Examples]:
    archives = [f"{name}-{form}.tar.gz" for form in ("binary", "python")]
    if path is None:
        source = f"{(url or _URL).rstrip('/')}/{archives[0]}"
        path = cached_download(source, f"{name}/{archives[0]}", _CHECKSUMS[name])
    with locating(path, [[f"{file}.bin" for file in files], files], archives) as paths:
        *train, test = (_read_batch(file, label) for file in paths)
    return joined(train, path), test


def _read_batch(path: Path, label: _Label) -> Examples:
    planes, labels = (_read_binary if ".bin" in path.name.lower() else _read_pickle)(path, label)
    if (outside := labels[(labels < 0) | (labels >= label.classes)]).size:
        raise data_error(f"{path} has the label {outside[0]}, and there are {label.classes} classes")
    images = planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
    return {"x": np.ascontiguousarray(images), "y": labels.astype(np.int32)}


def _read_binary(path: Path, label: _Label) -> tuple[np.ndarray, np.ndarray]:
    content, size = read_bytes(path), label.count + _IMAGE_BYTES
    if not content or len(content) % size:
        raise data_error(f"{path} is damaged: its {len(content)} bytes are not whole records of {size}")
    records = np.frombuffer(content, np.uint8).reshape(-1, size)
    return records[:, label.count :], records[:, label.position]


def _read_pickle(path: Path, label: _Label) -> tuple[np.ndarray, np.ndarray]:
    batch = read_pickled_dict(path)
    planes, labels = batch.get("data"), batch.get(label.key)
    if isinstance(labels, list) and all(type(item) is int for item in labels):
        labels = np.array(labels)
    if not (
        isinstance(planes, np.ndarray)
        and isinstance(labels, np.ndarray)
        and (planes.dtype, planes.shape, labels.ndim) == (np.uint8, (labels.size, _IMAGE_BYTES), 1)
    ):
        raise data_error(f"{path} must have `data`, {_IMAGE_BYTES} bytes for each of its `{label.key}`")
    return planes, labels
