"""EMNIST, as NIST publishes it: without its writers."""

from pathlib import Path

import numpy as np

from fedtypes.core.checks import look_up
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.loaders.downloads import cached_download
from fedtypes.simulation.data.readers.archives import locating
from fedtypes.simulation.data.readers.examples import Examples
from fedtypes.simulation.data.readers.files import PathLike
from fedtypes.simulation.data.readers.idx import read_labelled_images

_URL = "https://biometrics.nist.gov/cs_links/EMNIST"
_ARCHIVE = "gzip.zip"
_CHECKSUM = "fb9bb67e33772a9cc0b895e4ecf36d2cf35be8b709693c3564cea2a019fcda8e"
# The labels of each split, as its files have them.
_LABELS = {
    "byclass": range(62),
    "bymerge": range(47),
    "balanced": range(47),
    "digits": range(10),
    "mnist": range(10),
    "letters": range(1, 27),
}


def load_emnist(
    path: PathLike | None = None, *, split: str = "byclass", url: str | None = None
) -> tuple[Examples, Examples]:
    """EMNIST (Cohen et al. 2017): training and test dicts of `x` (uint8 `[n, 28, 28, 1]`) and `y` (int32).

    Images are upright and labels count from 0, although the files' are transposed and letters count from 1.

    Args:
        path: NIST's `gzip.zip`, or a folder that holds it, packed or not. Without it, the archive is
            downloaded once, and its checksum is checked.
        split: `byclass` (62 classes), `bymerge` or `balanced` (47), `letters` (26), `digits` or `mnist` (10).
        url: A mirror's folder.
    """
    labels = look_up(_LABELS, split, "split of EMNIST")
    if path is None:
        path = cached_download(f"{(url or _URL).rstrip('/')}/{_ARCHIVE}", f"emnist/{_ARCHIVE}", _CHECKSUM)
    kinds = ("images-idx3", "labels-idx1")
    names = [f"emnist-{split}-{part}-{kind}-ubyte" for part in ("train", "test") for kind in kinds]
    with locating(path, [names], [_ARCHIVE, "emnist-gzip.zip"]) as files:
        return _read(files[0], files[1], labels), _read(files[2], files[3], labels)


def _read(images_path: Path, labels_path: Path, known: range) -> Examples:
    images, labels = read_labelled_images(images_path, labels_path)
    if (outside := labels[~np.isin(labels, known)]).size:
        raise data_error(f"{labels_path} has the label {outside[0]}, outside {known[0]} to {known[-1]}")
    upright = np.ascontiguousarray(images.transpose(0, 2, 1))
    return {"x": upright[..., None], "y": labels.astype(np.int32) - known.start}
