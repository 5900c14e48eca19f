"""Downloads and unpacks files into the cache. None is ever stored in part."""

import contextlib
import hashlib
import lzma
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.files import cache_folder
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import read_bytes, reading

_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**20
# Above the largest data set's, so that a server that never stops does not fill the disk.
_MOST_BYTES, _MOST_UNPACKED_BYTES = 2**30, 2**33
_BY_HAND = "fetch the files in another way, and give their `folder` or `path`"


def cached_download(url: str, name: str, sha256: str, *, of_content: bool = False) -> Path:
    """The file `name` in the cache. It is fetched unless it is there and has the checksum.

    With `of_content`, that is the checksum after decompression, for files that mirrors compress differently.
    """
    path = _in_cache(name)
    if not _has_checksum(path, sha256, of_content):
        with _storing(path) as partial:
            _write(partial, _chunks(lambda: _connect(url), f"cannot download {url}", _MOST_BYTES, _BY_HAND))
            if not _has_checksum(partial, sha256, of_content):
                raise data_error(
                    f"the download of {url} has the wrong checksum", "try again, or another `url`"
                )
    return path


def cached_lzma_download(url: str, name: str) -> Path:
    """The unpacked content of an LZMA file that has no published checksum. The format's own is checked."""
    # With nothing to compare them by, one mirror's file must not stand in for another's.
    origin = hashlib.sha256(url.encode()).hexdigest()
    return _unpacked(lambda: _connect(url), origin, name, f"cannot download {url}", _BY_HAND)


def cached_lzma(archive: Path, name: str) -> Path:
    """The unpacked content of a local LZMA file."""
    with reading(archive):
        origin = _sha256(archive)
    return _unpacked(lambda: archive.open("rb"), origin, name, f"cannot unpack {archive}", None)


def _unpacked(open_: Callable[[], Any], origin: str, name: str, problem: str, hint: str | None) -> Path:
    @contextlib.contextmanager
    def unpacking() -> Iterator[Any]:
        with open_() as packed, lzma.open(packed) as content:
            yield content

    path = _in_cache(f"unpacked/{origin[:16]}/{name}")
    if not os.path.isfile(path):
        with _storing(path) as partial:
            _write(partial, _chunks(unpacking, problem, _MOST_UNPACKED_BYTES, hint))
    return path


def _in_cache(name: str) -> Path:
    return cache_folder() / "datasets" / name


@contextlib.contextmanager
def _storing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which becomes `path` if the block succeeds."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        hint = "set FEDTYPES_CACHE_DIR to another folder"
        raise FedtypesValueError(f"cannot write {path}: {error.strerror}", Code.STORAGE, hint=hint) from error


def _write(path: Path, chunks: Iterator[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(chunks)


def _chunks(open_: Callable[[], Any], problem: str, most: int, hint: str | None) -> Iterator[bytes]:
    """A stream's content. Its faults become `problem`, and so are told from those of the cache."""
    import http.client  # It is slow to import, and most runs download nothing.

    try:
        with open_() as stream:
            left = most
            while chunk := stream.read(_CHUNK_BYTES):
                if (left := left - len(chunk)) < 0:
                    raise ValueError(f"it has more than {most:,} bytes")
                yield chunk
    except (OSError, ValueError, EOFError, lzma.LZMAError, http.client.HTTPException) as error:
        raise data_error(f"{problem}: {error}", hint) from error


def _connect(url: str) -> IO[bytes]:
    import urllib.request

    response: IO[bytes] = urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS)
    return response


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _has_checksum(path: Path, sha256: str, of_content: bool) -> bool:
    try:
        return (hashlib.sha256(read_bytes(path)).hexdigest() if of_content else _sha256(path)) == sha256
    except (OSError, FedtypesValueError):
        return False
