"""The processor that kernels are made for."""

import functools
import hashlib
import itertools
import os
import platform
import sys
from pathlib import Path

import attrs
import llvmlite
import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.runtime import cache

_CPU_INFO = Path("/proc/cpuinfo")
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "stepping", "flags")


@attrs.frozen
class Target:
    """What code generation needs to know of the vector unit.

    Attributes:
        lanes: The float32 values in one vector.
        registers: The number of vector registers.
        fused: Whether it multiplies and adds in one instruction.
        masks: Whether it loads and stores a part of a vector as fast as a whole one.
    """

    lanes: int
    registers: int
    fused: bool
    masks: bool


@functools.cache
def host() -> tuple[str, str, str]:
    """LLVM's names for this machine: its triple, its processor and that one's features.

    They are cached with the kernels, so that a process that compiles nothing need not load LLVM to ask.
    """
    if (fingerprint := _fingerprint()) is None:
        return _ask_llvm()
    entry = "h" + hashlib.sha256(fingerprint.encode()).hexdigest()[:40]
    if (stored := cache.read(entry)) is None:
        cache.write(entry, stored := "\n".join(_ask_llvm()).encode())
    triple, processor, features = stored.decode().split("\n")
    return triple, processor, features


def _ask_llvm() -> tuple[str, str, str]:
    import llvmlite.binding as llvm

    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every system, and the processor's name then decides.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _fingerprint() -> str | None:
    """All that LLVM's answer depends on, since unlike machines may share a cache. None if that is unknown."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return None
    try:
        with _CPU_INFO.open() as file:
            first = [line.partition(":") for line in itertools.takewhile(str.strip, file)]
    except OSError:
        return None
    fields = {name.strip(): value for name, _, value in first}
    if not fields.keys() >= set(_CPU_FIELDS):
        return None
    # Under an emulator, Linux describes the real processor. NumPy asks the emulated one, as LLVM does.
    extensions = np.show_config("dicts").get("SIMD Extensions")
    return repr(([fields[name] for name in _CPU_FIELDS], extensions, llvmlite.__version__))


def count_cores() -> int:
    """Those that this process may use, where the system tells."""
    return len(os.sched_getaffinity(os.getpid())) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def current_target() -> Target:
    return _target(os.environ.get("FEDTYPES_VECTOR_WIDTH"))


@functools.cache
def _target(width: str | None) -> Target:
    triple, _, listed = host()
    features, is_arm = listed.split(","), triple.startswith(("aarch64", "arm64"))
    lanes = 16 if "+avx512vl" in features else 8 if "+avx" in features else 4
    if width not in (None, "", "4", "8", "16"):
        raise FedtypesValueError(f"FEDTYPES_VECTOR_WIDTH must be 4, 8 or 16, found {width!r}")
    lanes = int(width or lanes)
    return Target(lanes, 32 if lanes == 16 or is_arm else 16, is_arm or "+fma" in features, lanes == 16)
