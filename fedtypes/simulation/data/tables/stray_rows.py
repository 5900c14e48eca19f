"""Finds the rows of a CSV file that are no data: a second header, and a last row of totals."""

import re

import numpy as np

from fedtypes.core.errors import Code, warn
from fedtypes.simulation.data.marks import NUMBER
from fedtypes.simulation.data.tables import numerals
from fedtypes.simulation.data.tables.cells import Arrow, Cells, as_mask, pa, pc

_TOTALS = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
_ROUNDING = 0.05  # A spreadsheet adds up the exact values, and saves the rounded ones.


def check_rows(cells: Cells) -> None:
    """Raises for a row that would pass for one more client or example."""
    _refuse_second_header(cells)
    if len(cells.places.rows) > 1:
        _refuse_totals(cells)


def _refuse_second_header(cells: Cells) -> None:
    """Files that were joined end to end have one."""
    rows = np.flatnonzero(as_mask(pc.equal(cells.columns[0], cells.names[0])))
    for name, column in zip(cells.names, cells.columns):
        rows = rows[as_mask(pc.equal(column.take(rows), name))] if len(rows) else rows
    if len(rows):
        raise cells.places.error(rows[0], cells.names[0], "the header stands here again", "delete the row")


def _refuse_totals(cells: Cells) -> None:
    last = [column[-1].as_py() for column in cells.columns]
    first = next(i for i, text in enumerate(last) if text)
    name, word = cells.names[first], last[first]
    if not _TOTALS.fullmatch(word) or as_mask(pc.equal(cells.columns[first], word)).sum() > 1:
        return
    problem, hint = f"{word!r} looks like a row of totals", "delete the row, or if it is data move it up"
    verdicts = [_ends_in_its_sum(x) for x, text in zip(cells.columns, last) if NUMBER.match(text)]
    if verdicts.count(True) >= max(verdicts.count(False), 1):
        raise cells.places.error(-1, name, problem, hint)
    if word.lower() != "sum" or not all(last):  # Sum is a surname.
        place = cells.places.describe(-1, name)
        warn(
            f"{place}: {problem}, and was read as data since it holds no sums", Code.DOUBTFUL_DATA, hint=hint
        )


def _ends_in_its_sum(text: Arrow) -> bool | None:
    """Whether the last cell is the sum of the others, with either decimal mark. Zeros show nothing."""
    verdict = None
    for mark in ".,":
        numbers = numerals.parse_numbers(numerals.without_missing(text), mark).cast(pa.float64(), safe=False)
        total, last = pc.sum(numbers[:-1]).as_py(), numbers[-1].as_py()
        if last is not None and total is not None and (last or total):
            verdict = verdict or abs(total - last) <= _ROUNDING * abs(last)
    return verdict
