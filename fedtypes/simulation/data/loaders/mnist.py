"""MNIST, Fashion-MNIST and the small digits.

Each loader gives training and test examples, as dicts of `x` (float32 pixels from 0 to 1) and `y` (int32).
An image is a vector, or with `flatten=False` has the shape `[height, width, 1]`.
"""

from pathlib import Path

import numpy as np

from fedtypes.core.checks import check_number
from fedtypes.simulation.data.common import data_error, generator
from fedtypes.simulation.data.loaders.downloads import cached_download
from fedtypes.simulation.data.readers.examples import Examples
from fedtypes.simulation.data.readers.files import PathLike, read_bytes, reading
from fedtypes.simulation.data.readers.idx import read_labelled_images

_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_CHECKSUMS = {
    "mnist": (
        "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    ),
    "fashion-mnist": (
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    ),
}
_DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def load_digits(
    *, test_fraction: float = 0.2, flatten: bool = True, seed: int = 0
) -> tuple[Examples, Examples]:
    """The 1,797 handwritten digits of 8×8 pixels that come with fedtypes, with a random part held out.

    They are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository, under CC BY 4.0.
    """
    lines = read_bytes(Path(__file__).parent / "digits" / "digits.csv.gz").decode().splitlines()
    rows = generator(seed, "digits").permutation(np.loadtxt(lines, np.uint8, delimiter=","))
    held = round(len(rows) * check_number("test_fraction", test_fraction, "(0, 1)"))
    train, test = (
        _examples(part[:, :64].reshape(-1, 8, 8), part[:, 64], 16, flatten)
        for part in (rows[held:], rows[:held])
    )
    return train, test


def load_mnist(
    folder: PathLike | None = None, *, flatten: bool = True, url: str | None = None
) -> tuple[Examples, Examples]:
    """MNIST (LeCun, Cortes and Burges), or any data set in a `folder` of four IDX files with its names.

    Without a `folder`, the files are downloaded once, from `url` if it names a mirror.
    """
    return _load("mnist", folder, url or "https://storage.googleapis.com/cvdf-datasets/mnist", flatten)


def load_fashion_mnist(
    folder: PathLike | None = None, *, flatten: bool = True, url: str | None = None
) -> tuple[Examples, Examples]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf), from a `folder` or Debian's package `dataset-fashion-mnist`.

    Without either, the files are downloaded once, from `url` if it names a mirror.
    """
    if folder is None and url is None and _DEBIAN_FASHION_MNIST.is_dir():
        folder = _DEBIAN_FASHION_MNIST
    url = url or "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    return _load("fashion-mnist", folder, url, flatten)


def _load(name: str, folder: PathLike | None, url: str, flatten: bool) -> tuple[Examples, Examples]:
    if folder is None:
        paths = [
            cached_download(f"{url.rstrip('/')}/{file}.gz", f"{name}/{file}.gz", checksum, of_content=True)
            for file, checksum in zip(_FILES, _CHECKSUMS[name])
        ]
    else:
        paths = [_find(folder, file) for file in _FILES]
    return _read_pair(paths[0], paths[1], flatten), _read_pair(paths[2], paths[3], flatten)


def _find(folder: PathLike, file: str) -> Path:
    """Unpacked copies of these files often have a dot for a dash."""
    with reading(folder) as root:
        paths = sorted(path for path in root.iterdir() if path.is_file())
    for path in paths:
        if path.name.lower().removesuffix(".gz").replace(".", "-") == file:
            return path
    raise data_error(f"{folder} has neither {file} nor {file}.gz")


def _read_pair(images_path: Path, labels_path: Path, flatten: bool) -> Examples:
    return _examples(*read_labelled_images(images_path, labels_path), 255, flatten)


def _examples(images: np.ndarray, labels: np.ndarray, white: int, flatten: bool) -> Examples:
    count, height, width = images.shape
    pixels = images.reshape((count, height * width) if flatten else (count, height, width, 1))
    return {"x": pixels / np.float32(white), "y": labels.astype(np.int32)}
