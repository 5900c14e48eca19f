"""The cache folder, and atomic writes: a crash or a full disk never leaves half a file."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

from fedtypes.core.errors import Code, FedtypesValueError

_WRITE_HINT = (
    "check the free disk space, the permissions, and that no other program has the file open; "
    "what was saved before is intact"
)
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1.0)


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
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


def _replace(source: Path, target: Path) -> None:
    """Retries, since Windows refuses while a reader or a virus scanner has the file open."""
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(seconds)
    return os.replace(source, target)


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
