"""The interpreter that runs a program's table of kernels, and the helpers that share its large ones."""

import numpy as np

from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.scalar.numba_support import (
    Pointer,
    address_of,
    call,
    copy_bytes,
    exchange,
    fetch_add,
    helper,
    observe,
    pointer,
    replace_if,
)

_CALLS_BETWEEN_CLOCKS = 16


@helper
def _now(r: Pointer) -> int:
    """Python's own clock, which from 3.13 on writes the time instead of returning it."""
    r[p.CLOCK_OUT] = 0
    returned = call(r[p.CLOCK], address_of(r, p.CLOCK_OUT), 0, 0, 0)
    return int(r[p.CLOCK_OUT] or returned)


@helper
def _run_part(team: Pointer, part: int) -> None:
    if replace_if(team, part * p.LINE, p.POSTED, p.CLAIMED):
        call(team[p.TEAM_KERNEL], team[p.TEAM_REGISTERS], team[p.TEAM_OPERANDS], part, team[p.TEAM_SIZE])
        exchange(team, part * p.LINE, p.IDLE)


@helper
def _run_shared(team: Pointer, kernel: int, registers: int, operands: int) -> None:
    """Each helper has its own part, which keeps its cache warm. If it is not there, the leader does it."""
    team[p.TEAM_KERNEL], team[p.TEAM_REGISTERS], team[p.TEAM_OPERANDS] = kernel, registers, operands
    for part in range(1, team[p.TEAM_SIZE]):
        exchange(team, part * p.LINE, p.POSTED)
    call(kernel, registers, operands, 0, team[p.TEAM_SIZE])
    for part in range(1, team[p.TEAM_SIZE]):
        while observe(team, part * p.LINE) != p.IDLE:
            _run_part(team, part)


def assist(team: Pointer, unused: Pointer, part: int, patience: int) -> int:
    """Does one helper's parts until it has looked `patience` times in vain. Returns its state."""
    idle, state = 0, p.IDLE
    while idle < patience and state != p.DISMISSED:
        idle, state = idle + 1, observe(team, part * p.LINE)
        if state == p.POSTED:
            _run_part(team, part)
            idle = 0
    return state


def fork(r: Pointer, operands: Pointer, part: int, parts: int) -> int:
    """Runs the code from `entry` to its HOST instruction for one chunk after another, until all are claimed.

    A part's first chunk is always the same, which keeps its cache warm.
    """
    entry, start, stop = r[operands[0]], r[operands[2]], r[operands[3]]
    address = r[p.COPIES] + part * r[p.COPY_BYTES]
    copy_bytes(address, address_of(r, 0), r[p.COPY_BYTES])
    own = pointer(address, np.int64)
    own[p.TEAM], own[p.PART], own[p.CHUNK] = 0, part, start + part
    while own[p.CHUNK] < stop:
        own[p.PC] = entry
        while call(r[p.DRIVER], address, r[p.CODE], 0, 0) == p.PAUSED:
            pass
        own[p.CHUNK] = start + fetch_add(r, operands[1], 1)
    return 0


def drive(r: Pointer, code: Pointer, part: int, parts: int) -> int:
    """Runs from the register PC until a HOST instruction, or until its slice of time is over."""
    pc, calls, deadline = r[p.PC], 0, 0
    while True:
        op, a, b, c = code[pc], code[pc + 1], code[pc + 2], code[pc + 3]
        if op == p.CALL or op == p.CALL_SHARED:
            started = _now(r) if r[p.TIMES] else 0
            if op == p.CALL_SHARED and r[p.TEAM]:
                _run_shared(pointer(r[p.TEAM], np.int64), b, address_of(r, 0), address_of(code, pc + 4))
                calls = _CALLS_BETWEEN_CLOCKS
            else:
                r[a] = call(b, address_of(r, 0), address_of(code, pc + 4), 0, 1)
            if started:
                times = pointer(r[p.TIMES], np.int64)
                fetch_add(times, pc, _now(r) - started)
                fetch_add(times, pc + 1, 1)
            pc, calls = pc + c, calls + 1
        elif op == p.JUMP_UNLESS_LESS:
            if r[b] >= r[c]:
                pc, calls = a - 4, calls + (a <= pc)
        elif op == p.ADD:
            r[a] = r[b] + r[c]
        elif op == p.MUL:
            r[a] = r[b] * r[c]
        elif op == p.LOAD:
            r[a] = pointer(r[b], np.int64)[r[c]]
        elif op == p.MIN:
            r[a] = min(r[b], r[c])
        elif op == p.MAX:
            r[a] = max(r[b], r[c])
        elif op == p.FLOORDIV:
            r[a] = r[b] // r[c]
        else:
            r[p.PC] = pc
            return p.STOPPED
        pc += 4
        if calls >= _CALLS_BETWEEN_CLOCKS:
            calls, now = 0, _now(r)
            deadline = deadline or now + p.SLICE_NS
            if now > deadline:
                r[p.PC] = pc
                return p.PAUSED
