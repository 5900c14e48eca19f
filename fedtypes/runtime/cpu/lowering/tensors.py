"""Which values kernels can hold, and tensors that are views of one buffer."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape, Symbol
from fedtypes.core.graph.nodes import Shaped, Var, VarType
from fedtypes.runtime.cpu.ir.statements import Handle, Lowered, Tensor
from fedtypes.runtime.cpu.ir.views import Buffer, View, whole

WORD = np.dtype(np.int64)


def in_order(symbols: Iterable[Symbol]) -> tuple[Symbol, ...]:
    """In the order of their creation. The order of a set would differ from run to run."""
    return tuple(sorted(symbols, key=lambda symbol: (len(symbol.name), symbol.name)))


def is_native_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype != np.float16


def is_native(type_: VarType) -> bool:
    """Whether kernels can hold a value of the type."""
    return isinstance(type_, Shaped) and type_.ranked and is_native_dtype(type_.dtype)


def in_buffer(buffer: Buffer, shape: Shape, offset: Dim = 0) -> Tensor:
    return Tensor(shape, whole(buffer, dims.product(shape), offset))


def allocate(dtype: np.dtype[Any], shape: Shape, *, in_parts: bool = False) -> Tensor:
    return in_buffer(Buffer(dtype, dims.product(shape), in_parts=in_parts), shape)


def as_scalar(size: Dim) -> Tensor:
    return Tensor((), View(None, WORD, size, ()))


def external(var: Var) -> Lowered:
    """A place for a value that comes from outside."""
    if is_native(var.type):
        return in_buffer(Buffer(var.type.dtype), var.type.shape)
    return Handle(shape=var.type.shape if isinstance(var.type, Shaped) else ())


def view_of(tensor: Tensor) -> View:
    assert isinstance(tensor.expression, View)
    return tensor.expression


def buffer_of(tensor: Tensor) -> Buffer:
    buffer = view_of(tensor).buffer
    assert buffer is not None
    return buffer
