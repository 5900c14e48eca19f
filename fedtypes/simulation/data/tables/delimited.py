"""Reads CSV files as people save them. Rows are numbered as in a spreadsheet."""

import csv
import functools
import io
import re
from collections.abc import Collection

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.charsets import read_utf8
from fedtypes.simulation.data.readers.files import PathLike
from fedtypes.simulation.data.tables.cells import Arrow, Cells, as_mask, pa, pc
from fedtypes.simulation.data.tables.header import Header, find_header
from fedtypes.simulation.data.tables.values import Places

_SAMPLE_BYTES = 2**18
_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


def read_csv(path: PathLike, wanted: Collection[str], delimiter: str | None, encoding: str | None) -> Cells:
    """The cells of a file, as trimmed text. The names of the `wanted` columns help to find the header."""
    if delimiter is not None and not re.fullmatch(r"[\t !#-~]", str(delimiter)):
        raise FedtypesValueError(f"`delimiter` must be one ASCII character, found {delimiter!r}")
    source = str(path)
    header, columns = _split(read_utf8(path, encoding), source, wanted, delimiter)
    filled = [as_mask(pc.not_equal(column, "")) for column in columns]
    is_row = functools.reduce(np.logical_or, filled)
    kept = [i for i, name in enumerate(header.names) if name or filled[i].any()]
    cells = Cells(
        [header.names[i] for i in kept],
        [columns[i] if is_row.all() else columns[i].filter(pa.array(is_row)) for i in kept],
        Places(source, np.flatnonzero(is_row) + header.row + 1),
        header.delimiter,
    )
    _refuse_totals(cells)
    _refuse_second_header(cells)
    return cells


def _split(
    content: bytes, source: str, wanted: Collection[str], delimiter: str | None
) -> tuple[Header, list[Arrow]]:
    start = content[: content.find(b"\n", _SAMPLE_BYTES) + 1 or None].decode()
    header = find_header(start, source, wanted, delimiter)
    offset = len("\n".join(start.split("\n")[: header.line]).encode()) + 1
    body = memoryview(content)[offset:]
    blank_row = re.compile(rb"\n[ \t%s]+(?=\n|\Z)" % re.escape(header.delimiter.encode()))
    columns = (
        _split_quickly(content, offset, header)
        or _split_quickly(blank_row.sub(b"\n", body), 0, header)
        or (_has_clean_quotes(body, header.delimiter) and _parse(body, header, has_line_breaks=True))
        or _split_carefully(body, header, source)
    )
    blanks = {b" ", b"\t"} - {header.delimiter.encode()}
    if not content.isascii() or any(content.find(blank, offset) >= 0 for blank in blanks):
        for i, column in enumerate(columns):  # One by one, so that the table is never held twice.
            columns[i] = pc.utf8_trim_whitespace(column)
    return header, columns


def _split_quickly(content: bytes, offset: int, header: Header) -> list[Arrow] | None:
    """The columns from `offset` on, if each line is one full row or empty. Otherwise None."""
    if b'"' in content and (f'{header.delimiter} "'.encode() in content or content.count(b'"') % 2):
        return None
    columns = _parse(memoryview(content)[offset:], header, has_line_breaks=False)
    # PyArrow lets a stray quote swallow the lines after it.
    lines = content.count(b"\n", offset) + (not content.endswith(b"\n"))
    return columns if columns and len(columns[0]) == lines else None


def _has_clean_quotes(body: memoryview, delimiter: str) -> bool:
    """Whether there are quotes, and each one opens a cell, closes it, or is doubled inside it."""
    text = np.pad(np.frombuffer(body, np.uint8), 1, constant_values=ord("\n"))
    quotes = np.flatnonzero(text == ord('"'))
    outside = np.concatenate([text[quotes[::2] - 1], text[quotes[1::2] + 1]])
    is_clean = np.isin(outside, list(f'{delimiter}\n"'.encode())).all()
    return bool(is_clean and len(quotes) and len(quotes) % 2 == 0)


def _parse(body: memoryview, header: Header, *, has_line_breaks: bool) -> list[Arrow] | None:
    """The columns as PyArrow reads them, or None if it cannot."""
    arrow_csv = require("pyarrow.csv", "data")
    names = [str(i) for i in range(len(header.names))]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(body)),
            arrow_csv.ReadOptions(column_names=names, block_size=2**22),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter, ignore_empty_lines=False, newlines_in_values=has_line_breaks
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return list(table.columns)


def _split_carefully(body: memoryview, header: Header, source: str) -> list[Arrow]:
    """The columns of any valid file, and an error that names the row for any other."""
    text = re.sub(r'(?m)(?<=") +$', "", str(body, "utf-8"))
    reader = csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    columns: list[list[str]] = [[] for _ in header.names]
    named = max(i + 1 for i, name in enumerate(header.names) if name)
    number = header.row
    try:
        for number, row in enumerate(reader, header.row + 1):
            if len(row) != len(columns):
                if "".join(row[len(columns) :]).strip() or (len(row) < named and "".join(row).strip()):
                    raise _uneven_row(source, number, row, header.names[:named])
                row += [""] * len(columns)
            for column, cell in zip(columns, row):
                column.append(cell)
    except csv.Error as error:
        hint = 'close the quote, and write a quote inside a cell as ""'
        raise data_error(
            f"{source}, row {number + 1}: a quoted cell does not end properly ({error})", hint
        ) from error
    return [pa.chunked_array([column], pa.string()) for column in columns]


def _uneven_row(source: str, number: int, row: list[str], names: list[str]) -> FedtypesValueError:
    column = names[len(row)] if len(row) < len(names) else len(names) + 1
    return data_error(
        f"{source}, row {number}, column {column!r}: expected {len(names)} cells, found {len(row)}",
        "give each row a cell for each column, and put quotes around a cell that holds the delimiter",
    )


def _refuse_second_header(cells: Cells) -> None:
    """Files that were joined end to end have one."""
    rows = np.flatnonzero(as_mask(pc.equal(cells.columns[0], cells.names[0])))
    for name, column in zip(cells.names, cells.columns):
        rows = rows[as_mask(pc.equal(column.take(rows), name))] if len(rows) else rows
    if len(rows):
        raise cells.places.error(rows[0], cells.names[0], "the header stands here again", "delete the row")


def _refuse_totals(cells: Cells) -> None:
    """A spreadsheet's row of totals would pass for one more client."""
    if len(cells.places.rows) < 2:
        return
    for name, column in zip(cells.names, cells.columns):
        if text := column[-1].as_py():
            if _TOTALS.fullmatch(text) and as_mask(pc.equal(column, text)).sum() == 1:
                hint = "delete the row, or if it is data move it up"
                raise cells.places.error(-1, name, f"{text!r} looks like a row of totals", hint)
            return
