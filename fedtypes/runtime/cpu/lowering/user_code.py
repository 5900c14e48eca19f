"""Opaque nodes. The native loop calls those of `numba_computation`, and the others run in Python."""

from collections.abc import Sequence
from typing import Any, NoReturn

from fedtypes.core.errors import FedtypesError, relocate
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Node, symbols_of_param
from fedtypes.runtime.cpu.ir.statements import ScalarCall, Tensor
from fedtypes.runtime.cpu.ir.views import View
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, buffer_of, view_of
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel


def why_not_native(node: Node) -> str | None:
    code = node.params["code"]
    if code.kind == "numba" and code.function is not None:
        return None
    return str(code.reason or f"it is a {code.kind} computation")


def call(e: Emitter, node: Node, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Passes the operands that `jit.adapter` describes."""
    from fedtypes.runtime.cpu.jit import adapter  # It imports Numba's compiler, which takes long.

    compiled = adapter.compiled(node.params["code"])

    def jump(kernel: Any, *operands: View | Dim) -> Dim:
        trampoline, operands = ScalarKernel("trampoline", "jump"), (kernel.address, *operands)
        e.add(statement := ScalarCall(node.params["code"].name, trampoline, operands, len(operands), e.span))
        return dims.of(statement.result)

    def fail(job: Any, *leaves: Any) -> NoReturn:
        try:
            compiled.raise_failure(leaves)
        except FedtypesError as error:
            relocate(error, node.span)
            raise

    arguments = [e.copy(x) for x in inputs]  # The function may change them.
    types = [var.type for var in node.outputs]
    places = [
        allocate(type_.dtype, type_.shape) if is_fixed else allocate(WORD, (1 + len(type_.shape),))
        for type_, is_fixed in zip(types, compiled.is_fixed)
    ]
    operands = [operand for x in arguments for operand in (view_of(x), *x.shape)]
    with e.when(jump(compiled.kernel, *map(view_of, places), *operands)):
        e.host(fail, inputs, name="raise")

    results, unbound = list(places), symbols_of_param(tuple(type_.shape for type_ in types))
    for i, is_fixed in enumerate(compiled.is_fixed):
        if not is_fixed:
            borrowed = e.read_tensor(types[i], buffer_of(places[i]), 0, unbound)
            results[i] = e.copy(borrowed)
            jump(adapter.release_kernel(), view_of(borrowed))
    return results
