"""How people write numbers, blanks and missing values in their data."""

import re
import unicodedata
from collections.abc import Collection

NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*(e[+-]?\d+)?", re.IGNORECASE)

# `None`, `Nan` and `Null` may be a class or a name, so they are missing only among numbers.
_MISSING_TEXTS = frozenset(["", "?", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null"])
MISSING_NUMBERS = _MISSING_TEXTS | {
    case(word) for word in (*_MISSING_TEXTS, "none") for case in (str.lower, str.upper, str.title)
}
_SPACE = re.compile("[\u00a0\u2000-\u200a\u202f\u205f\u3000]")
_WITHOUT_WIDTH = "\u200b\u2060\ufeff"


def trimmed(text: str) -> str:
    """`text` without blanks around it, and with one way to store a space or an accent."""
    if text.isascii():
        return text.strip()
    return _SPACE.sub(" ", unicodedata.normalize("NFC", text)).strip(f" \t\r\n{_WITHOUT_WIDTH}")


def missing_among(texts: Collection[str]) -> set[str]:
    """Which of the different ids or labels in a column stand for a missing one."""
    marks = {text for text in texts if text in MISSING_NUMBERS}
    if marks <= {""}:
        return marks
    others = [text for text in texts if text not in marks]
    if others and all(map(NUMBER.fullmatch, others)):
        return marks
    return (marks & _MISSING_TEXTS) - _spellings_of_a_code(others)


def _spellings_of_a_code(others: list[str]) -> set[str]:
    """`NA` is Namibia among `DE` and `US`, and North America among `EU` and `APAC`."""
    upper, lower = (sum(bool(re.fullmatch(x, text)) for text in others) for x in ("[A-Z]{2}", "[a-z]{2}"))
    are_regions = upper and "YES" not in others and all(re.fullmatch("[A-Z]{2,5}", text) for text in others)
    if not others or are_regions or 2 * upper > len(others):
        return {"NA"}
    return {"na"} if 2 * lower > len(others) else set()
