"""The two kinds of program: one call of a graph, and one device's share of a round of clients."""

import itertools
from collections.abc import Sequence

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.core.graph.nodes import Graph, Var
from fedtypes.core.graph.replay import rebuild
from fedtypes.runtime.cpu.assembly.assembler import assemble
from fedtypes.runtime.cpu.ir.statements import Fence, Handle, Repeat, Tensor, Value, While
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.cpu.lowering.emitter import (
    WORD,
    Emitter,
    buffer_of,
    external,
    in_buffer,
    is_native,
    view_of,
)
from fedtypes.runtime.cpu.lowering.graphs import is_native_sequence, lower
from fedtypes.runtime.cpu.lowering.loop_carry import commit
from fedtypes.runtime.cpu.native import abi as p
from fedtypes.runtime.cpu.passes.pipeline import optimize
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm.program import ClientProgram, LocalProgram, Options
from fedtypes.runtime.passes.pipeline import simplify
from fedtypes.runtime.planner.stages import POSITION, ClientStage

_LARGEST_STACKED = 1024  # In bytes. A larger result gets an array for each client, which can be freed alone.


def compile_local(graph: Graph, options: Options) -> LocalProgram:
    graph, e = simplify(graph), Emitter()
    symbols, args = tuple(graph.free_symbols), [external(param) for param in graph.params]
    e.host(lambda job: job.inputs, [], [*symbols, *args])
    made = [var for var in dict.fromkeys(graph.outputs) if var not in graph.params]
    e.host(
        lambda job, *results: job.finish(results), lower(e, attrs.evolve(graph, outputs=tuple(made)), args)
    )
    index_of = {var: i for i, var in enumerate([*graph.params, *made])}
    return LocalProgram(
        assemble(optimize(e.statements, options.team), options),
        symbols,
        tuple(index_of[var] for var in graph.outputs),
    )


def _bytes_of(var: Var) -> Dim:
    size: Dim = dims.product(var.type.shape) * var.type.dtype.itemsize
    return size


def _is_stacked(var: Var) -> bool:
    return is_native(var.type) and isinstance(size := _bytes_of(var), int) and size <= _LARGEST_STACKED


def compile_clients(stage: ClientStage, options: Options) -> ClientProgram:
    return _ClientCompiler(stage).compile(options)


class _ClientCompiler:
    def __init__(self, stage: ClientStage) -> None:
        self.e, self.stage = Emitter(), stage
        self.work, self.start, self.merge = simplify(stage.work), simplify(stage.start), simplify(stage.merge)
        self.state_vars = self.start.outputs
        sizes = [-(-_bytes_of(var) // p.ALIGNMENT) * p.ALIGNMENT for var in self.state_vars]
        self.offsets = tuple(size for size in itertools.accumulate(sizes, initial=0) if isinstance(size, int))
        self.own = self.work.params[len(self.state_vars) + len(stage.shared) :]
        self.kept = self.work.outputs[len(self.state_vars) :]
        reads = [(node, i, var) for node in self.work.nodes for i, var in enumerate(node.inputs)]
        reduced = {var for node, i, var in reads if node.op.name == "sequence_reduce" and i == 0}
        self.in_row = [
            is_native(var.type) or (var in reduced and is_native_sequence(var)) for var in self.own
        ]
        other_reads = {
            var
            for node, i, var in reads
            if node.op.name != "sequence_reduce" or i != 0 or not all(is_native(x.type) for x in node.outputs)
        }
        other_reads.update(self.kept)
        self.as_object = [
            not is_native(var.type) and (var in other_reads or (var in reduced and not flag))
            for var, flag in zip(self.own, self.in_row)
        ]
        self.schedule, self.cursor = Buffer(WORD), Buffer(WORD)
        self.shared = [external(param) for param in self.start.params]
        self.stacks = {i: Buffer(var.type.dtype) for i, var in enumerate(self.kept) if _is_stacked(var)}

    def compile(self, options: Options) -> ClientProgram:
        e = self.e
        symbols = tuple(
            (self.work.free_symbols | self.start.free_symbols | self.merge.free_symbols) - {POSITION}
        )
        pointers = [in_buffer(buffer, ()) for buffer in (self.schedule, self.cursor, *self.stacks.values())]
        e.host(lambda job: job.inputs, [], [*symbols, *self.shared, *pointers])
        with e.block() as head:
            count = self.call("take_block")
        with e.block() as block:
            self.one_block(count)
        e.add(While(count, (tuple(head), tuple(block))))
        stacked = tuple(var.type if i in self.stacks else None for i, var in enumerate(self.kept))
        row_types = tuple(var.type if flag else None for var, flag in zip(self.own, self.in_row))
        state = tuple(var.type for var in self.state_vars)
        program = assemble(optimize(e.statements, options.team), options)
        return ClientProgram(program, symbols, row_types, any(self.as_object), stacked, state, self.offsets)

    def call(self, name: str) -> Dim:
        operands = [view_of(in_buffer(buffer, ())) for buffer in (self.schedule, self.cursor)]
        return self.e.call(ScalarKernel("feeding", name), *operands, changes=2)

    def accumulator(self, word: int) -> list[Tensor]:
        e = self.e
        base = e.read_word(self.schedule, p.ADDRESSES + e.read_word(self.cursor, word))
        places = zip(self.state_vars, self.offsets)
        return [in_buffer(e.pointed(var.type.dtype, base + offset), var.type.shape) for var, offset in places]

    def one_block(self, count: Dim) -> None:
        e, index = self.e, Symbol()
        first, own = e.read_word(self.cursor, p.FIRST), e.read_word(self.cursor, p.OWN)
        with e.when(1 - e.read_word(self.schedule, p.ADDRESSES + own)):
            e.host(lambda job, own: job.add_accumulator(own), [own])
        state = self.accumulator(p.OWN)
        for target, zero in zip(state, lower(e, self.start, self.shared)):
            e.store(view_of(target), zero)
        with e.block() as block:
            self.one_client(state, first + dims.of(index), first + count)
        e.add(Repeat(index, count, (tuple(block),), first + dims.of(index)))
        e.add(Fence(frozenset(map(buffer_of, state))))  # The climb reads them through other pointers.
        with e.block() as head:
            must_merge = self.call("climb")
        with e.block() as block:
            left, right = self.accumulator(p.OWN), self.accumulator(p.OTHER)
            commit(e, left, lower(e, self.merge, [*left, *right, *self.shared]))
        e.add(While(must_merge, (tuple(head), tuple(block))))

    def one_client(self, state: Sequence[Tensor], position: Dim, block_end: Dim) -> None:
        e = self.e
        with e.when(position + 1 - e.read_word(self.cursor, p.TABLE_STOP)):
            e.host(lambda job, position, stop: job.fetch(position, stop), [position, block_end])
        self.work = rebuild(self.work, sizes={POSITION: position})
        self.own = self.work.params[len(self.work.params) - len(self.own) :]
        results = lower(e, self.work, [*state, *self.shared, *self.client_inputs(position)])
        kept = results[len(state) :]
        for i, stack in self.stacks.items():
            place = (position - e.read_word(self.schedule, p.START)) * kept[i].count
            e.store(view_of(in_buffer(stack, kept[i].shape, place)), kept[i])
        if separate := [value for i, value in enumerate(kept) if i not in self.stacks]:
            e.host(lambda job, position, *values: job.keep(position, values), [position, *separate])
        commit(e, state, results)

    def client_inputs(self, position: Dim) -> list[Value]:
        e = self.e
        widths = [
            flag * (1 + len(getattr(var.type, "shape", ()))) for var, flag in zip(self.own, self.in_row)
        ]
        table, start = e.read_word(self.cursor, p.TABLE), e.read_word(self.cursor, p.TABLE_START)
        row, unbound = e.pointed(WORD, table + (position - start) * 8 * sum(widths)), set(self.work.binds)
        values: list[Value] = []
        for var, flag, at in zip(self.own, self.in_row, itertools.accumulate(widths, initial=0)):
            if is_native(var.type):
                values.append(e.read_tensor(var.type, row, at, unbound))
            else:
                values.append(Handle(e.pointed(WORD, e.read_word(row, at)) if flag else None))
        if wanted := [i for i, flag in enumerate(self.as_object) if flag]:
            e.host(
                lambda job, position: job.objects(position, wanted), [position], [values[i] for i in wanted]
            )
        return values
