"""Reads text files in the encodings that editors and spreadsheets save."""

import codecs
import re

from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike, read_bytes

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY_FORMATS = {
    b"PK\x03\x04": "a workbook or an archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}
# Western text has neither long runs of accented letters, nor these signs inside words, nor UTF-8's pairs.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{3}|[\x80-\xff]{4}|[\xa3\xa5\xb1\xb3\xb9\xbc-\xbf](?<=[a-z].)[a-z]|[\xc2\xc3][\x80-\xbf]"
)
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
    known = encoding or _evident_encoding(content)
    try:
        return content.decode(known or "utf-8")
    except LookupError:
        raise FedtypesValueError(f"there is no text encoding {encoding!r}") from None
    except UnicodeDecodeError as error:
        if known:
            raise _undecodable(content, path, error.start, f"the text is not {known}") from None
        if _NOT_WESTERN.search(content):
            raise _undecodable(
                content, path, error.start, "the text is neither UTF-8 nor Windows-1252"
            ) from None
    return _decode(content, path, "cp1252")


def _evident_encoding(content: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if content.startswith(mark):
            return encoding
    return {0: "utf-16-be", 1: "utf-16-le"}.get(content.find(b"\0", 0, 2))


def _undecodable(content: bytes, path: PathLike, position: int, problem: str) -> FedtypesValueError:
    row = content.count(b"\n", 0, position) + 1
    return data_error(f"{path}, row {row}: {problem}", _HINT)
