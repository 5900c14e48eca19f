"""Removes the copies with which a loop's new state replaces the old.

Lowering computes the new state into a staging buffer, and ends the step with a `commit` loop that copies it.
"""

from collections.abc import Iterator, Sequence

import attrs

from fedtypes.runtime.cpu.ir.analysis import Uses
from fedtypes.runtime.cpu.ir.statements import Alias, Block, Loop, Statement, with_blocks
from fedtypes.runtime.cpu.ir.views import Buffer, View


def _commits(statements: Sequence[Statement]) -> Iterator[tuple[int, Buffer, Buffer]]:
    """The position of each commit, its staging buffer, and its state."""
    for i, statement in enumerate(statements):
        if isinstance(statement, Loop) and statement.commit:
            (staged,), (state,) = statement.reads, statement.writes
            yield i, staged, state


def _copied_from(statement: Statement) -> Buffer | None:
    """The buffer that a statement does nothing but copy, element for element."""
    if not isinstance(statement, Loop) or len(statement.stores) != 1:
        return None
    source, target = statement.stores[0].value, statement.stores[0].target
    is_copy = isinstance(source, View) and attrs.evolve(source, buffer=target.buffer) == target
    return source.buffer if is_copy and isinstance(source, View) and target.offset == 0 else None


def scatter_in_place(block: Block) -> list[Statement]:
    """Where the new state is a copy of the old with a few rows changed, changes those in the old."""
    statements = [with_blocks(statement, scatter_in_place) for statement in block]
    uses, dropped = Uses(statements), set[int]()
    for last, staged, state in _commits(statements):
        staging = uses.writers[staged][0]
        changed = _copied_from(statements[staging])
        if changed is None or not uses.writers[changed] or changed.size != state.size or changed.in_parts:
            continue
        at = uses.writers[changed][0]
        if _copied_from(statements[at]) is state and uses.last_read(state) <= at:
            statements[at] = Alias(changed, state)
            dropped |= {staging, last}
    return [statement for i, statement in enumerate(statements) if i not in dropped]


def update_in_place(block: Block) -> list[Statement]:
    """Writes a loop's new state straight over the old, wherever nothing still needs that."""
    statements = [with_blocks(statement, update_in_place) for statement in block]
    uses, dropped = Uses(statements), set[int]()
    for last, staged, state in _commits(statements):
        writers = uses.writers[staged]
        if len(writers) != 1 or not isinstance(writer := statements[at := writers[0]], Loop):
            continue
        renamed = _renamed(writer, staged, state)
        targets = [store.target for store in renamed.stores if store.target.buffer is state]
        if (
            state not in writer.factor_buffers
            and all(view in targets for view in writer.loads if view.buffer is state)
            and uses.last_read(state) <= at
            and uses.readers[staged] == [last]
        ):
            statements[at] = renamed
            dropped.add(last)
    return [statement for i, statement in enumerate(statements) if i not in dropped]


def _renamed(loop: Loop, old: Buffer, new: Buffer) -> Loop:
    def rename(view: View) -> View:
        return attrs.evolve(view, buffer=new) if view.buffer is old else view

    return attrs.evolve(
        loop, stores=tuple(attrs.evolve(store, target=rename(store.target)) for store in loop.stores)
    )
