"""Makes the user's own modules importable inside a `with` block."""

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
        libraries = _install_targets(set(map(os.path.abspath, path)) - {os.path.abspath(root), folder})
        for name in set(sys.modules) - known:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
            if file.endswith(".py") and not (
                is_library(file) or is_installed(file) or file.startswith(libraries)
            ):
                del sys.modules[name]


def _install_targets(folders: set[str]) -> tuple[str, ...]:
    """The folders that `pip install --target` or the like has filled. A second import can break a library."""
    return tuple(folder + os.sep for folder in folders if any(Path(folder).glob("*.dist-info")))
