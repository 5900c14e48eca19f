"""Compiled kernels and XLA programs on disk, one file each. A failure here costs only a compilation."""

import contextlib
import hashlib
import os
import tempfile
import time
from pathlib import Path

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.files import cache_folder

DEFAULT_LIMIT_MB = 256
_DAY = 86_400
_DIGEST_SIZE = hashlib.sha256().digest_size


def folder() -> Path:
    return cache_folder() / "kernels-1"


def _is_private(path: Path) -> bool:
    """Entries are machine code, so none is read from a folder that another user can write to."""
    if not hasattr(os, "getuid"):
        return True
    status = path.stat()
    return status.st_uid in (0, os.getuid()) and not status.st_mode & 0o022


def _digest(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    """The entry, if it is there and whole."""
    path = folder() / name
    try:
        stored = path.read_bytes() if _is_private(path.parent) else b""
    except OSError:
        return None
    if stored[:_DIGEST_SIZE] != _digest(name, stored[_DIGEST_SIZE:]):
        return None
    with contextlib.suppress(OSError):
        if time.time() - path.stat().st_mtime > _DAY:  # That is exact enough to tell what is in use.
            os.utime(path)
    return stored[_DIGEST_SIZE:]


def write(name: str, code: bytes) -> None:
    """Stores an entry by renaming a file, so that writers need no lock."""
    with contextlib.suppress(OSError):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=folder())
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(name, code) + code)
            os.replace(draft, folder() / name)
        finally:
            Path(draft).unlink(missing_ok=True)


def _limit() -> float:
    setting = os.environ.get("FEDTYPES_CACHE_LIMIT_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 2**20
    raise FedtypesValueError(f"FEDTYPES_CACHE_LIMIT_MB must be a number of at least 0, found {setting!r}")


def trim() -> None:
    """Deletes the entries that were used longest ago, until the rest are within the size limit."""
    room = _limit()
    found: list[tuple[os.stat_result, str]] = []
    with contextlib.suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):  # Another process may have renamed or deleted it.
                found.append((entry.stat(), entry.path))
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
        if (room := room - status.st_size) < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
