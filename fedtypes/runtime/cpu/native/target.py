"""The processor that kernels are made for."""

import functools
import os

import attrs
import llvmlite.binding as llvm

from fedtypes.core.errors import FedtypesValueError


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
    """LLVM's names for this machine: its triple, its processor and that one's features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on every system, and the processor's name then decides.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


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
