"""Reads the times that clients were recorded to take. Unlike a table, a trace needs no extra."""

import csv
import io
import math
import re
from collections.abc import Iterator

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.marks import trimmed
from fedtypes.simulation.data.readers.charsets import read_utf8
from fedtypes.simulation.data.readers.files import PathLike
from fedtypes.simulation.data.tables.header import Header, find_header
from fedtypes.simulation.data.tables.names import plain

_COLUMNS = ("client_id", "seconds")
_EITHER_MARK = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_trace(path: PathLike, encoding: str | None) -> dict[str, list[float]]:
    """The seconds of each visit, by client id."""
    text = read_utf8(path, encoding).decode()
    header = find_header(text, str(path), _COLUMNS, None) if text.strip() else Header(",", [], 1, 1)
    visits = list(_visits(text, header, path))
    mark = _decimal_mark([cell for _, _, cell in visits], header.delimiter)
    seconds: dict[str, list[float]] = {}
    for place, client_id, cell in visits:
        if mark is None and _EITHER_MARK.fullmatch(cell):
            problem = f"{cell!r} is ambiguous: its mark may set off decimals or thousands"
            raise data_error(f"{place}: {problem}", "use one decimal mark, and none between thousands")
        try:
            value = float(cell.replace(",", ".") if mark != "." else cell)
        except ValueError:
            raise data_error(f"{place}: could not convert {cell!r} to a number") from None
        if not 0 <= value < math.inf:
            raise data_error(f"{place}: {value} is no number of seconds")
        seconds.setdefault(client_id, []).append(value)
    return seconds


def _visits(text: str, header: Header, path: PathLike) -> Iterator[tuple[str, str, str]]:
    """The place, the id and the seconds of each row that is not blank."""
    names = [plain(name) for name in header.names]
    if any(names.count(name) != 1 for name in _COLUMNS):
        problem = f"it needs the columns client_id and seconds, once each, and has {header.names}"
        raise data_error(f"{path}, line {header.line}: {problem}")
    rows = csv.reader(io.StringIO(text), delimiter=header.delimiter, skipinitialspace=True)
    try:
        for row in rows:
            cells, place = [trimmed(cell) for cell in row], f"{path}, line {rows.line_num}"
            if rows.line_num <= header.line or not any(cells):
                continue
            if any(cells[len(names) :]):
                raise data_error(f"{place}: expected {len(names)} cells, found {len(cells)}")
            named = dict(zip(names, cells))
            if not named.get("client_id"):
                raise data_error(f"{place}: the client id is missing")
            yield place, named["client_id"], named.get("seconds", "")
    except csv.Error as error:
        raise data_error(f"{path}, line {rows.line_num}: {error}") from None


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """The one mark in use, if a cell or the delimiter shows that it sets off decimals."""
    marks = {mark for mark in ".," for cell in cells if mark in cell}
    is_shown = any(marks & set(cell) and not _EITHER_MARK.fullmatch(cell) for cell in cells)
    is_usual = (delimiter, *marks) in ((",", "."), (";", ","))
    return marks.pop() if len(marks) == 1 and (is_shown or is_usual) else None
