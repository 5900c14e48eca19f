"""Splits the rows of a CSV file into columns. Rows are numbered as in a spreadsheet."""

import csv
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.tables.cells import Arrow, pa, pc
from fedtypes.simulation.data.tables.header import Header

_QUOTED = rb'"(?:[^"]++|"")*+"'


def split(content: bytes, offset: int, header: Header, source: str) -> list[Arrow]:
    """The rows from `offset` on as columns of trimmed text, with a cell for every row, blank ones too."""
    columns = _split_regular(content, offset, header) or _split_any(content[offset:], header, source)
    blanks = {b" ", b"\t"} - {header.delimiter.encode()}
    if not content.isascii() or any(content.find(blank, offset) >= 0 for blank in blanks):
        for i, column in enumerate(columns):  # One by one, so that the table is never held twice.
            columns[i] = pc.utf8_trim_whitespace(column)
    return columns


def _split_regular(content: bytes, offset: int, header: Header) -> list[Arrow] | None:
    """The columns if each line is one full row or empty, as in most files. PyArrow can then use threads."""
    has_quotes, is_spaced = content.find(b'"', offset) >= 0, header.delimiter == " "
    if has_quotes and (
        content.count(b'"', offset) % 2 or (not is_spaced and content.find(b' "', offset) >= 0)
    ):
        return None
    try:
        table = _parse(memoryview(content)[offset:], header)
    except pa.ArrowInvalid:
        return None
    # PyArrow lets a stray quote swallow the lines after it.
    if has_quotes and table.num_rows != content.count(b"\n", offset) + (not content.endswith(b"\n")):
        return None
    # A space at the end of the header makes room for one at the start of a row.
    unnamed = [column for name, column in zip(header.names, table.columns) if is_spaced and not name]
    return None if any(pc.any(pc.not_equal(x, "")).as_py() for x in unnamed) else list(table.columns)


def _split_any(body: bytes, header: Header, source: str) -> list[Arrow]:
    """The columns of any valid file, and an error that names the row for any other."""
    if header.delimiter == " ":  # Where the rows are uneven, spaces align the cells and mark no empty ones.
        body = re.sub(rb"(?<![^\n ])(?:(%s)| +)" % _QUOTED, rb"\1", body)
    if b'"' in body:
        body = _with_plain_quotes(body, header, source)
    uneven: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        uneven[row.number] = row.text
        return "skip"

    try:
        table = _parse(body, header, set_aside)
        rows = [_evened(text, header, f"{source}, row {header.row + at}") for at, text in uneven.items()]
    except (pa.ArrowInvalid, csv.Error) as error:
        raise data_error(f"cannot read {source} as CSV: {error}") from error
    if rows:
        is_uneven = np.zeros(table.num_rows + len(rows), bool)
        is_uneven[np.array(list(uneven)) - 1] = True
        order = np.where(is_uneven, table.num_rows + np.cumsum(is_uneven), np.cumsum(~is_uneven)) - 1
        table = pa.concat_tables([table, pa.table(list(zip(*rows)), schema=table.schema)]).take(order)
    return list(table.columns)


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


def _parse(body: bytes | memoryview, header: Header, on_uneven: Callable[[Any], str] | None = None) -> Any:
    """A table of text. With `on_uneven`, a row may have any number of cells, and of lines."""
    arrow_csv = require("pyarrow.csv", "data")
    names = [str(i) for i in range(len(header.names))]
    return arrow_csv.read_csv(
        pa.BufferReader(pa.py_buffer(body or b"\n")),
        # With threads, PyArrow does not know the numbers of rows.
        arrow_csv.ReadOptions(column_names=names, block_size=2**22, use_threads=on_uneven is None),
        arrow_csv.ParseOptions(
            delimiter=header.delimiter,
            ignore_empty_lines=False,
            newlines_in_values=on_uneven is not None,
            invalid_row_handler=on_uneven,
        ),
        arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )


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
