"""One device's registers and scratch memory for one program, and the loop that runs the driver."""

import ctypes
import functools
import itertools
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.native import loader
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm.memory import Memory, address_of, round_up
from fedtypes.runtime.cpu.vm.program import Finish, Program
from fedtypes.runtime.profiling import active_profiles

_KERNEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)  # Calls through it release the GIL.
# `time.perf_counter_ns` in C, which needs no GIL and is there on every system.
_CLOCK = getattr(
    ctypes.pythonapi, "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"
)
# On a huge page, weights of about this size or more cannot collide with themselves in the cache.
_LARGE_ARENA = 2**18


@functools.cache
def driver_function(name: str) -> Callable[[int, int, int, int], int]:
    return _KERNEL(loader.load([ScalarKernel("interpreter", name)])[0])


class Job(Protocol):
    def check_wanted(self) -> None:
        """Raises if the work should stop."""


class Frame:
    def __init__(self, program: Program) -> None:
        self._words = program.registers.copy()
        self.registers = self._words.data
        self.objects: dict[int, Any] = {}
        self._guarded = program.options.guarded
        self._memory: dict[int, Memory] = {}
        self._addresses = address_of(self._words), address_of(program.code)
        self.registers[p.CLOCK] = ctypes.cast(_CLOCK, ctypes.c_void_p).value or 0
        self.registers[p.CODE] = address_of(program.code)
        self.registers[p.DRIVER] = loader.load([ScalarKernel("interpreter", "drive")])[0]
        if self._guarded:
            for slot, size in program.static_slots.items():
                self._memory[slot] = Memory(size, guarded=True)
                self.registers[slot] = self._memory[slot].address
        else:
            offsets = list(itertools.accumulate(map(round_up, program.static_slots.values()), initial=0))
            self._arena = Memory(offsets[-1], huge=offsets[-1] >= _LARGE_ARENA)
            for slot, offset in zip(program.static_slots, offsets):
                self.registers[slot] = self._arena.address + offset

    def grow(self, slot: int, capacity: int, wanted: int) -> None:
        if (old := self._memory.pop(slot, None)) is not None:
            old.check_guards()
        self._memory[slot] = Memory(wanted, self._guarded)
        # A guarded slot is made anew for each buffer, so that it is never larger than that.
        self.registers[slot], self.registers[capacity] = (
            self._memory[slot].address,
            -1 if self._guarded else wanted,
        )

    def run(self, program: Program, job: Job, team: int) -> None:
        registers, drive, profiles = self.registers, driver_function("drive"), active_profiles()
        times = np.zeros(len(program.code), np.int64) if profiles else None
        registers[p.PC], registers[p.TEAM], registers[p.TIMES] = (
            0,
            team,
            0 if times is None else address_of(times),
        )
        while True:
            status = drive(*self._addresses, 0, 0)
            job.check_wanted()
            if status == p.PAUSED:
                continue
            pc = registers[p.PC]
            stop = program.stops[pc]
            if isinstance(stop, Finish):
                break
            started = time.perf_counter_ns()
            stop.run(self, job)
            if times is not None:
                times[pc : pc + 2] += time.perf_counter_ns() - started, 1
            registers[p.PC] = pc + 4
        self.objects.clear()
        for memory in self._memory.values() if self._guarded else ():
            memory.check_guards()
        for profile in profiles:
            profile._add(program.sites, times)


def run(program: Program, job: Job, team: int = 0) -> None:
    """`team` is the address of the helpers' mailbox. A frame that meets an error is not used again."""
    try:
        frame = program.idle_frames.pop()
    except IndexError:
        frame = Frame(program)
    frame.run(program, job, team)
    program.idle_frames.append(frame)
