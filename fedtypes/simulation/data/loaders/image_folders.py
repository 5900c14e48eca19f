"""Images in a folder for each class, or listed in a `metadata.csv`."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedtypes.core.checks import choices
from fedtypes.core.errors import Code, warn
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.loaders import listings
from fedtypes.simulation.data.loaders.listings import Classes, Listing
from fedtypes.simulation.data.readers.files import PathLike, reading
from fedtypes.simulation.data.readers.pictures import SUFFIXES, Decoder, Picture
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.schema import TableSchema

_METADATA = "metadata.csv"
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")
_SPLITS = (*listings.TRAIN_SPLITS, *listings.TEST_SPLITS)


def load_image_folder(
    path: PathLike,
    client_column: str | None = None,
    *,
    label: str | None = None,
    train_split: str | None = None,
    test_split: str | None = None,
    image_size: int | Sequence[int] | None = None,
    color_mode: str | None = None,
    schema: TableSchema | None = None,
    max_examples: int | None = None,
    seed: int = 0,
) -> tuple[ClientData, ClientData | None]:
    """Reads the images `[SPLIT/]CLASS/**/FILE`, or those in the column `file_name` of a `metadata.csv`.

    It gives the training data, and the test data or None, with `x` (uint8 `[height, width, channels]`) and
    `y` (int32). Classes are numbered in the sorted order of the training split's names, which are
    `schema["label"].vocabulary`; whole numbers in a table stay as they are. Needs the extra `data`.

    Args:
        client_column: The table's column of ids. Without it, all images are one client's.
        label: The table's column of labels. By default `label`, or else an image's folder.
        train_split: By default `train`.
        test_split: By default the first there is of `test`, `validation`, `valid` and `val`.
        image_size: The side, or the height and width, to which all images are resized.
        color_mode: `"grayscale"`, `"rgb"` or `"rgba"`. By default grey if all images are, and otherwise RGB.
        schema: That of the training data, whose classes a separate test set must have.
        max_examples: Decodes only so many images of each split, as `ClientData.limit` chooses by `seed`.
    """
    decoder, names = Decoder.of(image_size, color_mode), listings.class_names(schema)
    with reading(path) as root:
        folders = _split_folders(root, train_split, test_split)
        tables = [_metadata_in(folder) or _metadata_in(root) for folder in folders]
        if not all(tables) and (client_column or label):
            raise data_error(f"{path} has no {_METADATA}, in which to find {client_column or label!r}")
        train, *test = (
            _listed(table, folder, label, client_column) if table else _by_class(folder)
            for folder, table in zip(folders, tables)
        )
    classes = Classes.of(train, names)
    return listings.to_client_data(train, next(iter(test), None), classes, decoder, max_examples, seed)


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, in order, less what is hidden or the operating system's."""
    names = sorted(
        name for name in os.listdir(folder) if name[0] != "." and name.lower() not in _SYSTEM_FILES
    )
    return [folder / name for name in names]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def _metadata_in(folder: Path) -> Path | None:
    return next((path for path in _entries(folder) if path.name.lower() == _METADATA), None)


def _split_folders(root: Path, train_split: str | None, test_split: str | None) -> list[Path]:
    """The folder of the training images, and that of any test images."""
    folders = {path.name: path for path in _entries(root) if path.is_dir()}

    def is_training_split(folder: Path) -> bool:
        # `train` is also a class of CIFAR-100 and Pascal VOC, whose folder then holds images.
        is_no_class = _metadata_in(folder) or not any(map(_is_image, _entries(folder)))
        are_all_splits = all(name.lower() in _SPLITS for name in folders)
        return folder.name.lower() in listings.TRAIN_SPLITS and bool(is_no_class or are_all_splits)

    if train_split is None and test_split is None:
        if not any(map(is_training_split, folders.values())):
            return [root]
        if others := [name for name in folders if name.lower() not in _SPLITS]:
            problem = f"{root} has a folder for each split, so {others[0]!r} is left out"
            warn(problem, Code.DOUBTFUL_DATA, hint="name the splits by `train_split` and `test_split`")
    chosen = listings.choose_splits(folders, train_split, test_split, root)
    return [folders[name] for name in chosen if name is not None]


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, but not back to a folder `above`."""
    if (real := folder.resolve()) not in above:
        for path in _entries(folder):
            yield from _files_under(path, above | {real}) if path.is_dir() else [path]


def _by_class(folder: Path) -> Listing:
    files = list(_files_under(folder))
    images = list(filter(_is_image, files))
    labels = [_class_of(image, folder) for image in images]
    if others := [file for file in files if file.parent != folder and not _is_image(file)]:
        warn(f"left out {len(others)} files that are no images, such as {others[0]}", Code.DOUBTFUL_DATA)
    held = set(labels)
    if empty := [x for x in _entries(folder) if x.is_dir() and _name(x.name) not in held]:
        warn(f"{empty[0]} has no images, and such a folder makes no class", Code.DOUBTFUL_DATA)
    return Listing(str(folder), [Picture(image, str(image)) for image in images], labels, are_names=True)


def _class_of(image: Path, folder: Path) -> str | None:
    parts = image.relative_to(folder).parts if image.is_relative_to(folder) else ()
    return _name(parts[0]) if len(parts) > 1 else None


def _name(text: str) -> str:
    """File systems differ in how they store accents."""
    return unicodedata.normalize("NFC", text)


def _listed(table: Path, folder: Path, label: str | None, client_column: str | None) -> Listing:
    """The images that a table lists. If the splits share it, those in `folder`."""
    from fedtypes.simulation.data.tables.csv_files import read_csv

    cells = read_csv(table, ["file_name", *filter(None, [label, client_column])], None, None, None)
    names = cells.columns[cells.find("file_name")].to_pylist()
    if not all(names):
        raise data_error(f"{cells.places.describe([*map(bool, names)].index(False), 'file_name')} is empty")
    files = [table.parent / name.replace("\\", "/") for name in names]
    by_folder = label is None and "label" not in map(plain, cells.names)
    labels = (
        [_class_of(x, folder) for x in files] if by_folder else listings.labels_in(cells, label or "label")
    )
    if by_folder and len(set(labels)) < 2:
        hint = f"give `label`: {choices('', cells.names)}"
        raise data_error(f"{table} has no column 'label', and its images no folders by class", hint)
    clients = listings.clients_in(cells, client_column)
    rows = [i for i, file in enumerate(files) if table.parent == folder or file.is_relative_to(folder)]
    return Listing(
        str(table),
        [Picture(files[i], str(files[i])) for i in rows],
        [labels[i] for i in rows],
        clients and [clients[i] for i in rows],
        by_folder,
    )
