"""Reads CSV files as people save them, and folders of them."""

import collections
import functools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import attrs
import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.marks import trimmed
from fedtypes.simulation.data.readers.charsets import read_utf8
from fedtypes.simulation.data.readers.files import PathLike, files_in, reading
from fedtypes.simulation.data.tables.cells import Cells, as_mask, pa, pc
from fedtypes.simulation.data.tables.delimited import split
from fedtypes.simulation.data.tables.header import find_header, supplied_header
from fedtypes.simulation.data.tables.joining import join
from fedtypes.simulation.data.tables.stray_rows import check_rows
from fedtypes.simulation.data.tables.values import Places

_SAMPLE_BYTES = 2**18


def read_csv(
    path: PathLike,
    wanted: Collection[str],
    names: Sequence[str] | None,
    delimiter: str | None,
    encoding: str | None,
) -> Cells:
    """The cells of a file or folder, as trimmed text. The `wanted` columns help to find the header."""
    if delimiter is not None and not re.fullmatch(r"[\t !#-~]", str(delimiter)):
        raise FedtypesValueError(f"`delimiter` must be one ASCII character, found {delimiter!r}")
    with reading(path) as root:
        files = _ids_by_file(root) if root.is_dir() else None
    parts = [_read_file(file, wanted, names, delimiter, encoding) for file in files or [path]]
    return attrs.evolve(join(parts, str(path)), clients=tuple(files.values())) if files else parts[0]


def _ids_by_file(folder: Path) -> dict[Path, str]:
    """Text files count only where there are no others, since one is often a note on the data."""
    files = files_in(folder, ["csv", "tsv"]) or files_in(folder, ["txt", "data"])
    if not files:
        raise data_error(f"{folder} has no CSV files", "give a folder whose files end in .csv")
    ids = {file: trimmed(name) for file, name in files.items()}
    name, count = collections.Counter(ids.values()).most_common(1)[0]
    if count > 1:
        raise data_error(f"{folder} has {count} files named {name!r}", "keep one, or join them")
    return ids


def _read_file(
    path: PathLike,
    wanted: Collection[str],
    names: Sequence[str] | None,
    delimiter: str | None,
    encoding: str | None,
) -> Cells:
    source, content = str(path), read_utf8(path, encoding)
    start = content[: content.find(b"\n", _SAMPLE_BYTES) + 1 or None].decode()
    header = (
        supplied_header(start, source, names, delimiter)
        if names
        else find_header(start, source, wanted, delimiter)
    )
    offset = sum(len(line.encode()) + 1 for line in start.split("\n")[: header.line])
    columns = split(content, offset, header, source)
    del content  # It is as large as the table.
    filled = [as_mask(pc.not_equal(column, "")) for column in columns]
    is_row = functools.reduce(np.logical_or, filled)
    kept = [i for i, name in enumerate(header.names) if name or filled[i].any()]
    cells = Cells(
        [header.names[i] for i in kept],
        [columns[i] if is_row.all() else columns[i].filter(pa.array(is_row)) for i in kept],
        Places(source, np.flatnonzero(is_row) + header.row + 1),
        header.delimiter,
    )
    check_rows(cells)
    return cells
