"""Moves up the loops that free memory, such as the updates of weights.

An optimizer's updates all follow the backward pass, and so do the gradients that have fused with them. Moved
up, each finds its operands still in the cache, and those of a whole model never need memory together.
"""

import collections
from collections.abc import Iterable

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Symbol
from fedtypes.runtime.cpu.ir.analysis import Uses, estimate_bytes
from fedtypes.runtime.cpu.ir.statements import Block, Branch, Loop, Statement, with_blocks
from fedtypes.runtime.cpu.ir.views import Buffer


def schedule(block: Block) -> list[Statement]:
    statements = [with_blocks(statement, schedule) for statement in block]
    uses = Uses(statements)
    last_read: dict[Buffer, int] = collections.defaultdict(int)
    last_write: dict[Buffer | Symbol, int] = collections.defaultdict(int)
    # A group is one statement that stays, and the loops that move up to it. Both maps give a group's index.
    groups: list[list[Statement]] = [[]]
    for i, statement in enumerate(statements):
        if isinstance(statement, Loop) and _should_move(statement, i, uses):
            used: list[Buffer | Symbol] = [*statement.reads, *statement.writes, *statement.symbols]
            group = max(*(last_write[x] for x in used), *(last_read[x] for x in statement.writes))
        else:
            group = len(groups)
            groups.append([])
        groups[group].append(statement)
        last_read.update({x: max(group, last_read[x]) for x in statement.reads})
        last_write.update(dict.fromkeys([*statement.writes, *_sizes_settled(statement)], group))
    return [statement for group in groups for statement in group]


def _should_move(loop: Loop, position: int, uses: Uses) -> bool:
    """Whether it only changes arrays in place, or is the last to read more than it makes."""
    if loop.count == 1 or any(buffer.size is None for buffer in loop.writes):
        return False
    made = loop.writes - loop.reads
    freed = (x for x in loop.reads - loop.writes if uses.writers[x] and uses.last_read(x) == position)
    return not made or estimate_bytes(made) < estimate_bytes(freed)


def _sizes_settled(statement: Statement) -> Iterable[Symbol]:
    """Those that it binds, or may check."""
    return dims.symbols(statement.condition) if isinstance(statement, Branch) else statement.binds
