"""From the description of a kernel to its address: through memory, the disk cache, or LLVM."""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.resources
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import llvmlite

from fedtypes.runtime import cache
from fedtypes.runtime.cpu.native import elf
from fedtypes.runtime.cpu.native.target import count_cores, host
from fedtypes.runtime.memo import COMPILE_LOCK

ENTRY = "kernel"
_KERNELS_FOR_A_PROCESS, _MOST_PROCESSES = 64, 3  # Starting one takes as long as some 40 kernels.
# The runtime generates kernels, and takes constants such as those of Threefry from the primitives.
_GENERATORS = ("runtime", "core/tensor/primitives")


class Kernel(Protocol):
    """A frozen description, whose `repr` says everything that its code depends on."""

    def source(self) -> str:
        """LLVM text that defines the function `ENTRY`."""
        ...


_addresses: dict[Kernel, int] = {}


def load(kernels: Iterable[Kernel]) -> list[int]:
    """The address of each kernel. They stay loaded for the life of the process."""
    kernels = list(kernels)
    with COMPILE_LOCK:
        if new := {_name(kernel): kernel for kernel in kernels if kernel not in _addresses}:
            found = {name: cache.read(name) for name in new}
            missing = [new[name] for name, code in found.items() if code is None]
            with _compiling_from_the_end(missing):
                for name, kernel in new.items():
                    _addresses[kernel] = _link(found[name] or _object_code(kernel, name), name)
            if missing:
                cache.trim()
        return [_addresses[kernel] for kernel in kernels]


def _name(kernel: Kernel) -> str:
    return "k" + hashlib.sha256(f"{_toolchain()}{kernel!r}".encode()).hexdigest()[:40]


def _object_code(kernel: Kernel, name: str) -> bytes:
    if (code := cache.read(name)) is None:
        cache.write(name, code := _compile(kernel.source(), name))
    return code


@contextlib.contextmanager
def _compiling_from_the_end(kernels: Sequence[Kernel]) -> Iterator[None]:
    """Lets other processes fill the cache meanwhile, since llvmlite works on one thread at a time.

    Nothing waits for them, so one that fails costs only its share of the gain.
    """
    count = min(len(kernels) // _KERNELS_FOR_A_PROCESS, count_cores() - 1, _MOST_PROCESSES)
    command = [sys.executable, "-P", "-c", f"import {__name__} as loader; loader.fill_cache()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with contextlib.ExitStack() as stack:
        for i in range(count):
            with contextlib.suppress(OSError), tempfile.TemporaryFile() as file:
                pickle.dump(kernels[::-1][i::count], file)
                file.seek(0)
                process = subprocess.Popen(command, stdin=file, stderr=subprocess.DEVNULL, env=environment)
                stack.enter_context(process)
                stack.callback(process.kill)
        yield


def fill_cache() -> None:
    """Compiles the kernels that are pickled on the standard input."""
    for kernel in pickle.load(sys.stdin.buffer):
        _object_code(kernel, _name(kernel))


@functools.cache
def _toolchain() -> str:
    """What else a kernel's code depends on: the processor, the compilers, and the code generators."""
    package = Path(str(importlib.resources.files("fedtypes")))
    paths = sorted(path for folder in _GENERATORS for path in (package / folder).rglob("*.py"))
    sources = b"".join(path.read_bytes() for path in paths)
    versions = importlib.metadata.version("numba"), llvmlite.__version__
    return hashlib.sha256(repr((host(), versions)).encode() + sources).hexdigest()


def _compile(source: str, name: str) -> bytes:
    from fedtypes.runtime.cpu.native import compiler

    return compiler.compile_function(source, ENTRY, name)


def _link(code: bytes, name: str) -> int:
    if (address := elf.link(code, name)) is not None:
        return address
    from fedtypes.runtime.cpu.native import compiler

    return compiler.link(code, name)
