"""Saving a program's state, so that it can go on after it was stopped."""

import abc
import asyncio
import re
import threading
from os import PathLike
from pathlib import Path
from typing import Any

from fedtypes.core.checks import check_integer, check_path
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.core.files import accessing
from fedtypes.program.execution.references import materialize_value
from fedtypes.program.state.checkpoints import check_checkpoint, read_checkpoint, write_checkpoint
from fedtypes.program.state.tensor_files import DamagedFileError


class ProgramStateExistsError(FedtypesValueError):
    """A state with that version has been saved already."""

    _default_code = Code.STORAGE


class ProgramStateNotFoundError(FedtypesValueError):
    """No state with that version has been saved."""

    _default_code = Code.STORAGE


class ProgramStateManager(abc.ABC):
    """Keeps versions of a program's state."""

    @abc.abstractmethod
    async def get_versions(self) -> list[int] | None:
        """The saved versions in ascending order, or None if there are none."""

    @abc.abstractmethod
    async def save(self, program_state: Any, version: int) -> None:
        """Saves a struct, which may hold references, under a version that is new."""

    @abc.abstractmethod
    async def load(self, version: int, structure: Any) -> Any:
        """That version, in the containers of `structure`, which is a type or a value like the saved one."""

    async def load_latest(self, structure: Any) -> tuple[Any, int]:
        """The newest state that is intact and its version, or `(None, 0)` if nothing has been saved."""
        versions = await self.get_versions() or []
        for version in reversed(versions):
            try:
                return await self.load(version, structure), version
            except DamagedFileError as error:
                if version == versions[0]:
                    error.hint = "no checkpoint is intact; remove them to start again"
                    raise
                warn(f"{error.message}; falling back to the checkpoint before it", Code.INCOMPLETE)
        return None, 0


class FileProgramStateManager(ProgramStateManager):
    """Keeps checkpoints in a folder. Saving is atomic and durable, and nothing is pickled.

    Args:
        root_dir: The folder, which is made at the first save.
        prefix: What the names of the files start with.
        keep_total: How many checkpoints to keep; 0 keeps all.
        keep_first: Whether the oldest is one of those. The newest always is.
        keep_every_k: Only versions that are multiples of it are saved.
    """

    def __init__(
        self,
        root_dir: str | PathLike[str],
        prefix: str = "program_state_",
        keep_total: int = 5,
        keep_first: bool = True,
        keep_every_k: int = 1,
    ) -> None:
        if not isinstance(prefix, str) or Path(f"{prefix}0").name != f"{prefix}0":
            raise FedtypesTypeError(f"`prefix` must be the start of a file's name, found {prefix!r}")
        self._root, self._prefix = check_path("root_dir", root_dir), prefix
        self._keep_total, self._keep_first = check_integer("keep_total", keep_total), keep_first
        self._keep_every_k = check_integer("keep_every_k", keep_every_k, least=1)
        self._lock = threading.Lock()  # One save must not clear away what another is still writing.

    async def get_versions(self) -> list[int] | None:
        return self._versions() or None

    async def save(self, program_state: Any, version: int) -> None:
        if check_integer("version", version, least=0) % self._keep_every_k == 0:
            await asyncio.to_thread(self._save, await materialize_value(program_state), int(version))

    async def load(self, version: int, structure: Any) -> Any:
        path = self._path(check_integer("version", version))
        if version not in self._versions():
            raise ProgramStateNotFoundError(f"{self._root} has no checkpoint of version {version}")
        return await asyncio.to_thread(read_checkpoint, path, structure)

    async def remove_all(self) -> None:
        """Removes every checkpoint, and nothing else in the folder."""
        with self._lock:
            self._keep_only([])

    def _path(self, version: int) -> Path:
        return self._root / f"{self._prefix}{version}.safetensors"

    def _files(self) -> dict[Path, int]:
        """The version of each main file, part, and leftover of a save that was cut short."""
        pattern = re.compile(rf"\.?{re.escape(self._prefix)}(\d+)(\.part\d+)?\.safetensors(\.partial)?")
        with accessing(self._root, "read"):
            paths = list(self._root.iterdir()) if self._root.is_dir() else []
        return {path: int(match[1]) for path in paths if (match := pattern.fullmatch(path.name))}

    def _versions(self) -> list[int]:
        return sorted(version for path, version in self._files().items() if path == self._path(version))

    def _save(self, state: Any, version: int) -> None:
        with self._lock:
            if self._is_intact(version):
                raise ProgramStateExistsError(f"{self._root} has a checkpoint of version {version} already")
            write_checkpoint(self._path(version), state)
            versions = self._versions()
            # Later versions are damaged ones that a resume skipped, and must not push out the good ones.
            earlier, later = versions[: versions.index(version) + 1], versions[versions.index(version) + 1 :]
            if 0 < self._keep_total < len(earlier):
                first = earlier[:1] if self._keep_first and self._keep_total > 1 else []
                earlier = first + earlier[len(first) - self._keep_total :]
            self._keep_only(earlier + later)

    def _is_intact(self, version: int) -> bool:
        try:
            check_checkpoint(self._path(version))
        except DamagedFileError:
            return False
        return True

    def _keep_only(self, versions: list[int]) -> None:
        # Main files go first, so that no kill leaves one without its parts.
        for path, version in sorted(self._files().items(), key=lambda item: item[0] != self._path(item[1])):
            if version not in versions:
                with accessing(path):
                    path.unlink()
