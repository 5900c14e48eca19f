"""Finds the files of a published data set: in a folder, or in the archive that they came in."""

import contextlib
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from fedtypes.core.errors import FedtypesError
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike, reading

Layout = Sequence[str]
"""The names of the files of one form of a data set, in lower case and without `.gz`."""

_DEPTHS = ("*", "*/*", "*/*/*")
_MOST_BYTES = 2**33


@contextlib.contextmanager
def locating(
    path: PathLike, layouts: Sequence[Layout], archives: Collection[str] = ()
) -> Iterator[list[Path]]:
    """Gives a block the files of the first whole layout at `path`, in the order of their names.

    `path` is an archive, or a folder that holds the files, or one of the `archives`, up to two levels down.
    """
    with reading(path) as root:
        root.stat()
        files = _files_in(root)
        whole = _first_whole(files, layouts)
        archive = root if root.is_file() else next((x for x in files if x.name.lower() in archives), None)
    if whole is not None:
        yield whole
    elif archive is None:
        raise _lacking(path, files, layouts)
    else:
        with tempfile.TemporaryDirectory(prefix="fedtypes-") as folder:
            files = _extract(archive, {name for layout in layouts for name in layout}, Path(folder))
            if (whole := _first_whole(files, layouts)) is None:
                raise _lacking(archive, files, layouts)
            try:
                yield whole
            except FedtypesError as error:  # The user knows the archive, and not its temporary copy.
                error.message = error.message.replace(str(whole[0].parent), str(archive))
                raise


def _files_in(folder: Path) -> list[Path]:
    return [path for depth in _DEPTHS for path in sorted(folder.glob(depth)) if path.is_file()]


def _plain(name: str) -> str:
    return name.lower().removesuffix(".gz")


def _first_whole(files: Sequence[Path], layouts: Sequence[Layout]) -> list[Path] | None:
    by_folder: dict[Path, dict[str, Path]] = {}
    for file in files:
        by_folder.setdefault(file.parent, {}).setdefault(_plain(file.name), file)
    for found in by_folder.values():
        for layout in layouts:
            if found.keys() >= set(layout):
                return [found[name] for name in layout]
    return None


def _lacking(path: PathLike, files: Sequence[Path], layouts: Sequence[Layout]) -> FedtypesError:
    names = {_plain(file.name) for file in files}
    nearest = max(layouts, key=lambda layout: len(names.intersection(layout)))
    missing = [name for name in nearest if name not in names]
    problem = f"lacks {', '.join(missing)}" if missing else f"has {', '.join(nearest)} in different folders"
    return data_error(f"{path} {problem}", "give the data set's archive, or the folder of its files")


def _extract(archive: Path, wanted: Collection[str], folder: Path) -> list[Path]:
    """Copies the wanted files out. Their folders get numbers, so no name in the archive chooses a place."""
    numbers: dict[PurePosixPath, int] = {}
    files = []
    try:
        with reading(archive):
            for name, size, content in _members(archive):
                if _plain(name.name) in wanted:
                    if size > _MOST_BYTES:
                        raise data_error(f"{archive}: {name} has more than {_MOST_BYTES:,} bytes")
                    files.append(folder / str(numbers.setdefault(name.parent, len(numbers))) / name.name)
                    files[-1].parent.mkdir(exist_ok=True)
                    with files[-1].open("wb") as copy:
                        shutil.copyfileobj(content, copy)
    except (tarfile.TarError, RuntimeError) as error:  # The latter is a zip file's password or compression.
        raise data_error(f"{archive} is no tar or zip archive, or a damaged one") from error
    return files


def _members(archive: Path) -> Iterator[tuple[PurePosixPath, int, IO[bytes]]]:
    """The name, size and content of each regular file."""
    if not tarfile.is_tarfile(archive) and zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    with zipped.open(entry) as content:
                        yield PurePosixPath(entry.filename), entry.file_size, content
        return
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.isfile() and (stored := tar.extractfile(member)):
                yield PurePosixPath(member.name), member.size, stored
        while tar.fileobj.read(2**20):  # Gzip's checksum is at the very end.
            pass
