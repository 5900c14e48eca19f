"""Finds a CSV file's delimiter and header, from its first rows."""

import collections
import csv
import io
import itertools
from collections.abc import Collection, Sequence

import attrs

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.marks import MISSING_NUMBERS, NUMBER
from fedtypes.simulation.data.tables.names import plain

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 100


@attrs.frozen
class Header:
    """The row that names the columns.

    Attributes:
        row: Its number, from 1. It is 0 if the file has no such row.
        line: The number of its last line, which differs if a cell has a line break.
    """

    delimiter: str
    names: list[str]
    row: int
    line: int


def find_header(start: str, source: str, wanted: Collection[str], delimiter: str | None) -> Header:
    """The header in `start`, the first lines of a file that should have the `wanted` columns."""
    keys = {plain(name) for name in wanted}
    samples = [_Sample.of(start, mark, keys) for mark in ([delimiter] if delimiter else _DELIMITERS)]
    sample = max(samples, key=_Sample.merit)
    if not any(sample.names):
        raise data_error(f"{source} has no header and no rows")
    sample.check(source)
    return Header(sample.delimiter, sample.names, sample.header + 1, sample.lines[sample.header])


def supplied_header(start: str, source: str, names: Sequence[str], delimiter: str | None) -> Header:
    """The header of a file whose columns the user names. A row of these very names is taken for one."""
    keys = [plain(name) for name in names]
    samples = [_Sample.of(start, mark, set(keys)) for mark in ([delimiter] if delimiter else _DELIMITERS)]
    for sample in samples:
        if [plain(name) for name in sample.names[: _width(sample.names)]] == keys:
            return Header(sample.delimiter, list(names), sample.header + 1, sample.lines[sample.header])

    def merit(sample: _Sample) -> tuple[int, bool, int]:
        """Where commas and another delimiter fit alike, the commas are decimal marks."""
        fitting = [row for row in sample.rows if _width(row) <= len(names) <= len(row)]
        is_other = sample.delimiter != "," and any(len(row) > 1 for row in fitting)
        return len(fitting), is_other, sum(map(len, sample.rows))

    best = max(samples, key=merit)
    number, first = next(((i + 1, row) for i, row in enumerate(best.rows) if any(row)), (0, []))
    if _width(first) == 1 and len(names) > 2 and _width(max(best.rows, key=_width)) > 1:
        problem = f"{source}, row {number}: {first[0]!r} stands alone, like a title"
        raise data_error(problem, "delete the row, or if it is data move it down")
    return Header(best.delimiter, list(names), 0, 0)


@attrs.frozen
class _Sample:
    """The first rows as one delimiter splits them, and the likeliest header among them."""

    delimiter: str
    rows: list[list[str]]
    lines: list[int]
    header: int
    matches: int

    @staticmethod
    def of(start: str, delimiter: str, keys: set[str]) -> "_Sample":
        reader = csv.reader(io.StringIO(start), delimiter=delimiter, skipinitialspace=True)
        rows, lines = [], []
        try:
            for row in itertools.islice(reader, _SAMPLE_ROWS):
                rows.append([cell.strip() for cell in row])
                lines.append(reader.line_num)
        except csv.Error:
            pass  # A cell too long for a header. If it is a fault, reading the rows will report it.
        rows = rows or [[]]
        matches = [len(keys.intersection(map(plain, row))) for row in rows]
        widths = [_width(row) for row in rows]
        counts = collections.Counter(filter(None, widths))
        usual = max(counts, key=lambda width: (counts[width], width), default=0)
        # A title has fewer cells than the table, though a spreadsheet pads it with empty ones.
        header = max(range(len(rows)), key=lambda i: (matches[i], min(widths[i], usual), -i))
        return _Sample(delimiter, rows, lines, header, matches[header])

    @property
    def names(self) -> list[str]:
        return self.rows[self.header]

    @property
    def body(self) -> list[list[str]]:
        return [row for row in self.rows[self.header + 1 :] if any(row)]

    def merit(self) -> tuple[float, ...]:
        fitting = sum(_width(row) <= len(self.names) and len(row) >= _width(self.names) for row in self.body)
        return (
            self.matches,
            len(self.names) > 1,
            fitting / (len(self.body) or 1),
            -self.header,
            len(self.names),
        )

    def check(self, source: str) -> None:
        """Refuses to take a row of data for the header, or for a title."""
        first = self.body[0] if self.body else []
        for i in range(self.header + (not self.matches)):
            if _are_alike(self.rows[i], first) and not (i < self.header and _width(first) < 3):
                raise data_error(
                    f"{source}, row {i + 1}: this looks like data, and no header stands above it",
                    "start the file with a row that names the columns, or give them as `names=[...]`",
                )


def _width(row: list[str]) -> int:
    """The number of cells up to the last that is not empty."""
    return max((i + 1 for i, cell in enumerate(row) if cell), default=0)


def _are_alike(row: list[str], other: list[str]) -> bool:
    """Whether two rows have numbers, and in the same columns. A missing value may be of either kind."""
    pairs = [pair for pair in zip(row, other) if MISSING_NUMBERS.isdisjoint(pair)]
    kinds = [(bool(NUMBER.fullmatch(a)), bool(NUMBER.fullmatch(b))) for a, b in pairs]
    return _width(row) == _width(other) and (True, True) in kinds and all(a == b for a, b in kinds)
