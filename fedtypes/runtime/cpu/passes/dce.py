"""Dead code elimination."""

import collections
from collections.abc import Iterable

import attrs

from fedtypes.runtime.cpu.ir.statements import Block, Fence, Loop, Statement, Store, walk, with_blocks
from fedtypes.runtime.cpu.ir.views import Buffer, views_of


def dce(block: Block) -> Block:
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
    return kept if has_product else attrs.evolve(kept, contraction=None)
