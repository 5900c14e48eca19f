"""Letting the user's own modules be imported for a while."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedtypes.core.spans import is_installed, is_library


@contextlib.contextmanager
def importable(root: Path, others: Sequence[Path] = ()) -> Iterator[None]:
    """Puts `root` and the current folder first on `sys.path`, and `others` last.

    At the end it forgets the user's modules that were imported, since another root may use their names.
    """
    path, known, folder = list(sys.path), set(sys.modules), os.getcwd()
    sys.path[:] = [str(root), folder, *path, *map(str, others)]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = path
        os.chdir(folder)
        for name in set(sys.modules) - known:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if file.endswith(".py") and not is_library(file) and not is_installed(file):
                del sys.modules[name]
