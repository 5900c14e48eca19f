"""The interpreter that runs a program's table of kernels, and the workers that share its large ones."""

import numpy as np

from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.scalar.numba_support import (
    Pointer,
    address_of,
    atomic_load,
    call,
    compare_exchange,
    copy_bytes,
    exchange,
    fetch_add,
    inlined,
    pointer,
    product_overflows,
    saturating_add,
)

# Reading the clock takes as long as a small kernel. So it is done more rarely while calls are that quick.
_CALLS_PER_CLOCK_READ, _QUICK_CALLS_PER_CLOCK_READ, _QUICK_NS = 16, 64, 20_000


@inlined
def _now(r: Pointer) -> int:
    """Python's own clock, which from 3.13 on writes the time instead of returning it."""
    r[abi.CLOCK_OUT] = 0
    returned = call(r[abi.CLOCK], address_of(r, abi.CLOCK_OUT), 0, 0, 0)
    return int(r[abi.CLOCK_OUT] or returned)


@inlined
def _run_part(slots: Pointer, part: int) -> None:
    if compare_exchange(slots, part * abi.LINE, abi.POSTED, abi.CLAIMED):
        call(
            slots[abi.TASK_KERNEL],
            slots[abi.TASK_REGISTERS],
            slots[abi.TASK_OPERANDS],
            part,
            slots[abi.TASK_PARTS],
        )
        exchange(slots, part * abi.LINE, abi.IDLE)


@inlined
def _run_shared(slots: Pointer, kernel: int, registers: int, operands: int) -> None:
    """Each worker has its own part, which keeps its cache warm. The leader takes those still unclaimed."""
    parts = slots[abi.TASK_PARTS] = atomic_load(slots, abi.GROUP_SIZE)
    slots[abi.TASK_KERNEL], slots[abi.TASK_REGISTERS], slots[abi.TASK_OPERANDS] = kernel, registers, operands
    for part in range(1, parts):
        exchange(slots, part * abi.LINE, abi.POSTED)
    call(kernel, registers, operands, 0, parts)
    for part in range(1, parts):
        while atomic_load(slots, part * abi.LINE) != abi.IDLE:
            _run_part(slots, part)


def assist(slots: Pointer, limits: Pointer, part: int, unused: int) -> int:
    """A worker's loop. It ends after `limits[0]` polls in a row without a task, or after `limits[1]` tasks.

    Returns the state that it saw last.
    """
    idle, done, state = 0, 0, abi.IDLE
    while idle < limits[0] and done < limits[1] and state != abi.DISMISSED:
        idle, state = idle + 1, atomic_load(slots, part * abi.LINE)
        if state == abi.POSTED:
            _run_part(slots, part)
            idle, done = 0, done + 1
    return state


def fork(r: Pointer, operands: Pointer, part: int, parts: int) -> int:
    """Runs the code from `entry` to its HOST instruction for each microbatch that this thread can claim.

    A part's first microbatch is always the same, which keeps its cache warm.
    """
    entry, start, stop = r[operands[0]], r[operands[2]], r[operands[3]]
    address = r[abi.COPIES] + part * r[abi.COPY_BYTES]
    copy_bytes(address, address_of(r, 0), r[abi.COPY_BYTES])
    own = pointer(address, np.int64)
    own[abi.GROUP], own[abi.PART], own[abi.MICROBATCH] = 0, part, start + part
    while own[abi.MICROBATCH] < stop:
        own[abi.PC] = entry
        while call(r[abi.INTERPRETER], address, r[abi.CODE], 0, 0) == abi.PAUSED:
            pass
        own[abi.MICROBATCH] = start + parts + fetch_add(r, operands[1], 1)
    return 0


def interpret(r: Pointer, code: Pointer, part: int, parts: int) -> int:
    """Runs from the register PC until a HOST instruction, or until its time slice is over."""
    pc, calls_left, first_read, last_read = r[abi.PC], _CALLS_PER_CLOCK_READ, 0, 0
    while True:
        op, a, b, c = code[pc], code[pc + 1], code[pc + 2], code[pc + 3]
        if op == abi.CALL or op == abi.CALL_SHARED:
            started = _now(r) if r[abi.TIMES] else 0
            if op == abi.CALL_SHARED and r[abi.GROUP]:
                _run_shared(pointer(r[abi.GROUP], np.int64), b, address_of(r, 0), address_of(code, pc + 4))
                calls_left = 0
            else:
                r[a] = call(b, address_of(r, 0), address_of(code, pc + 4), 0, 1)
            if started:
                times = pointer(r[abi.TIMES], np.int64)
                fetch_add(times, pc, _now(r) - started)
                fetch_add(times, pc + 1, 1)
            pc, calls_left = pc + c, calls_left - 1
        elif op == abi.JUMP_UNLESS_LESS:
            if r[b] >= r[c]:
                pc, calls_left = a - 4, calls_left - (a <= pc)
        elif op == abi.ADD:
            r[a] = saturating_add(r[b], r[c])  # The end of a slice may be as large as an int64.
        elif op == abi.MUL:
            if product_overflows(r[b], r[c]):
                return abi.OVERFLOWED
            r[a] = r[b] * r[c]
        elif op == abi.LOAD:
            r[a] = pointer(r[b], np.int64)[r[c]]
        elif op == abi.MIN:
            r[a] = min(r[b], r[c])
        elif op == abi.MAX:
            r[a] = max(r[b], r[c])
        elif op == abi.FLOORDIV:
            r[a] = r[b] // r[c]
        else:
            r[abi.PC] = pc
            return abi.STOPPED
        pc += 4
        if calls_left <= 0:
            now = _now(r)
            calls_left = _QUICK_CALLS_PER_CLOCK_READ if now - last_read < _QUICK_NS else _CALLS_PER_CLOCK_READ
            first_read, last_read = first_read or now, now
            if now - first_read > abi.SLICE_NS:
                r[abi.PC] = pc
                return abi.PAUSED
