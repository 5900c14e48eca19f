"""Where the elements of a native pipeline come from: a dataset, a range, or the rows of arrays."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.data.primitives import columns_of
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.core.graph.evaluator import run_node
from fedtypes.core.graph.nodes import Node, Shaped, symbols_of_param, var_type
from fedtypes.core.types import SequenceType
from fedtypes.runtime.cpu.ir.statements import Fence, Handle, Tensor, While
from fedtypes.runtime.cpu.ir.views import Buffer
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.fallbacks import fail_if
from fedtypes.runtime.cpu.lowering.pipelines.plan import Demand
from fedtypes.runtime.cpu.lowering.pipelines.runs import (
    Counter,
    Element,
    Reader,
    Run,
    Source,
    rows_of,
    while_positive,
)
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, as_scalar, buffer_of, in_buffer, view_of
from fedtypes.runtime.cpu.native import abi
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm import sequences


def from_dataset(e: Emitter, sequence: Handle, type_: SequenceType, demand: Demand) -> Source:
    """A sequence that Python has made. Each page of it is a run."""
    address = _address(e, sequence, sequences.Prefix(type_) if demand.reads_part else type_)
    first = e.pointed(WORD, address)
    token, varies = e.read_word(first, abi.TOKEN), e.read_word(first, abi.VARIES)

    def reopen(job: Any, token: int, varies: int, epoch: int, limit: int | None = None) -> list[Any]:
        return [sequences.reopen(token, varies, epoch, limit, stops=demand.stops)]

    def read(reader: Reader) -> None:
        descriptor, limit = e.pointed(WORD, address), [] if reader.limit is None else [reader.limit]
        # A paged descriptor moves through its sequence, so passes cannot share one.
        with e.when(dims.maximum(token, dims.minimum(varies, reader.epoch))):
            e.host(reopen, [token, varies, reader.epoch, *limit], [descriptor], "reopen")
        with e.block() as page:
            scratch = allocate(WORD, (e.read_word(descriptor, abi.SCRATCH),))
            reader.receive(_page(e, descriptor, scratch, type_))
            e.add(Fence(frozenset([buffer_of(scratch)])))  # An element may lie in it.
            own = e.read_word(descriptor, abi.TOKEN)
            with e.when(reader.if_wanted(own)):
                e.host(lambda job, token: sequences.advance(token), [own], name="next_page")
            has_more = reader.if_wanted(e.read_word(descriptor, abi.HAS_MORE))
        e.add(While(has_more, (tuple(page), ())))

    return Source(read, varies)


def open_whole(e: Emitter, sequence: Handle, type_: SequenceType) -> Buffer:
    """A descriptor of all elements at once, for a loop that may run backwards."""
    descriptor = e.pointed(WORD, _address(e, sequence, type_))
    with e.when(token := e.read_word(descriptor, abi.TOKEN)):
        e.host(lambda job, token: [sequences.reopen_whole(token)], [token], [descriptor], "reopen")
    return descriptor


def _address(e: Emitter, sequence: Handle, wanted: SequenceType | sequences.Prefix) -> Dim:
    if sequence.descriptor is not None:
        return sequence.descriptor

    def open_stream(job: Any, stream: Any) -> list[Any]:
        descriptor = sequences.open_stream(stream, wanted)
        return [descriptor, descriptor.address]

    e.host(open_stream, [sequence], [Buffer(WORD), address := Symbol()], "open")  # The buffer keeps it alive.
    return dims.of(address)


def _page(e: Emitter, descriptor: Buffer, scratch: Tensor, type_: SequenceType) -> Run:
    def element(index: Dim) -> Element:
        columns = list(map(var_type, columns_of(type_)))
        unknown = symbols_of_param(tuple(column.shape for column in columns))
        return read_element(e, descriptor, scratch, index, columns, unknown)

    def stack(first: Dim, count: Dim, targets: Sequence[Tensor]) -> None:
        words = allocate(WORD, (sum(len(x.shape) for x in targets),))
        operands = [view_of(words), view_of(scratch), view_of(in_buffer(descriptor, ())), first, count]
        operands.append(len(targets))
        for x in targets:
            operands += [view_of(x), dims.product(x.shape[1:]) * x.expression.dtype.itemsize, len(x.shape)]
        e.call(ScalarKernel("feeding", "stack_elements"), *operands, changes=len(operands))

    return Run(e.read_word(descriptor, abi.LENGTH), element, stack)


def read_element(
    e: Emitter,
    descriptor: Buffer,
    scratch: Tensor,
    index: Dim,
    columns: Sequence[Shaped],
    unknown: Iterable[Symbol],
) -> Element:
    """The leaves of one element, whose sizes give the `unknown` symbols their values."""
    starts = list(itertools.accumulate((1 + len(column.shape) for column in columns), initial=0))
    words, unbound = allocate(WORD, (starts[-1],)), set(unknown)
    operands = view_of(words), view_of(scratch), view_of(in_buffer(descriptor, ())), index
    e.call(ScalarKernel("feeding", "next_element"), *operands, changes=2)
    return [e.read_tensor(column, buffer_of(words), at, unbound) for column, at in zip(columns, starts)]


def from_range(e: Emitter, node: Node, start: Tensor, stop: Tensor, step: Tensor) -> Source:
    with e.when(e.truth(e.apply("equal", np.dtype(bool), (), step, as_scalar(0)))):
        e.host(lambda job: run_node(node, [0, 0, 0], {}), [], name="raise")
    bounds = [view_of(e.copy(x)) for x in (stop, step)]

    def read(reader: Reader) -> None:
        first, following, count = allocate(WORD, ()), e.copy(start), Counter(e)

        def next_count() -> Dim:
            kernel = ScalarKernel("feeding", "next_numbers")
            count.set(e.call(kernel, view_of(first), view_of(following), *bounds, changes=2))
            return reader.if_wanted(count.get())

        def element(index: Dim) -> Element:
            return [e.apply("add", WORD, (), first, e.apply("multiply", WORD, (), as_scalar(index), step))]

        with while_positive(e, next_count):
            reader.receive(Run(count.get(), element))

    return Source(read)


def from_slices(e: Emitter, node: Node, *columns: Tensor) -> Source:
    fail_if(e, length_gap(columns), node, columns)
    run = run_of_rows(e, columns)
    return Source(lambda reader: reader.receive(run))


def run_of_rows(e: Emitter, arrays: Sequence[Tensor]) -> Run:
    return Run(arrays[0].shape[0], rows_of(e, arrays))


def length_gap(arrays: Sequence[Tensor]) -> Dim:
    """Positive if they differ in length."""
    lengths = [x.shape[0] for x in arrays]
    return functools.reduce(dims.maximum, lengths) - functools.reduce(dims.minimum, lengths)
