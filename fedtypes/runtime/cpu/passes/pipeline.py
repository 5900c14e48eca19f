"""The order of the passes over statements, and the two that drop and move them."""

import collections
from collections.abc import Iterable

import attrs

from fedtypes.core.graph.dims import Symbol
from fedtypes.runtime.cpu.ir.statements import (
    Block,
    Fence,
    Loop,
    Repeat,
    Statement,
    Store,
    While,
    walk,
    with_blocks,
)
from fedtypes.runtime.cpu.ir.views import Buffer, views_of
from fedtypes.runtime.cpu.lowering.loop_carry import scatter_in_place, update_in_place
from fedtypes.runtime.cpu.passes.fusion import fuse
from fedtypes.runtime.cpu.passes.microbatching.split import chunk_batches
from fedtypes.runtime.cpu.passes.weight_sharding import stripe_weights


def optimize(block: Iterable[Statement], team: int) -> Block:
    block = tuple(scatter_in_place(drop_dead(tuple(block))))
    block = hoist(block, collections.Counter(b for s in walk(block) if not s.blocks for b in s.writes))
    block = tuple(update_in_place(drop_dead(tuple(fuse(tuple(block))))))
    block = tuple(chunk_batches(block))
    return tuple(stripe_weights(block, team)) if team > 1 else block


def drop_dead(block: Block) -> Block:
    """Removes the stores that nothing reads, even through a loop's state."""
    needs: dict[Buffer | None, set[Buffer | None]] = collections.defaultdict(set)
    for statement in walk(block):
        if isinstance(statement, Loop):
            for store in statement.stores:
                target = store.target.buffer
                owner = target if target is not None and target.size is not None else None
                needs[owner] |= {view.buffer for view in views_of([store.value])} | statement.factor_buffers
        elif not statement.blocks:
            needs[None] |= statement.reads
    live: set[Buffer | None] = set()
    pending: list[Buffer | None] = [None]
    while pending:
        if (buffer := pending.pop()) not in live:
            live.add(buffer)
            pending.extend(needs[buffer])

    def is_live(buffer: Buffer | None) -> bool:
        return buffer in live or (buffer is not None and buffer.size is None)

    def sweep(statements: Block) -> Iterable[Statement]:
        for statement in statements:
            if isinstance(statement, Fence):
                yield Fence(frozenset(filter(is_live, statement.buffers)))
            elif not isinstance(statement, Loop):
                yield with_blocks(statement, sweep)
            elif stores := tuple(store for store in statement.stores if is_live(store.target.buffer)):
                yield statement if len(stores) == len(statement.stores) else _with_stores(statement, stores)

    return tuple(sweep(block))


def _with_stores(loop: Loop, stores: tuple[Store, ...]) -> Loop:
    kept = attrs.evolve(loop, stores=stores)
    has_product = any(getattr(term, "function", None) == "product" for term in kept.terms)
    return kept if has_product else attrs.evolve(kept, factors=None)


def hoist(block: Block, writers: collections.Counter[Buffer]) -> list[Statement]:
    """Moves out of each loop what is the same in all its steps."""
    result: list[Statement] = []
    for statement in block:
        statement = with_blocks(statement, lambda inner: hoist(inner, writers))
        if isinstance(statement, Repeat | While):
            moved = _invariants(statement, writers)
            result += moved
            statement = _without(statement, set(moved))
        result.append(statement)
    return result


def _without(loop: Statement, moved: set[Statement]) -> Statement:
    return with_blocks(loop, lambda block: [statement for statement in block if statement not in moved])


def _invariants(loop: Repeat | While, writers: collections.Counter[Buffer]) -> list[Statement]:
    changing = set(loop.writes)
    bound: set[Symbol] = {loop.index} if isinstance(loop, Repeat) else set()
    found: list[Statement] = []
    for statement in (statement for block in loop.blocks for statement in block):
        bound.update(statement.binds)
        if (
            isinstance(statement, Loop)
            and statement.count != 1
            and changing.isdisjoint(statement.reads)
            and bound.isdisjoint(statement.symbols)
            and all(writers[buffer] == 1 and buffer.size is not None for buffer in statement.writes)
        ):
            found.append(statement)
            changing -= statement.writes
    return found
