"""Turns statements into the driver's instructions, and gives memory to buffers."""

import collections
import functools

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.assembly.instructions import InstructionWriter
from fedtypes.runtime.cpu.assembly.liveness import lifetimes, may_overwrite, size_class
from fedtypes.runtime.cpu.codegen.kernel_selection import select_kernel
from fedtypes.runtime.cpu.ir import statements as s
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, View
from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.native import loader
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm import program as m
from fedtypes.runtime.cpu.vm.memory import address_of

_FORK = ScalarKernel("interpreter", "fork")
_CHUNKS_IN_FORK = 8  # For each device. Ctrl-C is seen only between forks.


def assemble(block: s.Block, options: m.Options) -> m.Program:
    assembler = _Assembler(options)
    assembler.block(block)
    assembler.stop(m.Finish())
    assembler.make_room_for_forks()
    code = np.array(assembler.code, np.int64)
    calls = assembler.calls
    code[[pc + 2 for pc in calls]] = loader.load(kernel for kernel, _ in calls.values())
    return m.Program(
        code,
        np.array(assembler.registers, np.int64),
        assembler.static_slots,
        assembler.stops,
        {pc: site for pc, (_, site) in calls.items() if site} | assembler.host_sites,
        tuple(assembler.constants),
        options,
        can_share=any(code[pc] == p.CALL_SHARED for pc in calls),
    )


class _Assembler(InstructionWriter):
    def __init__(self, options: m.Options) -> None:
        super().__init__()
        self.options = options
        self.stops: dict[int, m.Stop] = {}
        self.calls: dict[int, tuple[loader.Kernel, m.Site | None]] = {}
        self.host_sites: dict[int, m.Site] = {}
        self.constants: list[np.ndarray] = []
        self.static_slots: dict[int, int] = {}
        self._places: dict[Buffer | s.Handle, int] = {}
        self._capacities: dict[int, int] = {}
        self._free: dict[tuple[bool, int], list[int]] = collections.defaultdict(list)
        self._position: int | None = None
        # Inside chunks, for each slot: the register with one device's share of it, and its buffers' bytes.
        self._scratch: dict[int, tuple[int, list[Dim]]] | None = None
        self._slot_at: dict[int, int] = {}

    def stop(self, stop: m.Stop) -> int:
        self.stops[len(self.code)] = stop
        return self.emit(p.HOST, 0, 0, 0)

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
        if value.offset == 0:
            return self.place(value.buffer)
        address, distance = self.register(), self.size(value.offset * value.dtype.itemsize)
        self.emit(p.ADD, address, self.place(value.buffer), distance)
        return address

    def allocate(self, buffer: Buffer) -> None:
        """Takes the slot of its size that was freed last, and so is most likely in the cache."""
        assert buffer.size is not None
        free, needed = self._free[size_class(buffer)], buffer.size * buffer.dtype.itemsize
        slot = self._places[buffer] = free.pop() if free and not self.options.guarded else self.register()
        if self._scratch is None:
            self.reserve(slot, needed)
            return
        # Devices are at different statements, so all buffers in a slot must divide it alike.
        if slot not in self._scratch:
            self._scratch[slot] = self.register(), []
        share, needs = self._scratch[slot]
        needs.append(needed)
        self._places[buffer] = self.compute(p.ADD, slot, self.compute(p.MUL, p.PART, share))
        self._slot_at[self._places[buffer]] = slot

    def reserve(self, slot: int, needed: Dim) -> None:
        if isinstance(needed, int):
            self.static_slots[slot] = max(needed, self.static_slots.get(slot, 0))
            return
        if slot not in self._capacities:
            self._capacities[slot] = self.register(-1)
        wanted = self.size(needed)
        with self.if_less(self._capacities[slot], wanted):
            self.stop(m.Grow(slot, self._capacities[slot], wanted))

    def block(self, block: s.Block) -> None:
        for statement, (born, dead) in zip(block, lifetimes(block, self._places)):
            for buffer in born:
                donor = next(
                    (old for old in dead if old not in born and may_overwrite(statement, old, buffer)), None
                )
                if donor is None:
                    self.allocate(buffer)
                else:
                    self._places[buffer] = self._places[donor]
                    dead.remove(donor)
            getattr(self, f"on_{type(statement).__name__.lower()}")(statement)
            for buffer in dead:
                place = self._places[buffer]
                self._free[size_class(buffer)].append(self._slot_at.get(place, place))

    def call(
        self, operation: int, result: int, kernel: loader.Kernel, operands: list[int], site: m.Site | None
    ) -> None:
        self.calls[self.emit(operation, result, 0, len(operands), *operands)] = kernel, site

    def on_loop(self, loop: s.Loop) -> None:
        chosen, ignored = select_kernel(loop, self.options), self.register()
        operands = [self.operand(x) for x in chosen.operands]
        if chosen.surplus == 0:
            self.call(p.CALL, ignored, chosen.kernel, operands, _site(loop))
            return
        surplus = self.size(chosen.surplus)
        with self.if_less(surplus, self.number(1)):
            self.call(p.CALL, ignored, chosen.kernel, operands, _site(loop))
        with self.if_less(self.number(0), surplus):
            self.call(p.CALL_SHARED, ignored, chosen.kernel, operands, _site(loop))

    def on_call(self, call: s.Call) -> None:
        operands = [self.operand(x) for x in call.operands]
        self.call(p.CALL, self.bind(call.result), call.kernel, operands, m.Site(call.name, call.span))

    def reader(self, value: s.Value | Dim) -> m.Port:
        if isinstance(value, s.Handle):
            return m.ObjectPort(self.place(value))
        if not isinstance(value, s.Tensor):
            return m.NumberPort(self.size(value))
        assert isinstance(value.expression, View)
        return m.ArrayPort(
            self.operand(value.expression), value.expression.dtype, tuple(map(self.size, value.shape))
        )

    def writer(self, value: s.Value | Symbol | Buffer) -> m.Port:
        if isinstance(value, Symbol):
            return m.NumberPort(self.bind(value))
        if isinstance(value, s.Handle):
            return m.ObjectPort(self.place(value))
        if isinstance(value, Buffer):
            return m.RecordPort(self.place(value))
        assert isinstance(value.expression, View)
        symbols = map(dims.as_symbol, value.shape)
        shape = tuple(
            0 if symbol is None or symbol in self._known else self.bind(symbol) for symbol in symbols
        )
        return m.ArrayPort(self.operand(value.expression), value.expression.dtype, shape)

    def on_host(self, host: s.Host) -> None:
        inputs = tuple(map(self.reader, host.inputs))
        pc = self.stop(m.Action(host.action, inputs, tuple(map(self.writer, host.outputs)), self._position))
        if host.reason is not None:
            self.host_sites[pc] = m.Site(host.name, host.span, reason=host.reason)

    def on_bind(self, bind: s.Bind) -> None:
        index = self.size(bind.index)
        self.emit(p.LOAD, self.bind(bind.symbol), self.place(bind.source), index)

    def on_point(self, point: s.Point) -> None:
        self.emit(p.ADD, self.place(point.buffer), self.size(point.address), self.number(0))

    def on_alias(self, alias: s.Alias) -> None:
        self._places[alias.buffer] = self.place(alias.owner)

    def on_fence(self, fence: s.Fence) -> None:
        """It has done its work by now."""

    def on_branch(self, branch: s.Branch) -> None:
        with self.if_less(self.number(0), self.size(branch.condition)):
            self.block(branch.blocks[0])
            leave = self.jump() if branch.blocks[1] else None
        if leave is not None:
            with self.scope():
                self.block(branch.blocks[1])
            self.land(leave)

    def on_repeat(self, repeat: s.Repeat) -> None:
        outer = self._position
        with self.counting(repeat.index, 0, repeat.count):
            self._position = outer if repeat.position is None else self.size(repeat.position)
            self.block(repeat.blocks[0])
        self._position = outer

    def on_chunks(self, chunks: s.Chunks) -> None:
        """A forked device cannot return to Python for memory, so all scratch is reserved first.

        That code comes last, since only then are the slots known.
        """
        prepare = self.jump()
        start = len(self.code)
        scratch = self._scratch = {}
        with self.scope():
            self.deal_chunks(chunks)
        self._scratch = None
        leave = self.jump()
        self.land(prepare)
        for slot, (share, needs) in scratch.items():
            largest = functools.reduce(dims.maximum, dict.fromkeys(needs))
            size = (largest + p.ALIGNMENT - 1) // p.ALIGNMENT * p.ALIGNMENT
            self.emit(p.ADD, share, self.size(size), self.number(0))
            self.reserve(slot, (self.options.team - 1) * size + largest)
        self.jump(start)
        self.land(leave)

    def deal_chunks(self, chunks: s.Chunks) -> None:
        """If there is a chunk for each device, they fork. Otherwise they share each kernel."""
        team, fork = self.options.team, Symbol()
        if team == 1:
            with self.counting(chunks.index, 0, chunks.count):
                self.one_chunk(chunks)
            return
        forks = (chunks.count - 1) // (_CHUNKS_IN_FORK * team) + 1
        start, stop = (chunks.count * (dims.of(fork) + i) // forks for i in (0, 1))
        with self.counting(fork, 0, forks):
            entry, claimed, bounds = self.register(), self.register(), [self.size(start), self.size(stop)]
            with self.if_less(self.number(team - 1), self.size(chunks.count)):
                self.emit(p.ADD, claimed, self.number(team), self.number(0))
                self.call(p.CALL_SHARED, self.register(), _FORK, [entry, claimed, *bounds], None)
                leave = self.jump()
            with self.counting(index := Symbol(), start, stop):
                self.emit(p.ADD, p.CHUNK, self._known[index], self.number(0))
                self.registers[entry], self._known[chunks.index] = len(self.code), p.CHUNK
                self.one_chunk(chunks)
                with self.if_less(p.TEAM, self.number(1)):  # A fork has no team, and ends here.
                    self.emit(p.HOST, 0, 0, 0)
            self.land(leave)

    def one_chunk(self, chunks: s.Chunks) -> None:
        first, end = (chunks.size * (dims.of(chunks.index) + i) // chunks.count for i in (0, 1))
        self._known.update({chunks.first: self.size(first), chunks.rows: self.size(end - first)})
        self.block(chunks.blocks[0])

    def make_room_for_forks(self) -> None:
        if any(kernel == _FORK for kernel, _ in self.calls.values()):
            self.registers += [0] * (-len(self.registers) % p.LINE)
            self.registers[p.COPY_BYTES] = 8 * len(self.registers)
            self.static_slots[p.COPIES] = self.options.team * self.registers[p.COPY_BYTES]

    def on_while(self, loop: s.While) -> None:
        top = len(self.code)
        with self.scope():
            self.block(loop.blocks[0])
            with self.if_less(self.number(0), self.size(loop.condition)):
                self.block(loop.blocks[1])
                self.jump(top)


def _site(loop: s.Loop) -> m.Site:
    functions = [term.function for term in loop.terms if isinstance(term, Apply)]
    functions += [store.combine for store in loop.stores if store.combine]
    depth = f" deep {dims.show([loop.factors.depth])}" if loop.factors else ""
    name = f"{', '.join(dict.fromkeys(functions)) or 'copy'} of {dims.show([loop.count])}{depth}"
    is_wide = any(term.dtype == np.float64 for term in loop.terms)
    return m.Site(name, next(filter(None, loop.spans), None), is_wide)
