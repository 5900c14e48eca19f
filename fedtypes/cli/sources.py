"""Finds and imports the user's Python files, as pytest does."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import attrs

from fedtypes.core.errors import Code, FedtypesValueError

# What tools write or run. These names mean nothing inside a package.
TOOL_FOLDERS = {"build", "dist", "node_modules", "site-packages"}
TOOL_FILES = {"__main__.py", "conftest.py", "noxfile.py", "setup.py"}
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "package.json")


@attrs.frozen
class Source:
    """A Python file, and the folder that must be on `sys.path` to import it."""

    path: Path
    root: Path

    @staticmethod
    def of(path: Path) -> "Source":
        """The root is the first folder above the file that is no package."""
        return Source(path, next((p for p in path.parents if not _is_package(p)), path.parent))

    @property
    def module(self) -> str:
        return ".".join(self.path.relative_to(self.root).with_suffix("").parts).removesuffix(".__init__")

    def name_from(self, folder: Path) -> str:
        """The way from `folder` to the file, written alike on every system."""
        try:
            return Path(os.path.relpath(self.path, folder)).as_posix()
        except ValueError:  # It is on another drive.
            return self.path.as_posix()


def find_sources(target: str, left_out: list[Path] | None = None) -> list[Source]:
    """The files that the name of a file, a folder or a module stands for.

    `left_out` gets the scripts and the folders of build output among them, which are not to be imported.
    """
    left_out = [] if left_out is None else left_out
    if os.path.isdir(target) or (os.path.isfile(target) and target.endswith(".py")):
        return [Source.of(path) for path in _python_files(Path(target).resolve(), left_out)]
    parts = target.split(".")
    for root in _roots_of(parts[0]) if all(part.isidentifier() for part in parts) else ():
        for path in (root.joinpath(*parts), root.joinpath(*parts).with_suffix(".py")):
            if files := _python_files(path, left_out):
                return [Source(file, root) for file in files]
    raise FedtypesValueError(f"there is no Python file, folder or module named {target!r}", Code.STORAGE)


def _roots_of(package: str) -> Iterator[Path]:
    """The folders that may hold a top-level module, found without running any of it."""
    yield Path.cwd()
    with contextlib.suppress(ValueError):
        if spec := importlib.util.find_spec(package):
            places = spec.submodule_search_locations or [str(spec.origin)] * spec.has_location
            yield from (Path(place).resolve().parent for place in places)


def _is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def _python_files(path: Path, left_out: list[Path]) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix == ".py" and path.is_file() else []
    found: list[Path] = []
    visited = set()
    for place, folders, files in os.walk(path, followlinks=True):
        folder = Path(place)
        visited.add(folder.resolve())
        in_package = any(map(_is_package, (folder, *folder.parents)))
        inner = [
            folder / name for name in sorted(folders) if not _is_foreign(folder / name, in_package, visited)
        ]
        is_top = not in_package and (folder == path or not set(_PROJECT_FILES).isdisjoint(files))
        output = [each for each in inner if is_top and each.name in TOOL_FOLDERS and not _is_package(each)]
        folders[:] = [each.name for each in inner if each not in output]
        left_out += output
        for file in (folder / name for name in sorted(files) if name.endswith(".py") and name[0] != "."):
            (left_out if _is_script(file, in_package) else found).append(file)
    return found


def _is_foreign(folder: Path, in_package: bool, visited: set[Path]) -> bool:
    """Whether it is hidden, an environment, a cache, or a link that leads back or to no part of a package."""
    if folder.is_symlink() and (folder.resolve() in visited or not (in_package or _is_package(folder))):
        return True
    is_environment = os.path.exists(folder / "pyvenv.cfg") or os.path.exists(folder / "conda-meta")
    is_installed_there = folder.name in ("node_modules", "site-packages") and not in_package
    return folder.name.startswith(".") or folder.name == "__pycache__" or is_environment or is_installed_there


def _is_script(file: Path, in_package: bool) -> bool:
    """Whether importing it would start a program."""
    if file.name == "__main__.py":
        return not (file.is_file() and re.search(rb"^if __name__ *==", file.read_bytes(), re.MULTILINE))
    return file.name in TOOL_FILES and not in_package


def import_source(
    source: Source,
    loader: Callable[[str, str], importlib.machinery.SourceFileLoader] = importlib.machinery.SourceFileLoader,
) -> ModuleType:
    """Imports a file whose root is `importable`. `loader` serves if the file's own name is not free."""
    if _is_reachable(source):
        return importlib.import_module(source.module)
    name, file = f"{source.module.replace('.', '_')}_from_file", str(source.path)
    spec = importlib.util.spec_from_file_location(name, file, loader=loader(name, file))
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _is_reachable(source: Source) -> bool:
    """Whether the name of its module leads to it, and not to one that is imported already."""
    top = source.module.partition(".")[0]
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:
        return False
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return "." not in source.path.stem and any(
        Path(place).parent.resolve() == source.root for place in places
    )
