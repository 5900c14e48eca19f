"""Kernels that hand out work: the next element of a sequence, and the next block of clients."""

import numpy as np

from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.scalar.numba_support import (
    Pointer,
    copy_bytes,
    exchange,
    fetch_add,
    observe,
    pointer,
)


def next_element(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Describes element `i`. Only a batch of scattered rows is copied, into the scratch memory."""
    out, scratch, record, i = pointer(r[o[0]], np.int64), r[o[1]], pointer(r[o[2]], np.int64), r[o[3]]
    if record[p.LISTED]:
        copy_bytes(r[o[0]], record[p.LISTED] + 8 * i * record[p.WIDTH], 8 * record[p.WIDTH])
        return 0
    rows, batch = pointer(record[p.ROWS], np.int64), record[p.BATCH]
    if record[p.OFFSETS]:
        offsets = pointer(record[p.OFFSETS], np.int64)
        first, count = offsets[i], offsets[i + 1] - offsets[i]
    else:
        first = i * max(batch, 1)
        count = min(batch, record[p.ROW_COUNT] - first)
    read, written = p.COLUMNS, 0
    for _ in range(record[p.COLUMN_COUNT]):
        column, size, rank = record[read], record[read + 1], record[read + 2]
        if record[p.ROWS] and batch:
            for row in range(count):
                copy_bytes(scratch + row * size, column + rows[first + row] * size, size)
            out[written] = scratch
            scratch += -(-count * size // p.ALIGNMENT) * p.ALIGNMENT
        else:
            out[written] = column + (rows[first] if record[p.ROWS] else first) * size
        if batch:
            written += 1
            out[written] = count
        for axis in range(rank):
            out[written + 1 + axis] = record[read + 3 + axis]
        read, written = read + 3 + rank, written + 1 + rank
    return 0


def take_block(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Claims the next block of clients and a free accumulator. Returns the number of its clients."""
    schedule, cursor = pointer(r[o[0]], np.int64), pointer(r[o[1]], np.int64)
    while True:
        turn = fetch_add(schedule, p.NEXT_TURN, 1)
        if turn >= schedule[p.BLOCKS]:
            return 0
        block = schedule[p.ORDER + turn]
        first = schedule[p.START] + block * schedule[p.BLOCK_SIZE]
        if first <= observe(schedule, p.LAST_WANTED):
            break
    own = 0
    while exchange(schedule, p.TAKEN + own, 1):
        own = (own + 1) % p.MAX_BLOCKS
    cursor[p.FIRST], cursor[p.OWN], cursor[p.OTHER], cursor[p.NODE], cursor[p.LEVEL] = (
        first,
        own,
        -1,
        block,
        0,
    )
    return int(min(schedule[p.BLOCK_SIZE], schedule[p.STOP] - first))


def climb(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Moves a finished accumulator up the tree of blocks. Returns 1 if it must now merge OTHER into OWN.

    Of two siblings, the first to finish parks its accumulator, and the second merges. The left one is always
    the first operand, so the result does not depend on who came first.
    """
    schedule, cursor = pointer(r[o[0]], np.int64), pointer(r[o[1]], np.int64)
    if cursor[p.OTHER] >= 0:
        exchange(schedule, p.TAKEN + cursor[p.OTHER], 0)
    while 1 << cursor[p.LEVEL] < schedule[p.BLOCKS]:
        is_right = cursor[p.NODE] & 1
        meeting = (cursor[p.NODE] | 1) << cursor[p.LEVEL]  # The first block under the right sibling.
        cursor[p.NODE] >>= 1
        cursor[p.LEVEL] += 1
        if meeting < schedule[p.BLOCKS]:
            own = cursor[p.OWN]
            other = exchange(schedule, p.PARKED + meeting, own + 1) - 1
            cursor[p.OWN], cursor[p.OTHER] = (other, own) if is_right else (own, other)
            return int(other >= 0)
    schedule[p.RESULT] = cursor[p.OWN]
    return 0
