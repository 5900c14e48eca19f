"""Reads numbers from text, with a decimal point or a decimal comma."""

import re
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from fedtypes.simulation.data.marks import MISSING_NUMBERS
from fedtypes.simulation.data.tables.cells import Arrow, as_mask, pa, pc
from fedtypes.simulation.data.tables.values import Places

_OTHER_MARK = {".": ",", ",": "."}
_USUAL_MARK = {None: ".", ",": ".", ";": ","}  # By delimiter. Semicolons serve where the comma is taken.
_HEAD = 1000
_EXACT_FLOATS = 2**53  # From here on, float64 lacks some integers.


def _pattern(decimal: str) -> str:
    point, group = re.escape(decimal), f"[{_OTHER_MARK[decimal]} '’]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"(?i)^[+-]?({whole}({point}\d*)?|{point}\d+)(e[+-]?\d+)?$"


def without_missing(text: Arrow) -> Arrow:
    """`text`, with a null for each word that stands for a missing number."""
    missing = pc.is_in(text, pa.array(sorted(MISSING_NUMBERS), text.type))
    return pc.if_else(missing, None, text) if pc.any(missing).as_py() else text


def is_number(text: Arrow, decimal: str) -> np.ndarray:
    """Which cells are numbers with this decimal mark."""
    return np.asarray(as_mask(pc.match_substring_regex(_in_ascii(text), _pattern(decimal))))


def is_mostly_numbers(text: Arrow) -> bool:
    """Whether a column is meant to hold numbers, to judge by cells from all over it."""
    present = text.drop_null()
    sample = present.take(np.arange(0, len(present), len(present) // _HEAD + 1))
    return bool(2 * np.sum(is_number(sample, ".") | is_number(sample, ",")) >= len(sample))


def find_decimal(columns: Mapping[str, Arrow], delimiter: str | None, places: Places) -> str:
    """The decimal mark that the `columns` of numbers show. `1.234` alone shows none."""
    for sample in (_HEAD, None):
        votes = 0
        for text in columns.values():
            marked = text[:sample].filter(_has_mark(text[:sample]))
            votes += int(is_number(marked, ".").sum()) - int(is_number(marked, ",").sum())
        if votes:
            return "." if votes > 0 else ","
    usual = _USUAL_MARK.get(delimiter)
    for name, text in columns.items():
        doubtful = pc.match_substring(text, _OTHER_MARK[usual]) if usual else _has_mark(text)
        for row in np.flatnonzero(as_mask(doubtful))[:_HEAD].tolist():
            if is_number(text[row : row + 1], ".") and is_number(text[row : row + 1], ","):
                problem = f"{text[row].as_py()!r} is ambiguous: its mark may set off decimals or thousands"
                raise places.error(row, name, problem, 'give `decimal="."` or `decimal=","`')
    return usual or "."


def parse_numbers(text: Arrow, decimal: str, is_whole: bool = False) -> Arrow:
    """Integers if all cells are, and otherwise floats. A cell that is no number becomes null.

    If the column `is_whole`, no digit is lost to floats, though a cell is written as 5.0 or 1e3.
    """
    if not pc.any(pc.match_substring(text, _OTHER_MARK[decimal])).as_py():
        plain = _as_numbers(text if decimal == "." else pc.replace_substring(text, ",", "."), is_whole)
        if plain is not None:
            return plain
    digits = pc.if_else(pa.array(is_number(text, decimal)), _in_ascii(text), None)
    digits = pc.replace_substring_regex(digits, f"[{_OTHER_MARK[decimal]} '’]", "")
    return _as_numbers(pc.replace_substring(digits, ",", "."), is_whole)


def parse_booleans(text: Arrow) -> Arrow | None:
    """The column's truth values, or None if it holds anything else."""
    words = pa.array(["true", "false"], text.type)
    for sample in (_HEAD, None):
        lower = pc.ascii_lower(text[:sample])
        if not pc.all(pc.is_in(lower.drop_null(), words), min_count=0 if sample else 1).as_py():
            return None
    return pc.equal(lower, "true")


def _has_mark(text: Arrow) -> Arrow:
    return pc.or_(pc.match_substring(text, "."), pc.match_substring(text, ","))


def _in_ascii(text: Arrow) -> Arrow:
    """With plain characters for wide digits, no-break spaces and the typographic minus."""
    return pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "−", "-")


def _as_numbers(text: Arrow, is_whole: bool) -> Arrow | None:
    # Floats first, because the cast to integers also takes hexadecimal.
    floats = _cast(text, pa.float64())
    if floats is None:
        return None
    if pc.any(pc.starts_with(text, "+")).as_py():
        text = pc.ascii_ltrim(text, "+")
    if integers := _cast(text, pa.int64()):
        return integers
    is_rounded = is_whole and (pc.max(pc.abs(floats)).as_py() or 0) >= _EXACT_FLOATS
    return _exact_integers(text) if is_rounded else floats


def _exact_integers(text: Arrow) -> Arrow:
    """With a null for each cell that is no integer of 64 bits."""
    numbers = [Decimal(cell or "NaN") for cell in text.to_pylist()]
    is_signed = any(x.is_finite() and x < 0 for x in numbers)
    low, high = (-(2**63), 2**63) if is_signed else (0, 2**64)
    kept = [int(x) if x.is_finite() and low <= x < high and x == int(x) else None for x in numbers]
    return pa.chunked_array([kept], pa.int64() if is_signed else pa.uint64())


def _cast(text: Arrow, type_: Arrow) -> Arrow | None:
    try:
        text[:_HEAD].cast(type_)  # A cast that fails is slow, so it should fail early.
        return text.cast(type_)
    except pa.ArrowInvalid:
        return None
