"""Computes a large array again before a late use, where its operands are kept until then anyway.

A backward pass needs an activation function's input, its output and often a term between them. Only the input
then stays in memory during the layers that follow.
"""

import collections
import itertools
from collections.abc import Sequence

import attrs
import numpy as np

from fedtypes.runtime.cpu.codegen.elementwise import COSTLY
from fedtypes.runtime.cpu.ir.analysis import Uses, estimate_bytes
from fedtypes.runtime.cpu.ir.statements import Block, Loop, Statement, Store, with_blocks, with_views
from fedtypes.runtime.cpu.ir.views import Apply, terms_of, views_of
from fedtypes.runtime.cpu.passes.fusion import fuse

_LEAST_BYTES, _MOST_TERMS = 1 << 19, 20
_LATE = 8  # A use is late if this many times the array's size has been written since the last.
_QUICK_IN_FLOAT32 = {"erf", "exp", "sigmoid", "tanh"}


def rematerialize(block: Block) -> list[Statement]:
    """The first stores stay, for `dce` to remove those that have lost all their readers."""
    statements = [with_blocks(statement, rematerialize) for statement in block]
    uses = Uses(statements)
    written = list(itertools.accumulate((estimate_bytes(x.writes) for x in statements), initial=0))
    repeats: dict[int, list[Loop]] = collections.defaultdict(list)
    for i, loop in enumerate(statements):
        if not isinstance(loop, Loop):
            continue
        late = {
            store: readers
            for store in loop.stores
            if _is_quick_and_large(store, loop)
            and (readers := _late_readers(store, i, statements, uses, written))
        }
        if late:
            stores = tuple(_redirect(store, readers, statements, uses) for store, readers in late.items())
            repeats[min(readers[0] for readers in late.values())].append(Loop(loop.count, stores, loop.spans))
    return [
        each
        for i, statement in enumerate(statements)
        for each in (fuse((*repeats[i], statement)) if i in repeats else [statement])
    ]


def _is_quick_and_large(store: Store, loop: Loop) -> bool:
    """Whether it fills a large buffer, with a little arithmetic on each element."""
    buffer = store.target.buffer
    if buffer is None or buffer.size != loop.count or buffer in loop.reads or store.combine:
        return False
    if estimate_bytes([buffer]) < _LEAST_BYTES or len(terms := terms_of([store.value])) > _MOST_TERMS:
        return False
    return not any(isinstance(term, Apply) and _is_slow(term) for term in terms)


def _is_slow(term: Apply) -> bool:
    is_quick = term.dtype == np.float32 and term.function in _QUICK_IN_FLOAT32
    return term.function == "product" or (term.function in COSTLY and not is_quick)


def _late_readers(
    store: Store, position: int, statements: Sequence[Statement], uses: Uses, written: Sequence[int]
) -> list[int]:
    """The positions of the loops that read it late, if they can have it computed again.

    `written` has the bytes that have been written before each statement.
    """
    buffer = store.target.buffer
    assert buffer is not None
    readers, size = uses.readers[buffer], estimate_bytes([buffer])
    gaps = itertools.pairwise([position, *readers])
    first = next((j for i, j in gaps if written[j] - written[i + 1] >= _LATE * size), None)
    if first is None or uses.writers[buffer] != [position] or readers[0] < position:
        return []
    late = readers[readers.index(first) :]
    operands = {view.buffer for view in views_of([store.value]) if view.buffer is not None}
    is_changed = any(position <= i < first for x in operands for i in uses.writers[x])
    kept_longer = estimate_bytes(x for x in operands if uses.last_read(x) < first)
    is_gain = 4 * kept_longer <= size
    return late if is_gain and not is_changed and all(isinstance(statements[i], Loop) for i in late) else []


def _redirect(store: Store, readers: Sequence[int], statements: list[Statement], uses: Uses) -> Store:
    """The same store into a new buffer, which the `readers` then read."""
    old = store.target.buffer
    assert old is not None
    new = attrs.evolve(old)
    for i in readers:
        loop = statements[i]
        assert isinstance(loop, Loop)
        statements[i] = with_views(loop, lambda x: attrs.evolve(x, buffer=new) if x.buffer is old else x)
    del uses.readers[old][-len(readers) :]
    return Store(attrs.evolve(store.target, buffer=new), store.value)
