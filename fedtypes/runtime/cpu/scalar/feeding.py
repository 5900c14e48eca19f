"""Kernels that hand out work: the next element of a sequence, and the next block of clients."""

import numpy as np

from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.scalar.numba_support import (
    Pointer,
    atomic_load,
    copy_bytes,
    exchange,
    fetch_add,
    inlined,
    pointer,
    prefetch,
)
from fedtypes.runtime.reduction_tree import MAX_BLOCKS

_MOST_NUMBERS = 2**62
_MOST_PREFETCHED = 2048  # In bytes. The processor notices a longer run by itself.


@inlined
def _describe(words: int, scratch: int, descriptor: Pointer, i: int) -> None:
    """Writes the pointer and the sizes of each leaf of element `i` to the address `words`."""
    out = pointer(words, np.int64)
    if descriptor[abi.LISTED]:
        copy_bytes(words, descriptor[abi.LISTED] + 8 * i * descriptor[abi.WIDTH], 8 * descriptor[abi.WIDTH])
        return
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
            # A small model would wait for its data longer than it computes. The next element mostly follows.
            for ahead in range(0, min(2 * count * size, _MOST_PREFETCHED), abi.ALIGNMENT):
                prefetch(out[written] + ahead)
        if batch:
            written += 1
            out[written] = count
        for axis in range(rank):
            out[written + 1 + axis] = descriptor[read + 3 + axis]
        read, written = read + 3 + rank, written + 1 + rank


def next_element(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Describes element `i`. Only a batch of scattered rows is copied, into the scratch memory."""
    _describe(r[o[0]], r[o[1]], pointer(r[o[2]], np.int64), r[o[3]])
    return 0


def stack_elements(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Copies consecutive elements. Each leaf has three operands: its target, its bytes and its words."""
    words, descriptor, first, count = pointer(r[o[0]], np.int64), pointer(r[o[2]], np.int64), r[o[3]], r[o[4]]
    for i in range(count):
        _describe(r[o[0]], r[o[1]], descriptor, first + i)
        at = 0
        for leaf in range(6, 6 + 3 * r[o[5]], 3):
            size = r[o[leaf + 1]]
            copy_bytes(r[o[leaf]] + i * size, words[at], size)
            at += r[o[leaf + 2]]
    return 0


def next_numbers(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Moves `first` to the next part of a range, and returns its length. A whole one may not fit an int64."""
    first, following = pointer(r[o[0]], np.int64), pointer(r[o[1]], np.int64)
    start, stop, step = following[0], pointer(r[o[2]], np.int64)[0], pointer(r[o[3]], np.int64)[0]
    low, high = (start, stop) if step > 0 else (stop, start)
    if low >= high:
        return 0
    stride = np.uint64(step) if step > 0 else ~np.uint64(step) + np.uint64(1)
    steps = (np.uint64(high) - np.uint64(low) - np.uint64(1)) // stride
    first[0] = start
    if steps < np.uint64(_MOST_NUMBERS):
        following[0] = stop
        return int(np.int64(steps)) + 1
    following[0] = np.int64(np.uint64(start) + np.uint64(step) * np.uint64(_MOST_NUMBERS))
    return _MOST_NUMBERS


def take_block(r: Pointer, o: Pointer, part: int, parts: int) -> int:
    """Claims the next block of clients and a free accumulator. Returns the number of its clients."""
    schedule, cursor = pointer(r[o[0]], np.int64), pointer(r[o[1]], np.int64)
    while True:
        turn = fetch_add(schedule, abi.NEXT_TURN, 1)
        if turn >= schedule[abi.BLOCKS]:
            return 0
        block = schedule[abi.ORDER + turn]
        first = schedule[abi.START] + block * schedule[abi.BLOCK_SIZE]
        if first <= atomic_load(schedule, abi.LAST_WANTED):
            break
    own = 0
    while exchange(schedule, abi.TAKEN + own, 1):
        own = (own + 1) % MAX_BLOCKS
    cursor[abi.FIRST], cursor[abi.OWN], cursor[abi.OTHER] = first, own, -1
    cursor[abi.NODE], cursor[abi.LEVEL] = block, 0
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
