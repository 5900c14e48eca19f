"""One device's registers and scratch memory for one program, and the loop that runs the interpreter."""

import collections
import ctypes
import functools
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from fedtypes.runtime.cpu.native import abi, loader
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm.memory import HUGE_PAGE, TOO_MANY_ELEMENTS, Memory, address_of
from fedtypes.runtime.cpu.vm.program import Finish, Program
from fedtypes.runtime.profiling import active_profiles

_KERNEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)  # Calls through it release the GIL.
# `time.perf_counter_ns` in C, which needs no GIL and is there on every system.
_CLOCK = getattr(
    ctypes.pythonapi, "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"
)


@functools.cache
def interpreter_function(name: str) -> Callable[[int, int, int, int], int]:
    return _KERNEL(loader.load([ScalarKernel("interpreter", name)])[0])


class Job(Protocol):
    """What one run of a program works on. Each host call gets it first."""

    def check_cancelled(self) -> None:
        """Raises if the work should stop."""


class Frame:
    def __init__(self, program: Program) -> None:
        self._words = program.registers.copy()
        self.registers = self._words.data
        self.objects: dict[int, Any] = {}
        self._guarded = program.options.guarded
        self._memory: dict[int, Memory] = {}  # A slot's by its register, and static arenas by keys up to 0.
        self._capacities: dict[int, set[int]] = collections.defaultdict(set)
        self._addresses = address_of(self._words), address_of(program.code)
        self.registers[abi.CLOCK] = ctypes.cast(_CLOCK, ctypes.c_void_p).value or 0
        self.registers[abi.CODE] = address_of(program.code)
        self.registers[abi.INTERPRETER] = loader.load([ScalarKernel("interpreter", "interpret")])[0]
        for i, arena in enumerate(program.arenas):
            self._memory[-i] = memory = Memory(arena.size, self._guarded)
            for register, offset in arena.offsets.items():
                self.registers[register] = memory.address + offset

    def reserve(self, slot: int, size: int, capacities: Mapping[int, int]) -> int:
        """The address of `size` bytes in a slot. The registers of `capacities` hold while it is valid."""
        # A guarded slot is made anew for each buffer, so that it is never larger than that.
        if self._guarded or slot not in self._memory or self._memory[slot].size < size:
            if slot in self._memory:
                self._memory.pop(slot).check_guards()
            for register in self._capacities.pop(slot, ()):
                self.registers[register] = -1
            self._memory[slot] = Memory(size, self._guarded, huge_from=HUGE_PAGE // 2)
        for register, value in () if self._guarded else capacities.items():
            self.registers[register] = value
            self._capacities[slot].add(register)
        return self._memory[slot].address

    def run(self, program: Program, job: Job, group: int) -> None:
        registers, interpret, profiles = self.registers, interpreter_function("interpret"), active_profiles()
        times = np.zeros(len(program.code), np.int64) if profiles else None
        registers[abi.PC], registers[abi.GROUP] = 0, group
        registers[abi.TIMES] = 0 if times is None else address_of(times)
        while True:
            status = interpret(*self._addresses, 0, 0)
            job.check_cancelled()
            if status == abi.PAUSED:
                continue
            pc = registers[abi.PC]
            if status == abi.OVERFLOWED:
                raise MemoryError(TOO_MANY_ELEMENTS)
            call = program.host_calls[pc]
            if isinstance(call, Finish):
                break
            started = time.perf_counter_ns()
            call.run(self, job)
            if times is not None:
                times[pc : pc + 2] += time.perf_counter_ns() - started, 1
            registers[abi.PC] = pc + 4
        self.objects.clear()
        for memory in self._memory.values() if self._guarded else ():
            memory.check_guards()
        for profile in profiles:
            assert times is not None
            profile._add((info, int(times[pc])) for pc, info in program.kernels.items() if times[pc + 1])


def run(program: Program, job: Job, group: int = 0) -> None:
    """`group` is the address of a thread group's slots. A frame that meets an error is not used again."""
    try:
        frame = program.idle_frames.pop()
    except IndexError:
        frame = Frame(program)
    frame.run(program, job, group)
    program.idle_frames.append(frame)
