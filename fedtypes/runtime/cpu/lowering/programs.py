"""The two kinds of program: one call of a graph, and one device's part of a round of clients."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.core.graph.nodes import Graph, Shaped, Var
from fedtypes.core.graph.replay import rebuild
from fedtypes.runtime.backend import Unit
from fedtypes.runtime.cpu.ir.statements import Block, Fence, Handle, Host, Lowered, Repeat, Tensor, While
from fedtypes.runtime.cpu.ir.views import Buffer, View
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.graphs import lower, pipelines_of
from fedtypes.runtime.cpu.lowering.loop_carry import commit
from fedtypes.runtime.cpu.lowering.pipelines.plan import Plan
from fedtypes.runtime.cpu.lowering.tensors import (
    WORD,
    buffer_of,
    external,
    in_buffer,
    in_order,
    is_native,
    view_of,
)
from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm.program import ClientProgram, LocalProgram, Program
from fedtypes.runtime.cpu.vm.sequences import Prefix
from fedtypes.runtime.planner.stages import POSITION, ClientStage

_LEAST_IN_PLACE = 1 << 16  # In bytes. A smaller result costs less to copy than a further call of Python.
_LARGEST_STACKED = 1024  # In bytes. A larger result gets an array for each client, which can be freed alone.


@attrs.frozen
class Module:
    """A unit in the loop IR.

    Attributes:
        link: Joins its assembled code with what a caller must know to run that.
        results: The size of each result that kernels write in place.
    """

    block: Block
    link: Callable[[Program], LocalProgram | ClientProgram]
    results: Mapping[Buffer, Dim] = attrs.field(factory=dict)


def lower_unit(unit: Unit) -> Module:
    return _lower_graph(unit) if isinstance(unit, Graph) else _ClientLowering(unit).module()


def _lower_graph(graph: Graph) -> Module:
    e, params = Emitter(), set(graph.params)
    symbols, args = in_order(graph.free_symbols), [external(param) for param in graph.params]
    e.host(lambda job: job.inputs, [], [*symbols, *args], "arguments")
    made = [var for var in dict.fromkeys(graph.outputs) if var not in params]
    start, results = (
        len(e.statements),
        dict(zip(made, lower(e, attrs.evolve(graph, outputs=tuple(made)), args))),
    )
    in_place = [var for var in made if _is_written_in_place(var, results[var])]
    places: list[Any] = list(map(external, in_place))
    for var, place in zip(in_place, places):
        e.store(view_of(place), results.pop(var))
    if types := [var.type for var in in_place]:
        e.statements.insert(start, Host(lambda job: job.allocate(types), (), tuple(places), "allocate"))
    e.host(lambda job, *values: job.finish(values), list(results.values()), name="return")
    index_of = {var: i for i, var in enumerate([*graph.params, *in_place, *results])}
    sources = tuple(index_of[var] for var in graph.outputs)
    link = functools.partial(LocalProgram, symbols=symbols, sources=sources)
    return Module(tuple(e.statements), link, {buffer_of(place): place.count for place in places})


def _bytes_of(var: Var) -> Dim:
    size: Dim = dims.product(var.type.shape) * var.type.dtype.itemsize
    return size


def _is_written_in_place(var: Var, value: Lowered) -> bool:
    """A large result needs no scratch memory and no copy. A view of an argument may need no work at all."""
    if not isinstance(value, Tensor) or not isinstance(size := _bytes_of(var), int) or size < _LEAST_IN_PLACE:
        return False
    found = value.expression
    return not (isinstance(found, View) and found.is_contiguous and buffer_of(value).size is None)


def _is_stacked(var: Var) -> bool:
    """Whether all clients' values are kept in one array."""
    return is_native(var.type) and isinstance(size := _bytes_of(var), int) and size <= _LARGEST_STACKED


def _row_type(var: Var, plan: Plan) -> Any:
    """The input's entry in `ClientProgram.row_types`."""
    return Prefix(var.type) if var in plan.demands and plan.demands[var].reads_part else var.type


class _ClientLowering:
    """Lowers a client stage to one device's loop, which takes blocks of clients until none is left."""

    def __init__(self, stage: ClientStage) -> None:
        self.e = Emitter()
        self.accumulate, self.zero, self.merge = stage.accumulate, stage.zero, stage.merge
        self.state_vars = self.zero.outputs
        sizes = [-(-_bytes_of(var) // abi.ALIGNMENT) * abi.ALIGNMENT for var in self.state_vars]
        self.offsets = tuple(size for size in itertools.accumulate(sizes, initial=0) if isinstance(size, int))
        self.per_client = self.accumulate.params[len(self.state_vars) + len(stage.shared) :]
        self.kept = self.accumulate.outputs[len(self.state_vars) :]
        plan = pipelines_of(self.accumulate)
        self.in_row = [is_native(var.type) or var in plan.demands for var in self.per_client]
        self.as_object = [
            not is_native(var.type) and (var in plan.objects or isinstance(var.type, Shaped))
            for var in self.per_client
        ]
        self.row_types = tuple(
            _row_type(var, plan) if flag else None for var, flag in zip(self.per_client, self.in_row)
        )
        self.schedule, self.cursor = Buffer(WORD), Buffer(WORD)
        self.shared = [external(param) for param in self.zero.params]
        self.stacks = {i: Buffer(var.type.dtype) for i, var in enumerate(self.kept) if _is_stacked(var)}

    def module(self) -> Module:
        e = self.e
        symbols = in_order(
            (self.accumulate.free_symbols | self.zero.free_symbols | self.merge.free_symbols) - {POSITION}
        )
        pointers = [in_buffer(buffer, ()) for buffer in (self.schedule, self.cursor, *self.stacks.values())]
        e.host(lambda job: job.inputs, [], [*symbols, *self.shared, *pointers], "arguments")
        with e.block() as head:
            count = self.call("take_block")
        with e.block() as block:
            self.one_block(count)
        e.add(While(count, (tuple(head), tuple(block))))
        stacked = tuple(var.type if i in self.stacks else None for i, var in enumerate(self.kept))
        state = tuple(var.type for var in self.state_vars)
        interface = symbols, self.row_types, any(self.as_object), stacked, state, self.offsets
        return Module(tuple(e.statements), lambda program: ClientProgram(program, *interface))

    def call(self, name: str) -> Dim:
        operands = [view_of(in_buffer(buffer, ())) for buffer in (self.schedule, self.cursor)]
        return self.e.call(ScalarKernel("feeding", name), *operands, changes=2)

    def accumulator(self, word: int) -> list[Tensor]:
        e = self.e
        base = e.read_word(self.schedule, abi.ADDRESSES + e.read_word(self.cursor, word))
        places = zip(self.state_vars, self.offsets)
        return [in_buffer(e.pointed(var.type.dtype, base + offset), var.type.shape) for var, offset in places]

    def one_block(self, count: Dim) -> None:
        e, index = self.e, Symbol()
        first, own = e.read_word(self.cursor, abi.FIRST), e.read_word(self.cursor, abi.OWN)
        with e.when(1 - e.read_word(self.schedule, abi.ADDRESSES + own)):
            e.host(lambda job, own: job.add_accumulator(own), [own], name="add_accumulator")
        state = self.accumulator(abi.OWN)
        for target, zero in zip(state, lower(e, self.zero, self.shared)):
            e.store(view_of(target), zero)
        with e.block() as block:
            self.one_client(state, first + dims.of(index), first + count)
        e.add(Repeat(index, count, (tuple(block),), first + dims.of(index)))
        e.add(Fence(frozenset(map(buffer_of, state))))  # The merges read them through other pointers.
        with e.block() as head:
            must_merge = self.call("tree_reduce")
        with e.block() as block:
            left, right = self.accumulator(abi.OWN), self.accumulator(abi.OTHER)
            commit(e, left, lower(e, self.merge, [*left, *right, *self.shared]))
        e.add(While(must_merge, (tuple(head), tuple(block))))

    def one_client(self, state: Sequence[Tensor], position: Dim, block_end: Dim) -> None:
        e = self.e
        with e.when(position + 1 - e.read_word(self.cursor, abi.TABLE_STOP)):
            e.host(lambda job, position, stop: job.fetch(position, stop), [position, block_end], name="fetch")
        self.accumulate = rebuild(self.accumulate, sizes={POSITION: position})
        self.per_client = self.accumulate.params[len(self.accumulate.params) - len(self.per_client) :]
        results = lower(e, self.accumulate, [*state, *self.shared, *self.client_inputs(position)])
        kept = results[len(state) :]
        for i, stack in self.stacks.items():
            place = (position - e.read_word(self.schedule, abi.START)) * kept[i].count
            e.store(view_of(in_buffer(stack, kept[i].shape, place)), kept[i])
        if separate := [value for i, value in enumerate(kept) if i not in self.stacks]:
            e.host(
                lambda job, position, *values: job.keep(position, values), [position, *separate], name="keep"
            )
        commit(e, state, results)

    def client_inputs(self, position: Dim) -> list[Lowered]:
        e = self.e
        widths = [
            flag * (1 + len(getattr(var.type, "shape", ())))
            for var, flag in zip(self.per_client, self.in_row)
        ]
        table, start = e.read_word(self.cursor, abi.TABLE), e.read_word(self.cursor, abi.TABLE_START)
        row, unbound = (
            e.pointed(WORD, table + (position - start) * 8 * sum(widths)),
            set(self.accumulate.binds),
        )
        values: list[Lowered] = []
        for var, flag, at in zip(self.per_client, self.in_row, itertools.accumulate(widths, initial=0)):
            if is_native(var.type):
                values.append(e.read_tensor(var.type, row, at, unbound))
            else:
                values.append(Handle(e.read_word(row, at)) if flag else external(var))
        if wanted := [i for i, flag in enumerate(self.as_object) if flag]:
            e.host(
                lambda job, position: job.objects(position, wanted),
                [position],
                [values[i] for i in wanted],
                "objects",
            )
        return values
