"""Runs each update of a weight as soon as its gradient is there.

An optimizer's updates all follow the backward pass. Moved up, each finds its gradient still in the cache, and
the gradients of a whole model never need memory together.
"""

import collections

from fedtypes.runtime.cpu.ir.statements import Block, Loop, Statement, with_blocks
from fedtypes.runtime.cpu.ir.views import Buffer


def schedule_updates(block: Block) -> list[Statement]:
    last_read: dict[Buffer, int] = collections.defaultdict(int)
    last_write: dict[Buffer, int] = collections.defaultdict(int)
    # A group is one statement that stays, and the updates that follow it. Both maps give a group's index.
    groups: list[list[Statement]] = [[]]
    for statement in (with_blocks(x, schedule_updates) for x in block):
        if _is_update(statement):
            used = statement.reads | statement.writes
            group = max(*(last_write[x] for x in used), *(last_read[x] for x in statement.writes))
        else:
            group = len(groups)
            groups.append([])
        groups[group].append(statement)
        last_read.update({x: max(group, last_read[x]) for x in statement.reads})
        last_write.update(dict.fromkeys(statement.writes, group))
    return [statement for group in groups for statement in group]


def _is_update(statement: Statement) -> bool:
    """Whether it changes arrays in place and makes no new one. To move, its sizes must be static."""
    return (
        isinstance(statement, Loop)
        and statement.count != 1
        and statement.writes <= statement.reads
        and not statement.symbols
        and all(buffer.size is not None for buffer in statement.writes)
    )
