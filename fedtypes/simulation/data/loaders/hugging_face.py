"""Hugging Face's data sets of images: the Parquet files of a repository, or what `save_to_disk` wrote."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedtypes.core.checks import choices
from fedtypes.core.extras import require
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.loaders import listings
from fedtypes.simulation.data.loaders.listings import Classes, Listing
from fedtypes.simulation.data.readers.files import PathLike, read_bytes, reading
from fedtypes.simulation.data.readers.pictures import Decoder, Picture
from fedtypes.simulation.data.tables.schema import TableSchema

_SHARD = re.compile(r"(?P<split>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(-\w+)?")


def load_hugging_face(
    path: PathLike,
    client_column: str | None = None,
    *,
    image: str | None = None,
    label: str | None = None,
    train_split: str | None = None,
    test_split: str | None = None,
    image_size: int | Sequence[int] | None = None,
    color_mode: str | None = None,
    schema: TableSchema | None = None,
    max_examples: int | None = None,
    seed: int = 0,
) -> tuple[ClientData, ClientData | None]:
    """Reads images from a local copy of a Hugging Face data set: Parquet files, or a `save_to_disk` folder.

    The result and the other options are as in `load_image_folder`. Rows whose label is -1 or null are left
    out, with a warning. Needs the extra `data`, and not the library `datasets`.

    Args:
        image: The column of images, if there are several.
        label: The column of labels. By default `label`, or else the only `ClassLabel`.
    """
    decoder = Decoder.of(image_size, color_mode)
    with reading(path) as root:
        root.stat()
        files = _arrow_files(root) or _parquet_files(root)
        chosen = listings.choose_splits(files, train_split, test_split, path)
        tables = {name: _read_table(files[name]) for name in chosen if name is not None}
    columns = tables[chosen[0]].schema
    features = _features(columns, path)
    image = image or _only((x.name for x in columns if _holds_images(x.type)), "image", columns.names, path)
    if label is None:
        typed = (name for name, feature in features.items() if feature.get("_type") == "ClassLabel")
        label = _only(["label"] if "label" in columns.names else typed, "label", columns.names, path)
    train, *test = (
        _listing(table, f"{path}, split {name!r}", files[name][0].parent, root, image, label, client_column)
        for name, table in tables.items()
    )
    classes = Classes.of(train, listings.class_names(schema) or features.get(label, {}).get("names"))
    return listings.to_client_data(train, next(iter(test), None), classes, decoder, max_examples, seed)


def _arrow_files(root: Path) -> dict[str, list[Path]]:
    """The files of each split that `save_to_disk` has written."""
    try:
        if (root / "dataset_dict.json").is_file():
            folders = {
                name: root / name for name in json.loads(read_bytes(root / "dataset_dict.json"))["splits"]
            }
        else:
            folders = {"train": root} if (root / "state.json").is_file() else {}
        states = {name: read_bytes(folder / "state.json") for name, folder in folders.items()}
        return {
            name: [folders[name] / file["filename"] for file in json.loads(state)["_data_files"]]
            for name, state in states.items()
        }
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise data_error(f"{root} has a damaged dataset_dict.json or state.json: {error!r}") from error


def _parquet_files(root: Path) -> dict[str, list[Path]]:
    """The shards of each split, which their names tell, or else their folder's."""
    if root.is_file():
        return {"train": [root]}
    splits: dict[str, list[Path]] = {}
    for file in sorted(root.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(root).parts)
        if file.suffix.lower() == ".parquet" and not is_hidden:
            splits.setdefault(_split_of(file), []).append(file)
    if not splits:
        raise data_error(f"{root} has no Parquet files, and is no folder that `save_to_disk` wrote")
    return splits


def _split_of(file: Path) -> str:
    usual = (*listings.TRAIN_SPLITS, *listings.TEST_SPLITS)
    if file.parent.name.lower() in usual or file.stem.isdecimal():
        return file.parent.name
    shard = _SHARD.fullmatch(file.stem)
    return shard["split"] if shard else re.sub(r"[-_]\d+$", "", file.stem)


def _check_shards(files: Sequence[Path]) -> None:
    """A split must be whole, and of one of the repository's subsets."""
    if len(folders := sorted({file.parent for file in files})) > 1:
        raise data_error(
            f"{folders[0]} and {folders[1]} hold the same split", "give the folder of one subset"
        )
    for shard in filter(None, (_SHARD.fullmatch(file.stem) for file in files)):
        if int(shard["count"]) != len(files):
            raise data_error(
                f"{folders[0]} has {len(files)} shards of {shard['split']!r}, and not {int(shard['count'])}"
            )


def _read_table(files: Sequence[Path]) -> Any:
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    _check_shards(files)
    tables = []
    for file in files:
        try:
            is_stream = file.suffix == ".arrow"
            tables.append(
                arrow.ipc.open_stream(arrow.memory_map(str(file))).read_all()
                if is_stream
                else parquet.ParquetFile(file).read()
            )
        except (arrow.ArrowException, OSError) as error:
            hint = "if it is a small text file, fetch its content with `git lfs pull`"
            raise data_error(f"cannot read {file}: {error}", hint) from error
    try:
        return arrow.concat_tables(tables, promote_options="default")
    except (arrow.ArrowException, ValueError) as error:
        raise data_error(f"the shards of a split do not make one table: {error}") from error


def _features(columns: Any, path: PathLike) -> dict[str, dict[str, Any]]:
    """What Hugging Face has noted of each column."""
    try:
        info = json.loads((columns.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        return {name: x for name, x in info.get("features", {}).items() if isinstance(x, dict)}
    except (ValueError, AttributeError) as error:
        raise data_error(f"{path} has damaged metadata: {error}") from error


def _holds_images(type_: Any) -> bool:
    return require("pyarrow", "data").types.is_struct(type_) and {x.name for x in type_} == {"bytes", "path"}


def _only(candidates: Iterable[str], option: str, columns: Sequence[str], path: PathLike) -> str:
    names = list(candidates)
    if len(names) != 1:
        raise data_error(
            f"{path} has {len(names)} columns of {option}s",
            f"give `{option}`: {choices('', names or columns)}",
        )
    return names[0]


def _listing(
    table: Any, source: str, folder: Path, root: Path, image: str, label: str, client_column: str | None
) -> Listing:
    from fedtypes.simulation.data.tables.typed import cells_of

    cells = cells_of(table, source)
    column = cells.columns[cells.find(image)]
    if not _holds_images(column.type):
        raise data_error(f"{source}: the column {image!r} holds {column.type}, and not image files")
    pictures = []
    for row, cell in enumerate(column.to_pylist()):
        place = f"{source}, row {row}"
        if cell is None or not (cell["bytes"] or cell["path"]):
            raise data_error(f"{place}: the image is missing")
        pictures.append(Picture(cell["bytes"] or _find(cell["path"], folder, root), place))
    return Listing(
        source, pictures, listings.labels_in(cells, label), listings.clients_in(cells, client_column)
    )


def _find(name: str, folder: Path, root: Path) -> Path:
    """A relative path starts at the table's folder, or else at the data set's."""
    return folder / name if (folder / name).exists() else root / name
