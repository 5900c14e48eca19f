"""Releases values as the rows of a CSV file."""

import csv
import enum
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.checks import check_integer, check_path
from fedtypes.core.containers import tree_map
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.core.files import accessing, sync, write_atomically
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.program.execution.references import materialize_value
from fedtypes.program.release.managers import ReleaseManager, named_leaves

Row = dict[str, str]
# A spreadsheet takes these for a formula, a number or a date.
_NOT_TEXT = re.compile(r"[\t\r\n]|\s*([-=+@＝＋－＠]|[\d.][-+\d.,:/eE% ]*$)")


class CSVSaveMode(enum.Enum):
    """Whether a release adds to the file, or writes all of it again for file systems that cannot append."""

    APPEND = "append"
    WRITE = "write"


class CSVFileReleaseManager(ReleaseManager):
    """Writes one row for each integer key, and one column for each leaf, such as `train/loss`.

    Columns are added as they appear. Releasing a key replaces the rows from that key on. Arrays are written
    as JSON. Text that a spreadsheet would take for a formula or a number gets a leading apostrophe.
    """

    def __init__(
        self,
        file_path: str | os.PathLike[str],
        save_mode: CSVSaveMode = CSVSaveMode.APPEND,
        key_fieldname: str = "key",
    ) -> None:
        if not isinstance(save_mode, CSVSaveMode):
            raise FedtypesTypeError(f"`save_mode` must be a CSVSaveMode, found {save_mode!r}")
        if not isinstance(key_fieldname, str):
            raise FedtypesTypeError(f"`key_fieldname` must be text, found {key_fieldname!r}")
        if not key_fieldname:
            raise FedtypesValueError("`key_fieldname` must not be empty")
        self._path, self._mode = check_path("file_path", file_path), save_mode
        self._key = _as_text(key_fieldname)
        self._last_key: int | None = None
        self._rewrite(*self._read())

    async def release(self, value: Any, key: int) -> None:
        key = check_integer("key", key)
        leaves = named_leaves(await materialize_value(value))
        row = {_as_text(name or "value"): _cell(leaf) for name, leaf in leaves} | {self._key: str(key)}
        is_next = self._last_key is None or key > self._last_key
        if is_next and self._mode is CSVSaveMode.APPEND and row.keys() <= set(self._columns):
            self._append(_render([_cells(row, self._columns)]))
            self._last_key = key
        else:
            columns, rows = self._read(before=key)
            self._rewrite(list(dict.fromkeys([*columns, *row])), [*rows, row])

    async def flush(self) -> None:
        sync(self._path)

    async def rewind(self, key: int, count: int) -> None:
        if self._last_key is not None and self._last_key > key:
            self._rewrite(*self._read(before=key + 1))
        if (found := len(self._read()[1])) < count:
            message = (
                f"{self._path} has {found} of the {count} rows up to the checkpoint, and the rest are lost"
            )
            warn(message, Code.INCOMPLETE, hint="remove the checkpoints to make them again")

    def _read(self, before: float = float("inf")) -> tuple[list[str], list[Row]]:
        columns, rows = read_rows(self._path) if self._path.exists() else ([], [])
        try:
            if columns and self._key not in columns:
                raise ValueError(f"its columns are {columns}")
            return columns or [self._key], [row for row in rows if int(row[self._key]) < before]
        except ValueError as error:
            raise FedtypesValueError(
                f"{self._path} exists, and has no column {self._key!r} of integers: {error}", Code.FORMAT
            ) from None

    def _rewrite(self, columns: list[str], rows: Sequence[Row]) -> None:
        write_atomically(self._path, _render([columns, *(_cells(row, columns) for row in rows)]))
        self._columns, self._last_key = columns, int(rows[-1][self._key]) if rows else None

    def _append(self, line: bytes) -> None:
        with accessing(self._path):
            size = self._path.stat().st_size
            try:
                with self._path.open("ab") as file:
                    file.write(line)
            except OSError:
                os.truncate(self._path, size)
                raise


def read_rows(path: Path) -> tuple[list[str], list[Row]]:
    """The columns and rows of a file that a manager wrote, without a last row that was cut short."""
    with accessing(path, "read"):
        text = path.read_bytes().decode("utf-8-sig", errors="replace")
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    columns, *lines = [line for line in csv.reader(io.StringIO(text, newline="")) if line] or [[]]
    is_whole = text.endswith("\n") and text.count('"') % 2 == 0
    return columns, [dict(zip(columns, line)) for line in (lines if is_whole else lines[:-1])]


def write_rows(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Writes a whole table of text and numbers, atomically."""
    write_atomically(path, render_rows(rows))


def render_rows(rows: Iterable[Iterable[Any]]) -> bytes:
    """A table as CSV, in which a spreadsheet takes no text for a formula or a number."""
    return _render([_as_text(x) if isinstance(x, str) else x for x in row] for row in rows)


def _cells(row: Mapping[str, str], columns: Sequence[str]) -> list[str]:
    return [row.get(column, "") for column in columns]


def _render(lines: Iterable[Sequence[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode(errors="replace")


def _cell(leaf: Any) -> str:
    if isinstance(leaf, Dataset):
        return json.dumps([_plain(element) for element in leaf], ensure_ascii=False)
    array = np.asarray(leaf)
    if array.ndim:
        return json.dumps(_plain(array), ensure_ascii=False)
    if array.dtype.kind in "biuf" or isinstance(leaf, int):
        return str(array[()])
    return _as_text(leaf.decode(errors="replace") if isinstance(leaf, bytes) else str(leaf))


def _plain(value: Any) -> Any:
    leaves = dict(named_leaves(tree_map(np.asarray, value)))
    lists = {name: (x.astype(str) if x.dtype.kind == "S" else x).tolist() for name, x in leaves.items()}
    return lists.get("", lists)


def _as_text(text: str) -> str:
    return f"'{text}" if _NOT_TEXT.match(text) else text
