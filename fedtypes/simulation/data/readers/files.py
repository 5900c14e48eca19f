"""Opens users' files, and turns what can go wrong with them into errors that name the file."""

import contextlib
import gzip
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedtypes.core.errors import FedtypesTypeError
from fedtypes.simulation.data.common import data_error

PathLike = str | os.PathLike[str]
_GZIP_MAGIC = b"\x1f\x8b"


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[Path]:
    """Gives the path, with `~` expanded, to a block that reads it."""
    if not isinstance(path, str | os.PathLike):
        raise FedtypesTypeError(f"expected the path of a file, found {type(path).__name__}")
    try:
        yield Path(path).expanduser()
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise data_error(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error


def read_bytes(path: PathLike) -> bytes:
    """A file's content, decompressed if it is gzipped."""
    with reading(path) as file:
        content = file.read_bytes()
        return gzip.decompress(content) if content.startswith(_GZIP_MAGIC) else content


def files_in(folder: Path, extensions: Iterable[str]) -> dict[Path, str]:
    """The files of these kinds, gzipped or not and in order, each with its name less the extension.

    Hidden files, and the lock files of office programs, are none of them.
    """
    pattern = re.compile(rf"(?!\.|~\$)(.+)\.({'|'.join(extensions)})(\.gz)?", re.IGNORECASE)
    paths = sorted(folder.iterdir())
    return {path: match[1] for path in paths if (match := pattern.fullmatch(path.name)) and not path.is_dir()}
