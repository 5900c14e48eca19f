"""Loop-invariant code motion."""

import collections

from fedtypes.core.graph.dims import Symbol
from fedtypes.runtime.cpu.ir.statements import Block, Loop, Repeat, Statement, While, walk, with_blocks
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.passes.estimates import estimate_size

# What is moved out stays in memory, on each device, throughout the loop. So there is room for a few arrays
# like the loop's state, such as the server's weights in the client's layout, and not for a frozen backbone.
_SPARE_BYTES, _STATE_COPIES = 1 << 22, 2


def licm(block: Block) -> list[Statement]:
    """Moves out of each loop what is the same in all its steps."""
    return _hoist(block, collections.Counter(b for s in walk(block) if not s.blocks for b in s.writes))


def _hoist(block: Block, writers: collections.Counter[Buffer]) -> list[Statement]:
    result: list[Statement] = []
    for statement in block:
        statement = with_blocks(statement, lambda inner: _hoist(inner, writers))
        if isinstance(statement, Repeat | While):
            moved = _invariants(statement, writers)
            result += moved
            statement = _without(statement, set(moved))
        result.append(statement)
    return result


def _without(loop: Statement, moved: set[Statement]) -> Statement:
    return with_blocks(loop, lambda block: [statement for statement in block if statement not in moved])


def _bytes_written(loop: Loop) -> int:
    return sum(
        estimate_size(loop.count) * store.target.dtype.itemsize for store in loop.stores if not store.combine
    )


def _invariants(loop: Repeat | While, writers: collections.Counter[Buffer]) -> list[Statement]:
    changing = set(loop.writes)
    bound: set[Symbol] = {loop.index} if isinstance(loop, Repeat) else set()
    found: list[Statement] = []
    commits = (x for block in loop.blocks for x in block if isinstance(x, Loop) and x.commit)
    room = _SPARE_BYTES + _STATE_COPIES * sum(map(_bytes_written, commits))
    for statement in (statement for block in loop.blocks for statement in block):
        bound.update(statement.binds)
        if (
            isinstance(statement, Loop)
            and statement.count != 1
            and changing.isdisjoint(statement.reads)
            and bound.isdisjoint(statement.symbols)
            and all(writers[buffer] == 1 and buffer.size is not None for buffer in statement.writes)
            and _bytes_written(statement) <= room
        ):
            room -= _bytes_written(statement)
            found.append(statement)
            changing -= statement.writes
    return found
