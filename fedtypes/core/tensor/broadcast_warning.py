"""Warns of a column that broadcasts against a row of the same batch, as labels [?,1] do against [?]."""

import itertools
from collections.abc import Sequence

from fedtypes.core.errors import Code, warn
from fedtypes.core.graph.builder import open_nodes
from fedtypes.core.graph.dims import Shape, show
from fedtypes.core.graph.nodes import Shaped, Var
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.primitives.layout import RESHAPE, TRANSPOSE
from fedtypes.core.tensor.primitives.reductions import REDUCE

_HINT = (
    "drop the axis of size 1 with `y[:, 0]`; if all pairs are meant, spell out the new axis with `x[None]`"
)


def warn_of_pairwise_broadcast(operands: Sequence[Array], result: Shape) -> None:
    """Warns if `result` has two unknown axes only because a column of the data met an array of lower rank."""
    if sum(not isinstance(size, int) for size in result) < 2:
        return
    for longer, shorter in itertools.permutations((x for x in operands if isinstance(x, TracedArray)), 2):
        if _pairs_examples(longer.dims, shorter.dims) and not _has_explicit_axis(longer.variable):
            shapes = f"{show(longer.dims)} and {show(shorter.dims)} broadcast to {show(result)}"
            warn(f"{shapes}, which pairs each example with every other", Code.BROADCAST, hint=_HINT)


def _pairs_examples(longer: Shape, shorter: Shape) -> bool:
    extra = max(len(longer) - len(shorter), 0)
    is_stretched = any(a == 1 and not isinstance(b, int) for a, b in zip(longer[extra:], shorter))
    return is_stretched and any(not isinstance(size, int) for size in longer[:extra])


def _is_column(var: Var) -> bool:
    """Whether it has an axis of size 1 after one of unknown size."""
    shape = var.type.shape if isinstance(var.type, Shaped) else ()
    return 1 in itertools.dropwhile(lambda size: isinstance(size, int), shape)


def _has_explicit_axis(column: Var) -> bool:
    """Whether it became a column on purpose, as by `x[:, None]` or `keepdims`, and did not arrive as one."""
    wanted = {column}
    for node in reversed(open_nodes()):
        if not wanted.isdisjoint(node.outputs):
            columns = list(filter(_is_column, node.inputs))
            if not columns and node.op in (REDUCE, RESHAPE, TRANSPOSE):
                return True
            wanted.update(columns)
    return False
