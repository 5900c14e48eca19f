"""Reads IDX, the format of MNIST and its kin."""

import math

import numpy as np

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike, read_bytes

_DTYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_idx(path: PathLike) -> np.ndarray:
    """The array in an IDX file, which may be gzipped."""
    content = read_bytes(path)
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _DTYPES:
        raise data_error(f"{path} is not an IDX file: it starts with {content[:8]!r}")
    dtype, start = np.dtype(_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = tuple(int.from_bytes(content[i : i + 4], "big") for i in range(4, start, 4))
    expected = start + math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise data_error(
            f"{path} is damaged: its header promises {expected} bytes, and it has {len(content)}"
        )
    return np.frombuffer(content, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="))


def read_labelled_images(images_path: PathLike, labels_path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    """Grey images of bytes, and a label for each."""
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.ndim != 3 or images.dtype != np.uint8 or labels.shape != images.shape[:1]:
        raise data_error(
            f"{images_path} and {labels_path} are not images of bytes with a label each: "
            f"they hold {images.dtype}{list(images.shape)} and {labels.dtype}{list(labels.shape)}"
        )
    return images, labels
