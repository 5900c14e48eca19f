"""Raw memory, atomics and indirect calls for kernels in Python, and their compilation by Numba."""

from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from fedtypes.runtime.cpu.native.loader import ENTRY

F = TypeVar("F", bound=Callable[..., Any])
Pointer = Any
_WORDS, _I64 = types.CPointer(types.int64), ir.IntType(64)
SIGNATURE = types.int64(_WORDS, _WORDS, types.int64, types.int64)


# Numba's own C wrapper would report exceptions through Numba's runtime. Kernels raise none.
_WRAPPER = """
define i64 @{entry}(ptr %registers, ptr %operands, i64 %part, i64 %parts) nounwind {{
  %result = alloca i64
  %error = alloca ptr
  call i32 @"{name}"(ptr %result, ptr %error, ptr %registers, ptr %operands, i64 %part, i64 %parts)
  %value = load i64, ptr %result
  ret i64 %value
}}
"""


def llvm_source(function: Callable[..., int]) -> str:
    """The kernel's code. It calls nothing of Numba's, so it loads without Numba."""
    compiled = numba.cfunc(SIGNATURE, error_model="numpy")(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration:
            value.linkage = "internal"
    return str(module) + _WRAPPER.format(entry=ENTRY, name=compiled.native_name.removeprefix("cfunc."))


def inlined(function: F) -> F:
    """Lets kernels call a plain function."""
    return register_jitable(error_model="numpy", forceinline=True)(function)  # type: ignore[no-any-return]


def _intrinsic(typer: F) -> Any:
    """Numba's decorator, typed. A `typer` gives a signature, and a function that emits the LLVM code."""
    return intrinsic(typer)


@_intrinsic
def pointer(context: Any, address: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.instance_type)
    return result(types.int64, dtype), lambda c, b, s, args: b.inttoptr(args[0], c.get_value_type(result))


@_intrinsic
def address_of(context: Any, words: Any, index: Any) -> Any:
    return types.int64(words, types.int64), lambda c, b, s, args: b.ptrtoint(b.gep(args[0], [args[1]]), _I64)


@_intrinsic
def call(context: Any, function: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    def emit(c: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.call(
            builder.inttoptr(args[0], ir.FunctionType(_I64, [_I64] * 4).as_pointer()), args[1:]
        )

    return types.int64(*[types.int64] * 5), emit


@_intrinsic
def copy_bytes(context: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(c: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(x, cgutils.voidptr_t) for x in args[:2]), args[2], 1)

    return types.void(*[types.int64] * 3), emit


@_intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Starts to load a cache line. It is only a hint, so any address is safe."""

    def emit(c: Any, builder: Any, signature: Any, args: Any) -> None:
        options = [cgutils.int32_t(x) for x in (0, 3, 1)]  # For reading, into the nearest cache, of data.
        type_ = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *(x.type for x in options)])
        hint = cgutils.get_or_insert_function(builder.module, type_, "llvm.prefetch.p0")
        builder.call(hint, [builder.inttoptr(args[0], cgutils.voidptr_t), *options])

    return types.void(types.int64), emit


@_intrinsic
def saturating_add(context: Any, left: Any, right: Any) -> Any:
    def emit(c: Any, builder: Any, signature: Any, args: Any) -> Any:
        add = builder.module.declare_intrinsic("llvm.sadd.sat", [_I64], ir.FunctionType(_I64, [_I64, _I64]))
        return builder.call(add, args)

    return types.int64(types.int64, types.int64), emit


@_intrinsic
def product_overflows(context: Any, left: Any, right: Any) -> Any:
    signature = types.boolean(types.int64, types.int64)
    return signature, lambda c, b, s, args: b.extract_value(b.smul_with_overflow(*args), 1)


def _atomic(operation: str) -> Any:
    def typer(context: Any, words: Any, index: Any, value: Any) -> Any:
        def emit(c: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.atomic_rmw(operation, builder.gep(args[0], [args[1]]), args[2], "acq_rel")

        return types.int64(words, types.int64, types.int64), emit

    return _intrinsic(typer)


fetch_add, exchange = _atomic("add"), _atomic("xchg")


@_intrinsic
def atomic_load(context: Any, words: Any, index: Any) -> Any:
    def emit(c: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "acquire", 8)

    return types.int64(words, types.int64), emit


@_intrinsic
def compare_exchange(context: Any, words: Any, index: Any, expected: Any, value: Any) -> Any:
    def emit(c: Any, builder: Any, signature: Any, args: Any) -> Any:
        swapped = builder.cmpxchg(builder.gep(args[0], [args[1]]), args[2], args[3], "acq_rel", "acquire")
        return builder.extract_value(swapped, 1)

    return types.boolean(words, types.int64, types.int64, types.int64), emit
