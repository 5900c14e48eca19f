"""Reads text files in the encodings that editors and spreadsheets save."""

import math
import re

import charset_normalizer

from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike, read_bytes

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}
_HINT = 'save it as UTF-8, or name its encoding, as in `encoding="cp1250"`'


def read_utf8(path: PathLike, encoding: str | None = None) -> bytes:
    """A text file as UTF-8, with Unix line ends and no byte-order mark."""
    content = read_bytes(path)
    for magic, kind in _BINARY_FORMATS.items():
        if content.startswith(magic):
            raise data_error(f"{path} is {kind}, and not a text file")
    if encoding is not None or not content.isascii() or b"\0" in content[:4]:
        content = _decode(content, path, encoding).removeprefix("\ufeff").encode()
    if b"\r" in content:
        content = content.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if b"\0" in content:
        row = content.count(b"\n", 0, content.index(b"\0")) + 1
        raise data_error(f"{path}, row {row}: there is a NUL character, which text does not have", _HINT)
    return content.removesuffix(b"\x1a")  # Old Windows tools end a file with Ctrl-Z.


def _decode(content: bytes, path: PathLike, encoding: str | None) -> str:
    try:
        return content.decode(encoding or _encoding_of(content, path))
    except LookupError:
        raise FedtypesValueError(f"there is no text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        row = content.count(b"\n", 0, error.start) + 1
        problem = f"not {encoding}" if encoding else "neither Unicode nor Windows-1252"
        raise data_error(f"{path}, row {row}: the text is {problem}", _HINT) from None


def _encoding_of(content: bytes, path: PathLike) -> str:
    """The encoding that fits. If none does it is UTF-8, so that decoding shows where."""
    # A table is no prose, so however odd its text looks, that counts against no encoding.
    matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(matches, key=_rank, default=None)
    if match is not None and match.encoding == "cp1252":
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(match))
        warn(
            f"{path} is not UTF-8, and was read as Windows-1252. If {word and word[0]!r} is wrong, {_HINT}",
            Code.DOUBTFUL_DATA,
        )
    return "utf_8" if match is None else match.encoding


def _rank(match: charset_normalizer.CharsetMatch) -> tuple[int, ...]:
    """Most bytes fit several encodings. A wrong width or byte order shows in the first characters."""
    start = str(match)[:2]
    return not match.bom, "\0" in start, not start[:1].isascii(), _ENCODINGS.index(match.encoding)
