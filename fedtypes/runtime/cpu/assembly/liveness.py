"""When buffers need memory, and which of them can have the same."""

import collections
from collections.abc import Container

import attrs

from fedtypes.runtime.cpu.codegen.kernel_spec import kernel_spec
from fedtypes.runtime.cpu.ir.statements import Alias, Block, Loop, Microbatches, Statement
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.cpu.native.abi import ALIGNMENT
from fedtypes.runtime.passes.estimates import estimate_size

_LONG_ROW = 4096  # In bytes. One wait in so many is not felt.


def _local_to_one_block(statement: Statement) -> Container[Buffer]:
    if isinstance(statement, Microbatches):
        return statement.scratch
    blocks_using = collections.Counter(
        buffer
        for block in statement.blocks
        for buffer in {buffer for inner in block for buffer in inner.reads | inner.writes}
    )
    return {buffer for buffer, count in blocks_using.items() if count == 1}


def live_ranges(block: Block, placed: Container[object]) -> list[tuple[list[Buffer], list[Buffer]]]:
    """For each statement, the buffers that it is the first to touch, and those that it is the last to.

    Left out are those that outer blocks have `placed`, and those that an inner block can place.
    """
    aliased = {statement.buffer for statement in block if isinstance(statement, Alias)}
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for i, statement in enumerate(block):
        for buffer in (statement.reads | statement.writes) - aliased:
            if buffer.size is not None and buffer not in placed:
                first.setdefault(buffer, i)
                last[buffer] = i
    found: list[tuple[list[Buffer], list[Buffer]]] = [([], []) for _ in block]
    local = {i: _local_to_one_block(statement) for i, statement in enumerate(block) if statement.blocks}
    for buffer, i in first.items():
        if i != last[buffer] or buffer not in local.get(i, ()):
            found[i][0].append(buffer)
            found[last[buffer]][1].append(buffer)
    return found


def operands(statement: Statement, new: Buffer) -> frozenset[Buffer]:
    """What is read by the loop that first writes `new`. No other buffer can be overwritten by it."""
    if isinstance(statement, Microbatches):
        return operands(statement.users[new][0], new)
    return statement.reads if isinstance(statement, Loop) else frozenset()


def may_overwrite(statement: Statement, old: Buffer, new: Buffer) -> bool:
    """Whether the statement reads each element of `old` only to write the same one of `new`."""
    if isinstance(statement, Microbatches):
        # A microbatch touches only its own rows, so what holds for one loop of its block holds for all.
        first = statement.users[new][0]
        return statement.users[old] == [first] and old in first.reads and may_overwrite(first, old, new)
    if not isinstance(statement, Loop) or old in statement.writes or old in statement.factor_buffers:
        return False
    if old.dtype != new.dtype or new.size not in (old.size, None) or new.in_parts:
        return False
    targets = [
        attrs.evolve(store.target, buffer=old) for store in statement.stores if store.target.buffer is new
    ]
    if not all(view in targets for view in statement.loads if view.buffer is old):
        return False
    # The load of a row that fills no whole vectors would overlap the store of the one before, and wait.
    spec = kernel_spec(statement)
    assert spec is not None
    row = estimate_size(spec.sizes[-1]) * new.dtype.itemsize if len(spec.sizes) > 1 else 0
    return row % ALIGNMENT == 0 or row >= _LONG_ROW
