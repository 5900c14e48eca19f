"""Compiles and links with LLVM. Importing this module loads LLVM, so the loader does that only at need."""

import functools
from typing import Any

import llvmlite.binding as llvm

from fedtypes.runtime.cpu.native.target import host


def compile_function(source: str, function: str, name: str) -> bytes:
    """The object file of LLVM text, in which `function` is renamed to `name`."""
    module = _optimized(source)
    module.get_function(function).name = name
    return bytes(_machine().emit_object(module))


def link(code: bytes, name: str) -> int:
    """The address of the function `name` of an object file, loaded for good."""
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(name))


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


def _optimized(source: str) -> Any:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.verify()
    # Kernels come vectorised and unrolled. LLVM's usual passes would add only time, and chances to go wrong.
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options()))
    return module
