"""An assembled program, and the places where it returns to Python."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import numpy as np

from fedtypes.core.federated.primitives import as_client
from fedtypes.core.graph.dims import Symbol
from fedtypes.runtime.cpu.native.target import Target, current_target
from fedtypes.runtime.cpu.vm.allocator import lay_out
from fedtypes.runtime.cpu.vm.memory import address_of, as_native, copy_from
from fedtypes.runtime.profiling import KernelInfo


@attrs.frozen(cache_hash=True)
class Options:
    """All that a program depends on besides its graph.

    Attributes:
        threads: The size of the thread group that shares large kernels.
        is_mesh: Whether its workers are there all the time. Otherwise they are devices that have run out of
            clients, and only much larger kernels are split for them.
        guarded: Each buffer has memory of its own, between guard bytes that are checked after each run.
    """

    target: Target
    threads: int
    is_mesh: bool
    guarded: bool

    @staticmethod
    def current(threads: int = 1, *, is_mesh: bool = True) -> Options:
        return Options(
            current_target(), threads, is_mesh or threads == 1, os.environ.get("FEDTYPES_GUARD_BYTES") == "1"
        )


class Frame(Protocol):
    """What a host call sees of the device that makes it."""

    registers: memoryview
    objects: dict[int, Any]

    def reserve(self, slot: int, size: int, capacities: Mapping[int, int]) -> int: ...


@attrs.frozen
class NumberPort:
    """A port moves one input or output of a host call between a frame's registers and Python."""

    register: int

    def read(self, frame: Frame) -> int:
        return frame.registers[self.register]

    def write(self, frame: Frame, value: Any) -> None:
        frame.registers[self.register] = value


def _bind_sizes(frame: Frame, registers: tuple[int, ...], value: Any) -> None:
    if any(registers):
        for register, size in zip(registers, value.shape):
            if register:
                frame.registers[register] = size


@attrs.frozen
class ObjectPort:
    """A value that only Python can hold. `shape` is as for writing an `ArrayPort`."""

    register: int
    shape: tuple[int, ...] = ()

    def read(self, frame: Frame) -> Any:
        return frame.objects[self.register]

    def write(self, frame: Frame, value: Any) -> None:
        frame.objects[self.register] = value
        _bind_sizes(frame, self.shape, value)


@attrs.frozen
class DescriptorPort(ObjectPort):
    def write(self, frame: Frame, value: Any) -> None:
        frame.objects[self.register], frame.registers[self.register] = value, value.address


@attrs.frozen
class ArrayPort:
    """`shape` has the register of each size. For writing, it has 0 where the size is known already."""

    register: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def read(self, frame: Frame) -> np.ndarray:
        registers = frame.registers
        return copy_from(registers[self.register], tuple([registers[i] for i in self.shape]), self.dtype)

    def write(self, frame: Frame, value: Any) -> None:
        array = frame.objects[self.register] = as_native(value, self.dtype)
        frame.registers[self.register] = address_of(array)
        _bind_sizes(frame, self.shape, array)


Port = NumberPort | ObjectPort | ArrayPort


@attrs.frozen
class Action:
    """Calls Python. `position` is the register that says for which client, if it is for one."""

    function: Callable[..., Sequence[Any]]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    position: int | None

    def run(self, frame: Frame, job: Any) -> None:
        inputs = [port.read(frame) for port in self.inputs]
        if self.position is None:
            results = self.function(job, *inputs)
        else:
            with as_client(frame.registers[self.position]):
                results = self.function(job, *inputs)
        for port, value in zip(self.outputs, results, strict=True):
            port.write(frame, value)


@attrs.frozen
class DynamicBuffer:
    """`length` times the size in the register `unit`, at the address in the register `address`.

    Attributes:
        until: The index of the first buffer of its arena that may take its memory over.
    """

    address: int
    unit: int
    length: int
    until: int


@attrs.frozen
class Grow:
    """Lays out an arena of unknown size anew, since one of its units has outgrown its capacity.

    Attributes:
        capacities: For the register of each unit, the register with the value that it was last laid out for.
    """

    slot: int
    capacities: Mapping[int, int]
    buffers: tuple[DynamicBuffer, ...]

    def run(self, frame: Frame, job: Any) -> None:
        r = frame.registers
        units = {unit: max(0, r[unit], r[capacity]) for unit, capacity in self.capacities.items()}
        offsets, size = lay_out((x.length * units[x.unit], x.until) for x in self.buffers)
        base = frame.reserve(self.slot, size, {self.capacities[unit]: value for unit, value in units.items()})
        for buffer, offset in zip(self.buffers, offsets):
            r[buffer.address] = base + offset


@attrs.frozen
class Finish:
    """The end of the program."""


HostCall = Action | Grow | Finish


@attrs.frozen
class StaticArena:
    """Memory of a known size, and for each register that points into it the offset."""

    size: int
    offsets: dict[int, int]


@attrs.frozen(eq=False)
class Program:
    """Instructions for the interpreter.

    Attributes:
        registers: Their first values.
        host_calls, kernels: By their address in the code.
        constants: The arrays that `registers` point at.
        can_share: Whether a thread group would have any work.
        idle_frames: Frames of earlier runs, whose memory the next ones reuse.
    """

    code: np.ndarray
    registers: np.ndarray
    arenas: tuple[StaticArena, ...]
    host_calls: Mapping[int, HostCall]
    kernels: Mapping[int, KernelInfo]
    constants: tuple[np.ndarray, ...]
    options: Options
    can_share: bool
    idle_frames: list[Any] = attrs.field(factory=list)


@attrs.frozen
class LocalProgram:
    """One call of a graph. Its job's `inputs` are the sizes `symbols` and then the arguments.

    Attributes:
        sources: For each output, its index in the arguments followed by the results.
    """

    program: Program
    symbols: tuple[Symbol, ...]
    sources: tuple[int, ...]


@attrs.frozen
class ClientProgram:
    """Takes blocks of clients until none is left, and merges their accumulators.

    Attributes:
        row_types: The type of each per-client input that stands in the client's row of words: a tensor as
            its pointer and sizes, and a sequence as the pointer to its descriptor. Otherwise None.
        needs_objects: Whether Python needs some of those inputs.
        stacked: The type of each kept value that is stored in one array for all clients. Otherwise None.
        state, offsets: The leaves of an accumulator, and where each starts. The last offset is its size.
    """

    program: Program
    symbols: tuple[Symbol, ...]
    row_types: tuple[Any, ...]
    needs_objects: bool
    stacked: tuple[Any, ...]
    state: tuple[Any, ...]
    offsets: tuple[int, ...]
    idle_accumulators: list[Any] = attrs.field(factory=list)
