"""Turns statements into the interpreter's instructions."""

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape, Symbol
from fedtypes.runtime.cpu.assembly.instructions import InstructionWriter
from fedtypes.runtime.cpu.assembly.memory_plan import Arena, MemoryPlan, Place
from fedtypes.runtime.cpu.codegen.kernel_selection import select_kernel
from fedtypes.runtime.cpu.ir import statements as s
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, View
from fedtypes.runtime.cpu.native import abi, loader
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm import program as m
from fedtypes.runtime.cpu.vm.memory import address_of
from fedtypes.runtime.profiling import KernelInfo

_INTERPRETER, _FORK = ScalarKernel("interpreter", "interpret"), ScalarKernel("interpreter", "fork")
_FLOAT64 = np.dtype(np.float64)
_MICROBATCHES_IN_FORK = 8  # For each thread. Ctrl-C is seen only between forks.


def assemble(block: s.Block, options: m.Options) -> m.Program:
    assembler = _Assembler(MemoryPlan(block, options), options)
    assembler.block(block)
    assembler.host_call(m.Finish())
    assembler.make_room_for_forks()
    code = np.array(assembler.code, np.int64)
    # Numba is slow to start, so its kernels come first, while other processes compile the rest.
    calls = sorted(assembler.calls.items(), key=lambda call: not isinstance(call[0], ScalarKernel))
    _, *addresses = loader.load([_INTERPRETER, *(kernel for kernel, _ in calls)])
    for (_, sites), address in zip(calls, addresses):
        code[[pc + 2 for pc in sites]] = address
    return m.Program(
        code,
        np.array(assembler.registers, np.int64),
        tuple(assembler.static.values()),
        assembler.host_calls,
        assembler.infos,
        tuple(assembler.constants),
        options,
        can_share=any(code[pc] == abi.CALL_SHARED for _, sites in calls for pc in sites),
    )


class _Assembler(InstructionWriter):
    def __init__(self, memory: MemoryPlan, options: m.Options) -> None:
        super().__init__()
        self.memory, self.options = memory, options
        self.host_calls: dict[int, m.HostCall] = {}
        self.calls: dict[loader.Kernel, list[int]] = {}  # Where in the code each kernel is called.
        self.infos: dict[int, KernelInfo] = {}
        self.constants: list[np.ndarray] = []
        self.static = {arena: m.StaticArena(size, {}) for arena, size in memory.static.items()}
        self._places: dict[Buffer | s.Handle, int] = {}  # The register with each buffer's address.
        self._bases: dict[Arena, int] = {}  # The same for the arenas of a forked thread.
        self._addresses: dict[Place, int] = {}  # And for the places that are laid out at run time.
        self._position: int | None = None

    def host_call(self, call: m.HostCall) -> int:
        self.host_calls[len(self.code)] = call
        return self.emit(abi.HOST, 0, 0, 0)

    def place(self, owner: Buffer | s.Handle) -> int:
        if owner not in self._places:
            constant = owner.constant if isinstance(owner, Buffer) else None
            self.constants += [] if constant is None else [constant]
            self._places[owner] = self.register(0 if constant is None else address_of(constant))
        return self._places[owner]

    def operand(self, value: View | Dim) -> int:
        if not isinstance(value, View):
            return self.size(value)
        if value.buffer is None:
            return self.size(value.offset)
        return self.displaced(self.place(value.buffer), value.offset * value.dtype.itemsize)

    def displaced(self, address: int, distance: Dim) -> int:
        """A register with `address + distance`. It bypasses `compute`, since `address` may change."""
        if distance == 0:
            return address
        result, register = self.register(), self.size(distance)
        self.emit(abi.ADD, result, address, register)
        return result

    def open_arena(self, arena: Arena) -> None:
        """Returns to Python for new addresses, if a size has outgrown the last layout."""
        assert arena.slot is not None
        units = {place.unit: self.size(place.unit) for place in arena.places}
        capacities = {unit: self.register(-1) for unit in units.values()}
        self._addresses.update({place: self.register() for place in arena.places})
        buffers = (
            m.DynamicBuffer(self._addresses[x], units[x.unit], x.length, x.until) for x in arena.places
        )
        grow = m.Grow(arena.slot, capacities, tuple(buffers))
        for unit in (register for unit, register in units.items() if not isinstance(unit, int)):
            with self.if_less(capacities[unit], unit):
                self.host_call(grow)

    def allocate(self, buffer: Buffer) -> None:
        place = self.memory.places[buffer]
        if place in self._addresses:
            self._places[buffer] = self._addresses[place]
        elif place.arena in self._bases:
            self._places[buffer] = self.displaced(self._bases[place.arena], place.offset)
        else:
            assert isinstance(place.offset, int)
            self.static[place.arena].offsets[self.place(buffer)] = place.offset

    def block(self, block: s.Block) -> None:
        for statement in block:
            for arena in self.memory.opened[statement]:
                self.open_arena(arena)
            for buffer in self.memory.born[statement]:
                self.allocate(buffer)
            self.statement(statement)

    def statement(self, x: s.Statement) -> None:
        match x:
            case s.Loop():
                self.loop(x)
            case s.ScalarCall():
                operands = [self.operand(operand) for operand in x.operands]
                self.call(abi.CALL, self.bind(x.result), x.kernel, operands, KernelInfo(x.name, x.span))
            case s.Host():
                self.host(x)
            case s.Bind():
                index = self.size(x.index)
                self.emit(abi.LOAD, self.bind(x.symbol), self.place(x.source), index)
            case s.Point():
                self.move(self.place(x.buffer), self.size(x.address))
            case s.Alias():
                self._places[x.buffer] = self.place(x.owner)
            case s.Branch():
                self.branch(x)
            case s.Repeat():
                self.repeat(x)
            case s.Microbatches():
                self.microbatches(x)
            case s.While():
                self.while_loop(x)
            case _:
                assert isinstance(x, s.Fence)  # It only constrains the passes, and emits nothing.

    def call(
        self, operation: int, result: int, kernel: loader.Kernel, operands: list[int], info: KernelInfo | None
    ) -> None:
        pc = self.emit(operation, result, 0, len(operands), *operands)
        self.calls.setdefault(kernel, []).append(pc)
        if info is not None:
            self.infos[pc] = info

    def loop(self, loop: s.Loop) -> None:
        chosen, ignored, info = select_kernel(loop, self.options), self.register(), _info(loop)
        operands = [self.operand(x) for x in chosen.operands]
        if chosen.surplus == 0:
            self.call(abi.CALL, ignored, chosen.kernel, operands, info)
            return
        surplus = self.size(chosen.surplus)
        with self.if_less(surplus, self.number(1)):
            self.call(abi.CALL, ignored, chosen.kernel, operands, info)
        with self.if_less(self.number(0), surplus):
            self.call(abi.CALL_SHARED, ignored, chosen.kernel, operands, info)

    def reader(self, value: s.Lowered | Dim) -> m.Port:
        if isinstance(value, s.Handle):
            return m.ObjectPort(self.place(value))
        if not isinstance(value, s.Tensor):
            return m.NumberPort(self.size(value))
        assert isinstance(value.expression, View)
        return m.ArrayPort(
            self.operand(value.expression), value.expression.dtype, tuple(map(self.size, value.shape))
        )

    def writer(self, value: s.Lowered | Symbol | Buffer) -> m.Port:
        if isinstance(value, Symbol):
            return m.NumberPort(self.bind(value))
        if isinstance(value, Buffer):
            return m.DescriptorPort(self.place(value))
        if isinstance(value, s.Handle):
            return m.ObjectPort(self.place(value), self.unbound(value.shape))
        assert isinstance(value.expression, View)
        return m.ArrayPort(self.operand(value.expression), value.expression.dtype, self.unbound(value.shape))

    def unbound(self, shape: Shape) -> tuple[int, ...]:
        """A new register for each size that is a symbol without a value, and 0 for the others."""
        return tuple(0 if x is None or x in self._known else self.bind(x) for x in map(dims.as_symbol, shape))

    def host(self, host: s.Host) -> None:
        inputs = tuple(map(self.reader, host.inputs))
        pc = self.host_call(
            m.Action(host.action, inputs, tuple(map(self.writer, host.outputs)), self._position)
        )
        if host.reason is not None:
            self.infos[pc] = KernelInfo(host.name, host.span, reason=host.reason)

    def branch(self, branch: s.Branch) -> None:
        with self.if_less(self.number(0), self.size(branch.condition)):
            self.block(branch.blocks[0])
            leave = self.jump() if branch.blocks[1] else None
        if leave is not None:
            with self.scope():
                self.block(branch.blocks[1])
            self.land(leave)

    def repeat(self, repeat: s.Repeat) -> None:
        outer = self._position
        with self.counting(repeat.index, 0, repeat.count):
            self._position = outer if repeat.position is None else self.size(repeat.position)
            self.block(repeat.blocks[0])
        self._position = outer

    def microbatches(self, batches: s.Microbatches) -> None:
        """If there is a microbatch for each thread, the threads fork. Otherwise they share each kernel."""
        threads, fork = self.options.threads, Symbol()
        if threads == 1:
            with self.counting(batches.index, 0, batches.count):
                self.one_microbatch(batches)
            return
        forks = (batches.count - 1) // (_MICROBATCHES_IN_FORK * threads) + 1
        start, stop = (batches.count * (dims.of(fork) + i) // forks for i in (0, 1))
        with self.counting(fork, 0, forks):
            entry, claimed, bounds = self.register(), self.register(), [self.size(start), self.size(stop)]
            with self.if_less(
                self.number(threads - 1 if self.options.is_mesh else 1), self.size(batches.count)
            ):
                self.move(claimed, self.number(0))
                self.call(abi.CALL_SHARED, self.register(), _FORK, [entry, claimed, *bounds], None)
                leave = self.jump()
            with self.counting(index := Symbol(), start, stop):
                self.move(abi.MICROBATCH, self._known[index])
                self.registers[entry], self._known[batches.index] = len(self.code), abi.MICROBATCH
                self.find_own_scratch(batches)
                self.one_microbatch(batches)
                with self.if_less(abi.GROUP, self.number(1)):  # A forked thread has no group, and ends here.
                    self.emit(abi.HOST, 0, 0, 0)
            self.land(leave)

    def find_own_scratch(self, batches: s.Microbatches) -> None:
        scratch, part = self.memory.scratch[batches], Symbol()
        self._known[part], offset = abi.PART, dims.of(part) * scratch.stride
        for arena, size in scratch.sizes.items():
            self._bases[arena] = self.displaced(self.place(scratch.buffer), offset)
            offset += size

    def one_microbatch(self, batches: s.Microbatches) -> None:
        first, end = (batches.size * (dims.of(batches.index) + i) // batches.count for i in (0, 1))
        self._known.update({batches.first: self.size(first), batches.rows: self.size(end - first)})
        self.block(batches.blocks[0])

    def make_room_for_forks(self) -> None:
        """Each forked thread works on a copy of the registers, on cache lines of its own."""
        if _FORK in self.calls:
            self.registers += [0] * (-len(self.registers) % abi.LINE)
            self.registers[abi.COPY_BYTES] = 8 * len(self.registers)
            size = self.options.threads * self.registers[abi.COPY_BYTES]
            self.static[Arena(size)] = m.StaticArena(size, {abi.COPIES: 0})

    def while_loop(self, loop: s.While) -> None:
        top = len(self.code)
        with self.scope():
            self.block(loop.blocks[0])
            with self.if_less(self.number(0), self.size(loop.condition)):
                self.block(loop.blocks[1])
                self.jump(top)


def _info(loop: s.Loop) -> KernelInfo:
    functions = [term.function for term in loop.terms if isinstance(term, Apply)]
    functions += [store.combine for store in loop.stores if store.combine]
    depth = f" deep {dims.show([loop.contraction.depth])}" if loop.contraction else ""
    name = f"{', '.join(dict.fromkeys(functions)) or 'copy'} of {dims.show([loop.count])}{depth}"
    is_wide = any(term.dtype == _FLOAT64 for term in loop.terms)
    return KernelInfo(name, next(filter(None, loop.spans), None), is_wide)
