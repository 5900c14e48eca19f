"""Reads numbers from text, with a decimal point or a decimal comma."""

import re
from collections.abc import Mapping

import numpy as np

from fedtypes.simulation.data.tables.cells import Arrow, Cells, as_mask, pa, pc

_OTHER_MARK = {".": ",", ",": "."}
_USUAL_MARK = {None: ".", ",": ".", ";": ","}  # By delimiter. Semicolons serve where the comma is taken.
_HEAD = 1000
_MISSING = ["na", "n/a", "#n/a", "nan", "null", "none", "?"]
_MISSING_SPELLINGS = [
    "",
    "NaN",
    *(case(word) for word in _MISSING for case in (str.lower, str.upper, str.title)),
]


def _pattern(decimal: str) -> str:
    point, group = re.escape(decimal), f"[{_OTHER_MARK[decimal]} '’]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    return rf"(?i)^[+-]?({whole}({point}\d*)?|{point}\d+)(e[+-]?\d+)?$"


def without_missing(text: Arrow) -> Arrow:
    """`text`, with a null for each word that stands for a missing number."""
    missing = pc.is_in(text, pa.array(_MISSING_SPELLINGS, text.type))
    return pc.if_else(missing, None, text) if pc.any(missing).as_py() else text


def is_number(text: Arrow, decimal: str) -> np.ndarray:
    """Which cells are numbers with this decimal mark."""
    return np.asarray(as_mask(pc.match_substring_regex(_in_ascii(text), _pattern(decimal))))


def is_mostly_numbers(text: Arrow) -> bool:
    """Whether a column is meant to hold numbers, to judge by cells from all over it."""
    present = text.drop_null()
    sample = present.take(np.arange(0, len(present), len(present) // _HEAD + 1))
    return bool(2 * np.sum(is_number(sample, ".") | is_number(sample, ",")) >= len(sample))


def find_decimal(cells: Cells, columns: Mapping[str, Arrow]) -> str:
    """The decimal mark that the `columns` of numbers show. `1.234` alone shows none."""
    for sample in (_HEAD, None):
        votes = 0
        for text in columns.values():
            marked = text[:sample].filter(_has_mark(text[:sample]))
            votes += int(is_number(marked, ".").sum()) - int(is_number(marked, ",").sum())
        if votes:
            return "." if votes > 0 else ","
    usual = _USUAL_MARK.get(cells.delimiter)
    for name, text in columns.items():
        doubtful = pc.match_substring(text, _OTHER_MARK[usual]) if usual else _has_mark(text)
        for row in np.flatnonzero(as_mask(doubtful))[:_HEAD].tolist():
            if is_number(text[row : row + 1], ".") and is_number(text[row : row + 1], ","):
                problem = f"{text[row].as_py()!r} is ambiguous: its mark may set off decimals or thousands"
                raise cells.places.error(row, name, problem, 'give `decimal="."` or `decimal=","`')
    return usual or "."


def parse_numbers(text: Arrow, decimal: str) -> Arrow:
    """Integers if all cells are, and otherwise floats. A cell that is no number becomes null."""
    if not pc.any(pc.match_substring(text, _OTHER_MARK[decimal])).as_py():
        plain = _as_numbers(text if decimal == "." else pc.replace_substring(text, ",", "."))
        if plain is not None:
            return plain
    digits = pc.if_else(pa.array(is_number(text, decimal)), _in_ascii(text), None)
    digits = pc.replace_substring_regex(digits, f"[{_OTHER_MARK[decimal]} '’]", "")
    return _as_numbers(pc.replace_substring(digits, ",", "."))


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


def _as_numbers(text: Arrow) -> Arrow | None:
    # Floats first, because the cast to integers also takes hexadecimal.
    floats = _cast(text, pa.float64())
    if floats is None:
        return None
    if pc.any(pc.starts_with(text, "+")).as_py():
        text = pc.ascii_ltrim(text, "+")
    return _cast(text, pa.int64()) or floats


def _cast(text: Arrow, type_: Arrow) -> Arrow | None:
    try:
        text[:_HEAD].cast(type_)  # A cast that fails is slow, so it should fail early.
        return text.cast(type_)
    except pa.ArrowInvalid:
        return None
