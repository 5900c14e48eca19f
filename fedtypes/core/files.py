"""The cache folder, and atomic writes: a crash or a full disk never leaves half a file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from fedtypes.core.errors import Code, FedtypesValueError

_WRITE_HINT = "check the free disk space and the permissions; what was saved before is intact"


def cache_folder() -> Path:
    """Where compiled code and downloaded data sets are kept."""
    import platformdirs  # `import fedtypes` loads this module, and checking needs no cache.

    chosen = os.environ.get("FEDTYPES_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("fedtypes")


@contextlib.contextmanager
def accessing(path: Path, verb: str = "write") -> Iterator[None]:
    """Turns an `OSError` into a fedtypes error that names `path`."""
    try:
        yield
    except OSError as error:
        message = f"cannot {verb} {path}: {error.strerror or error}"
        hint = "check the path and the permissions" if verb == "read" else _WRITE_HINT
        raise FedtypesValueError(message, Code.STORAGE, hint=hint) from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces the file at `path`, which holds either the old content or the new at every moment."""
    partial = path.with_name(f".{path.name}.partial")
    with accessing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def sync(path: Path) -> None:
    """Waits until what was written to a file is on the disk."""
    with accessing(path), path.open("ab") as file:
        os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Makes a renaming durable, where the system lets a folder be opened and synced."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
