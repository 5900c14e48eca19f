"""Reads CSV files as people save them. Rows are numbered as in a spreadsheet."""

import csv
import functools
import re
from collections.abc import Collection
from typing import Any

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
_QUOTED = rb'"(?:[^"]++|"")*+"'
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
    body: bytes | memoryview = memoryview(content)[offset:]
    if content.find(b'"', offset) >= 0:
        body = _with_plain_quotes(content[offset:], header, source)
    columns = _parse(body, header, source)
    blanks = {b" ", b"\t"} - {header.delimiter.encode()}
    if not content.isascii() or any(content.find(blank, offset) >= 0 for blank in blanks):
        for i, column in enumerate(columns):  # One by one, so that the table is never held twice.
            columns[i] = pc.utf8_trim_whitespace(column)
    return header, columns


def _with_plain_quotes(body: bytes, header: Header, source: str) -> bytes:
    """The rows without spaces before a quoted cell, where PyArrow would take the quotes for text.

    It refuses a stray quote, which PyArrow would let swallow the lines after it.
    """
    inside = rb"[^\n%s]" % re.escape(header.delimiter.encode())  # Any character that does not end a cell.
    padding = b"" if header.delimiter == " " else b" *+"
    quoted_cell = re.compile(rb"(?<!%s)%s(%s)" % (inside, padding, _QUOTED))
    if b' "' in body:
        body = quoted_cell.sub(rb"\1", body)
    # Other text, a quote within a cell, a quotation on one line, or a whole cell of several lines.
    parts = rb'[^"]++|(?<=%s)"|"(?:[^"\n]++|"")*+"|%s%s(?!%s)' % (inside, _QUOTED, padding, inside)
    sound = re.match(rb"(?:%s)*+" % parts, body)
    if sound and sound.end() < len(body):
        row = header.row + 1 + quoted_cell.sub(b"", body[: sound.end()]).count(b"\n")
        hint = 'close the quote, and write a quote inside a cell as ""'
        raise data_error(f"{source}, row {row}: a quoted cell does not end properly", hint)
    return body


def _parse(body: bytes | memoryview, header: Header, source: str) -> list[Arrow]:
    """The columns, with a cell for every row, blank ones too."""
    arrow_csv = require("pyarrow.csv", "data")
    names = [str(i) for i in range(len(header.names))]
    uneven: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
        return "skip"

    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(pa.py_buffer(body or b"\n")),
            # With threads, PyArrow does not know the numbers of rows.
            arrow_csv.ReadOptions(column_names=names, block_size=2**22, use_threads=False),
            arrow_csv.ParseOptions(
                delimiter=header.delimiter,
                ignore_empty_lines=False,
                newlines_in_values=True,
                invalid_row_handler=set_aside,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        rows = [_evened(text, header, f"{source}, row {header.row + at}") for at, text in uneven.items()]
    except (pa.ArrowInvalid, csv.Error) as error:
        raise data_error(f"cannot read {source} as CSV: {error}") from error
    if rows:
        is_uneven = np.zeros(table.num_rows + len(rows), bool)
        is_uneven[np.array(list(uneven)) - 1] = True
        order = np.where(is_uneven, table.num_rows + np.cumsum(is_uneven), np.cumsum(~is_uneven)) - 1
        table = pa.concat_tables([table, pa.table(list(zip(*rows)), schema=table.schema)]).take(order)
    return list(table.columns)


def _evened(text: str, header: Header, place: str) -> list[str]:
    """The cells of a row that is longer or shorter than the header. It may differ only by empty cells."""
    row, width = (
        next(csv.reader([text], delimiter=header.delimiter, skipinitialspace=True)),
        len(header.names),
    )
    named = max(i + 1 for i, name in enumerate(header.names) if name)
    if "".join(row[width:]).strip() or (len(row) < named and "".join(row).strip()):
        column = header.names[len(row)] if len(row) < named else named + 1
        raise data_error(
            f"{place}, column {column!r}: expected {named} cells, found {len(row)}",
            "give each row a cell for each column, and put quotes around a cell that holds the delimiter",
        )
    return (row + [""] * width)[:width]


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
