"""Kernels compile for other systems than this one, and call only what the C library has."""

import contextlib
import functools
import inspect
import re
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.tensor.primitives.elementwise import UFUNC_OPS
from fedtypes.learning import layers, losses, optimizers
from fedtypes.runtime.cpu.native import compiler, loader, target
from fedtypes.runtime.cpu.scalar import feeding, interpreter, irregular, trampoline
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from tests.runtime.cpu.codegen.test_elementwise import DTYPES, keeps_dtype

APPLE = ("arm64-apple-darwin", "apple-m1", "")
# Without SSE4.1, LLVM itself calls the C library, to round.
OLDEST = (target.host()[0], "generic", "")


@contextlib.contextmanager
def compiling_for(machine):
    """Gives the set into which `ft.explain` then puts its kernels, in place of loading them."""
    kernels = set()
    with (
        mock.patch.object(target, "host", lambda: machine),
        mock.patch.object(target, "_target", target._target.__wrapped__),
        mock.patch.object(loader, "load", lambda given: [kernels.add(kernel) or 0 for kernel in given]),
        ft.LocalExecutor(devices=2, client_mesh=ft.Mesh(2)),
    ):
        yield kernels


def assembly(kernel, machine):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, processor, features = machine
    emitter = llvm.Target.from_triple(triple).create_target_machine(processor, features, opt=2, jit=True)
    with mock.patch.object(compiler, "_machine", lambda: emitter):
        module = compiler._optimized(kernel.source())
    assert emitter.emit_object(module.clone())
    return emitter.emit_assembly(module)


def called_by(text):
    """The functions outside a kernel, whose names x86 and ARM assembly mention in these ways."""
    named = re.findall(r"(?:\t(?:call\w*|bl?)\t|\tadrp\t\w+, (?::got:)?|\$|:abs_g0_nc:)([A-Za-z_]\w+)", text)
    return set(named) - set(re.findall(r"^(\w+):", text, re.MULTILINE))


def every_ufunc(dtype):
    ufuncs = [ufunc for ufunc in UFUNC_OPS if keeps_dtype(ufunc, dtype)]
    more = (ft.ops.erf, ft.ops.rsqrt, ft.ops.sigmoid) if np.dtype(dtype).kind == "f" else ()

    def apply_all(x, y):
        results = [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs]
        return [*results, *(function(x) for function in more), *map(x.astype, DTYPES)]

    return ft.numpy_computation(apply_all, f"{dtype}[?]", f"{dtype}[?]")


def round_of(stack, x_type):
    loss = losses.SparseCategoricalCrossentropy(from_logits=True)
    model = ft.learning.from_layers([*stack, layers.Dense(7)], {"x": x_type, "y": "int32[?]"}, loss)
    return ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1)).next


def scalar_kernels():
    def own(module):
        functions = inspect.getmembers(module, inspect.isfunction)
        return [(name, f) for name, f in functions if f.__module__ == module.__name__ and name[0] != "_"]

    return [
        ScalarKernel(module.__name__.rpartition(".")[2], name, np.dtype("f") if module is irregular else None)
        for module in (feeding, interpreter, irregular, trampoline)
        for name, _ in own(module)
    ]


@functools.cache
def c_functions(machine):
    with compiling_for(machine) as kernels:
        for dtype in ("float32", "float64"):
            ft.explain(every_ufunc(dtype))
    return set().union(*(called_by(assembly(kernel, machine)) for kernel in kernels))


def test_every_c_function_that_a_kernel_can_name_resolves():
    compiler._engine()  # It makes this process's symbols known to LLVM.
    prefix = "_" if "darwin" in OLDEST[0] else ""
    names = {name.removeprefix(prefix) for name in c_functions(OLDEST)}
    assert {"hypot", "atan2f", "log1p"} <= names
    assert [name for name in sorted(names) if not llvm.address_of_symbol(name)] == []


def test_no_kernel_names_what_microsoft_s_c_library_lacks():
    assert not c_functions(OLDEST) & {"hypotf", "fabsf", "ldexpf", "frexpf", "sincos", "sincosf"}


def test_all_kinds_of_kernel_compile_for_apple_silicon():
    images = [layers.Conv2D(32, 3, padding="same") for _ in range(2)]
    images += [layers.GroupNormalization(2), layers.MaxPooling2D(2), layers.DepthwiseConv2D(3)]
    text = [layers.Embedding(50, 16), layers.MultiHeadAttention(2, 8), layers.LSTM(16)]
    with compiling_for(APPLE) as kernels:
        for dtype in ("int8", "uint16", "int32", "uint64", "bool"):
            ft.explain(every_ufunc(dtype))
        ft.explain(round_of([*images, layers.Flatten(), layers.Dense(512)], "float32[?,16,16,3]"))
        ft.explain(round_of(text, "int32[?,6]"))
    called = set().union(*(called_by(assembly(kernel, APPLE)) for kernel in {*kernels, *scalar_kernels()}))
    assert len(kernels) > 100 and "_hypot" in c_functions(APPLE)
    assert called <= {"_memcpy", "_memmove", "_memset", "_bzero", *c_functions(APPLE)}


def test_a_product_s_tile_fills_the_32_registers_of_neon():
    with compiling_for(APPLE) as kernels:
        ft.explain(ft.numpy_computation(lambda a, b: a @ b, "float32[96,64]", "float32[64,96]"))
    texts = [assembly(kernel, APPLE) for kernel in kernels if not isinstance(kernel, ScalarKernel)]
    assert len(set(re.findall(r"fmla\S*\s+(v\d+)", "".join(texts)))) >= 24


@pytest.mark.parametrize("name", ["take_block", "tree_reduce"])
def test_devices_hand_over_accumulators_with_acquire_and_release(name):
    text = assembly(ScalarKernel("feeding", name), APPLE)
    exchanges = set(re.findall(r"\b(swp\w*|lda?xr|stl?xr)\s", text))
    assert exchanges in ({"swpal"}, {"ldaxr", "stlxr"})  # With ARMv8.1's atomics, or without.


@pytest.fixture
def cpu_info(tmp_path, monkeypatch):
    """A copy of what Linux says of the processor, beside a cache that knows what LLVM says of it."""
    if target._fingerprint() is None:
        pytest.skip("LLVM is always asked on this system")
    copy = tmp_path / "cpuinfo"
    copy.write_text(target._CPU_INFO.read_text())
    monkeypatch.setenv("FEDTYPES_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(target, "_CPU_INFO", copy)
    assert target.host.__wrapped__()[1] == llvm.get_host_cpu_name()
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "asked again")
    return copy


def test_the_same_processor_is_described_once_whatever_its_clock(cpu_info):
    cpu_info.write_text(re.sub(r"(cpu MHz\s*:).*", r"\1 1.0", cpu_info.read_text()))
    assert target.host.__wrapped__() == target.host()


@pytest.mark.parametrize(("old", "new"), [(" sse2", ""), (r"(model\s*: )", r"\g<1>9"), ("flags", "other")])
def test_another_processor_that_shares_the_cache_is_described_anew(cpu_info, old, new):
    cpu_info.write_text(re.sub(old, new, cpu_info.read_text()))
    assert target.host.__wrapped__()[1] == "asked again"


def test_an_emulated_processor_is_described_anew(cpu_info, monkeypatch):
    monkeypatch.setattr(np, "show_config", lambda mode: {"SIMD Extensions": {"baseline": ["SSE"]}})
    assert target.host.__wrapped__()[1] == "asked again"


def test_a_system_that_hides_its_processor_is_described_anew(cpu_info):
    cpu_info.unlink()
    assert target.host.__wrapped__()[1] == "asked again"
