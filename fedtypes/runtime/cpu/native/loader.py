"""From the description of a kernel to its address: through memory, the disk cache, or LLVM."""

import functools
import hashlib
import importlib.metadata
import importlib.resources
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm

from fedtypes.runtime.cpu.native import cache
from fedtypes.runtime.cpu.native.target import host
from fedtypes.runtime.memo import COMPILE_LOCK

ENTRY = "kernel"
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
    kernels, has_grown = list(kernels), False
    with COMPILE_LOCK:
        for kernel in kernels:
            if kernel not in _addresses:
                name = "k" + hashlib.sha256(f"{_toolchain()}{kernel!r}".encode()).hexdigest()[:40]
                if (code := cache.read(name)) is None:
                    code, has_grown = _compile(kernel.source(), name), True
                    cache.write(name, code)
                _addresses[kernel] = _link(code, name)
        if has_grown:
            cache.trim()
        return [_addresses[kernel] for kernel in kernels]


@functools.cache
def _toolchain() -> str:
    """What else a kernel's code depends on: the processor, the compilers, and the code generators."""
    package = Path(str(importlib.resources.files("fedtypes")))
    paths = sorted(path for folder in _GENERATORS for path in (package / folder).rglob("*.py"))
    sources = b"".join(path.read_bytes() for path in paths)
    versions = importlib.metadata.version("numba"), llvmlite.__version__
    return hashlib.sha256(repr((host(), versions)).encode() + sources).hexdigest()


def _new_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = host()
    target = llvm.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu, features, opt=2, reloc=relocation, jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())  # It owns its machine.


def _optimized(source: str, name: str) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.get_function(ENTRY).name = name
    module.verify()
    # Kernels come vectorised and unrolled. LLVM's usual passes would add only time, and chances to go wrong.
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))
    return module


def _compile(source: str, name: str) -> bytes:
    return bytes(_machine().emit_object(_optimized(source, name)))


def _link(code: bytes, name: str) -> int:
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(name))
