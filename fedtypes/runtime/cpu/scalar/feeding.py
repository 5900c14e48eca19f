"""Kernels that hand out work: the next element of a sequence, and the next block of clients."""

import numpy as np

from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.scalar.numba_support import (
    Pointer,
    copy_bytes,
    exchange,
    fetch_add,
    observe,
    pointer,
)
from fedtypes.runtime.reduction_tree import MAX_BLOCKS


def next_element(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Describes element `i`. Only a batch of scattered rows is copied, into the scratch memory."""
    out, scratch, descriptor, i = pointer(r[o[0]], np.int64), r[o[1]], pointer(r[o[2]], np.int64), r[o[3]]
    if descriptor[abi.LISTED]:
        copy_bytes(r[o[0]], descriptor[abi.LISTED] + 8 * i * descriptor[abi.WIDTH], 8 * descriptor[abi.WIDTH])
        return 0
    rows, batch = pointer(descriptor[abi.ROWS], np.int64), descriptor[abi.BATCH]
    if descriptor[abi.OFFSETS]:
        offsets = pointer(descriptor[abi.OFFSETS], np.int64)
        first, count = offsets[i], offsets[i + 1] - offsets[i]
    else:
        first = i * max(batch, 1)
        count = min(batch, descriptor[abi.ROW_COUNT] - first)
    read, written = abi.COLUMNS, 0
    for _ in range(descriptor[abi.COLUMN_COUNT]):
        column, size, rank = descriptor[read], descriptor[read + 1], descriptor[read + 2]
        if descriptor[abi.ROWS] and batch:
            for row in range(count):
                copy_bytes(scratch + row * size, column + rows[first + row] * size, size)
            out[written] = scratch
            scratch += -(-count * size // abi.ALIGNMENT) * abi.ALIGNMENT
        else:
            out[written] = column + (rows[first] if descriptor[abi.ROWS] else first) * size
        if batch:
            written += 1
            out[written] = count
        for axis in range(rank):
            out[written + 1 + axis] = descriptor[read + 3 + axis]
        read, written = read + 3 + rank, written + 1 + rank
    return 0


def take_block(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Claims the next block of clients and a free accumulator. Returns the number of its clients."""
    schedule, cursor = pointer(r[o[0]], np.int64), pointer(r[o[1]], np.int64)
    while True:
        turn = fetch_add(schedule, abi.NEXT_TURN, 1)
        if turn >= schedule[abi.BLOCKS]:
            return 0
        block = schedule[abi.ORDER + turn]
        first = schedule[abi.START] + block * schedule[abi.BLOCK_SIZE]
        if first <= observe(schedule, abi.LAST_WANTED):
            break
    own = 0
    while exchange(schedule, abi.TAKEN + own, 1):
        own = (own + 1) % MAX_BLOCKS
    cursor[abi.FIRST], cursor[abi.OWN], cursor[abi.OTHER], cursor[abi.NODE], cursor[abi.LEVEL] = (
        first,
        own,
        -1,
        block,
        0,
    )
    return int(min(schedule[abi.BLOCK_SIZE], schedule[abi.STOP] - first))


def tree_reduce(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Moves a finished accumulator up the tree of blocks. Returns 1 if it must now merge OTHER into OWN.

    Of two siblings, the first to finish parks its accumulator, and the second merges. The left one is always
    the first operand, so the result does not depend on who came first.
    """
    schedule, cursor = pointer(r[o[0]], np.int64), pointer(r[o[1]], np.int64)
    if cursor[abi.OTHER] >= 0:
        exchange(schedule, abi.TAKEN + cursor[abi.OTHER], 0)
    while 1 << cursor[abi.LEVEL] < schedule[abi.BLOCKS]:
        is_right = cursor[abi.NODE] & 1
        meeting = (cursor[abi.NODE] | 1) << cursor[abi.LEVEL]  # The first block under the right sibling.
        cursor[abi.NODE] >>= 1
        cursor[abi.LEVEL] += 1
        if meeting < schedule[abi.BLOCKS]:
            own = cursor[abi.OWN]
            other = exchange(schedule, abi.PARKED + meeting, own + 1) - 1
            cursor[abi.OWN], cursor[abi.OTHER] = (other, own) if is_right else (own, other)
            return int(other >= 0)
    schedule[abi.RESULT] = cursor[abi.OWN]
    return 0
