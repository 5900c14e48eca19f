"""The state of a loop: how it lies in memory, and how each step replaces it without a copy."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Graph, Var
from fedtypes.runtime.cpu.ir.statements import Loop, Store, Tensor
from fedtypes.runtime.cpu.ir.views import Buffer, View
from fedtypes.runtime.cpu.lowering.contraction import is_narrow
from fedtypes.runtime.cpu.lowering.emitter import Emitter, buffer_of, view_of
from fedtypes.runtime.cpu.lowering.tensor_rules import transpose
from fedtypes.runtime.cpu.native.abi import ALIGNMENT


def start_state(e: Emitter, body: Graph, first: Sequence[Tensor]) -> list[Tensor]:
    """Memory for the first params of `body`, which holds their first values."""
    weights = [param for param, _ in zip(body.params, first) if _is_weight(body, param)]
    # What has a narrow weight's type, such as its momentum, is updated with it, and so must lie as it does.
    narrow = {w.type for w in weights if len(w.type.shape) == 2 and is_narrow(*w.type.shape)}

    def start(param: Var, x: Tensor) -> Tensor:
        if param.type in narrow:
            return transpose(e, _with_aligned_rows(e, transpose(e, x, (1, 0))), (1, 0))
        return _with_aligned_rows(e, x) if param in weights else e.copy(x)

    return list(map(start, body.params, first))


def final_state(e: Emitter, state: Sequence[Tensor]) -> list[Tensor]:
    """What lies transposed is copied back, or a loop over it and other arrays would have to gather."""
    return [x if [stride for _, stride in view_of(x).modes[-1:]] in ([], [1]) else e.copy(x) for x in state]


def _is_weight(graph: Graph, var: Var) -> bool:
    """Whether it is the right factor of a product, here or in a scan."""
    for node in (node for node in graph.nodes if var in node.inputs):
        if node.op.name == "contract" and node.inputs[1] is var:
            return True
        if node.op.name == "scan" and _is_weight(
            body := node.params["body"], body.params[node.inputs.index(var)]
        ):
            return True
    return False


def row_stride(length: int, dtype: np.dtype[Any]) -> int:
    """Each row starts on a cache line, so that no vector straddles two, and no two devices share one."""
    line = ALIGNMENT // dtype.itemsize
    lines = -(-length // line)
    return line * (lines + (lines % 8 == 0))  # Rows a large power of two apart would evict each other.


def _with_aligned_rows(e: Emitter, x: Tensor) -> Tensor:
    dtype, length = x.expression.dtype, x.shape[-1] if len(x.shape) > 1 else 0
    if not isinstance(length, int) or length * dtype.itemsize < ALIGNMENT or x.count == 0:
        return e.copy(x)
    rows, stride = dims.product(x.shape[:-1]), row_stride(length, dtype)
    view = View(Buffer(dtype, rows * stride), dtype, 0, ((rows, stride), (length, 1)))
    e.store(view, x)
    return Tensor(x.shape, view)


def commit(e: Emitter, state: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    """Makes `new` the state. All of it is computed before any of the old is overwritten."""
    commits = []
    for old, x in zip(state, new):
        if x.expression != old.expression and x.count != 0:
            own = buffer_of(old)
            staged = attrs.evolve(view_of(old), buffer=Buffer(own.dtype, own.size or x.count))
            e.store(staged, x)
            commits.append(Loop(x.count, (Store(view_of(old), staged),), (e.span,), commit=True))
    e.statements += commits
