"""The native steps of a pipeline. Each makes a source from others, as `core.data` makes a stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.data.pipeline import EPOCH_FACTOR, EPOCH_RANGE
from fedtypes.core.data.primitives import columns_of
from fedtypes.core.data.regrouping import count_rows
from fedtypes.core.data.streams import Listed
from fedtypes.core.errors import FedtypesError, relocate
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.evaluator import run_node
from fedtypes.core.graph.nodes import Node, var_type
from fedtypes.runtime.cpu.ir.statements import Fence, Tensor
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.pipelines.runs import (
    Counter,
    Element,
    Reader,
    Run,
    Source,
    as_size,
    each_index,
    while_positive,
)
from fedtypes.runtime.cpu.lowering.pipelines.sources import length_gap, run_of_rows
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, as_scalar, buffer_of, in_buffer, view_of

_ENDLESS = 2**62  # More elements than any loop gets through.


def _constant(scalar: Tensor) -> int | None:
    buffer = getattr(scalar.expression, "buffer", None)
    value = None if buffer is None else buffer.constant
    return None if value is None or value.shape else int(value)


def _count(e: Emitter, node: Node, count: Tensor) -> Dim:
    """A step's count, as a size. If it is negative, the step's reference raises the error."""
    if (known := _constant(count)) is not None and known >= 0:
        return known
    with e.when(e.truth(e.apply("less", np.dtype(bool), (), count, as_scalar(0)))):
        e.host(lambda job, count: run_node(node, [Listed([]), count], {}), [count], name="raise")
    return as_size(e, count)


def _per_run(source: Source, change: Callable[[Run], Run]) -> Source:
    return attrs.evolve(
        source, read=lambda reader: source.read(reader.with_receiver(lambda run: reader.receive(change(run))))
    )


def mapped(e: Emitter, node: Node, source: Source, function: Callable[[Element], Element]) -> Source:
    return _per_run(source, lambda run: run.mapped(function))


def reordered(e: Emitter, node: Node, source: Source) -> Source:
    return mapped(e, node, source, lambda element: [element[i] for i in node.params["order"]])


def enumerated(e: Emitter, node: Node, source: Source, start: Tensor) -> Source:
    def read(reader: Reader) -> None:
        done = Counter(e)

        def receive(run: Run) -> None:
            before = done.add(run.count)

            def element(index: Dim) -> Element:
                return [e.apply("add", WORD, (), start, as_scalar(before + index)), *run.element(index)]

            reader.receive(Run(run.count, element))

        source.read(reader.with_receiver(receive))

    return attrs.evolve(source, read=read)


def with_epochs(e: Emitter, node: Node, source: Source) -> Source:
    def read(reader: Reader) -> None:
        mapped(e, node, source, lambda element: [as_scalar(reader.epoch), *element]).read(reader)

    return Source(read, varies=1)


def take(e: Emitter, node: Node, source: Source, count: Tensor) -> Source:
    most = _count(e, node, count)

    def read(reader: Reader) -> None:
        left = Counter(e, most)

        def receive(run: Run) -> None:
            taken = dims.minimum(run.count, before := left.get())
            left.set(before - taken)
            reader.receive(run.window(0, taken))

        limit = most if reader.limit is None else dims.minimum(most, reader.limit)
        source.read(
            reader.with_receiver(receive, wants_more=lambda: reader.if_wanted(left.get()), limit=limit)
        )

    return attrs.evolve(source, read=read)


def skip(e: Emitter, node: Node, source: Source, count: Tensor) -> Source:
    most = _count(e, node, count)

    def read(reader: Reader) -> None:
        left = Counter(e, most)

        def receive(run: Run) -> None:
            skipped = dims.minimum(run.count, before := left.get())
            left.set(before - skipped)
            reader.receive(run.window(skipped, run.count - skipped))

        source.read(
            reader.with_receiver(receive, limit=None if reader.limit is None else reader.limit + most)
        )

    return attrs.evolve(source, read=read)


def repeat(e: Emitter, node: Node, source: Source, count: Tensor | None = None) -> Source:
    passes = _ENDLESS if count is None else _count(e, node, count)

    def read(reader: Reader) -> None:
        first, done, may_yield = _first_epoch(e, reader.epoch, passes), Counter(e), Counter(e, 1)

        def receive(run: Run) -> None:
            may_yield.set(dims.maximum(may_yield.get(), run.count))
            reader.receive(run)

        with while_positive(e, lambda: reader.if_wanted(dims.minimum(passes - done.get(), may_yield.get()))):
            # An empty pass is the last, unless a later one may differ and there is an end to them.
            may_yield.set(0 if count is None else source.varies)
            source.read(reader.with_receiver(receive, epoch=first + done.add(1)))

    return attrs.evolve(source, read=read)


def _first_epoch(e: Emitter, outer: Dim, passes: Dim) -> Dim:
    """As `pipeline.repeat` numbers its passes."""
    if outer == 0:
        return 0
    product = e.apply("multiply", WORD, (), as_scalar(outer), as_scalar(EPOCH_FACTOR % EPOCH_RANGE))
    first = as_size(e, e.apply("bitwise_and", WORD, (), product, as_scalar(EPOCH_RANGE - 1)))
    several = dims.minimum(1, dims.maximum(0, passes - 1))
    return as_size(e, as_scalar(several * first + (1 - several) * outer))


def concatenated(e: Emitter, node: Node, first: Source, second: Source) -> Source:
    def read(reader: Reader) -> None:
        first.read(reader)
        with e.when(reader.if_wanted(1)):
            second.read(reader)

    return Source(read, dims.maximum(first.varies, second.varies))


def _per_element(e: Emitter, source: Source, handle: Callable[[Element, Reader], None]) -> Source:
    """A step that gives any number of elements for each that it takes."""

    def read(reader: Reader) -> None:
        def receive(run: Run) -> None:
            with each_index(e, run.count, reader) as index:
                handle(list(map(e.repeatable, run.element(index))), reader)

        source.read(reader.with_receiver(receive, limit=None))

    return attrs.evolve(source, read=read)


def filtered(e: Emitter, node: Node, source: Source, predicate: Callable[[Element], Element]) -> Source:
    def handle(element: Element, reader: Reader) -> None:
        with e.when(e.truth(predicate(element)[0])):
            reader.receive(Run(1, lambda _: element))

    return _per_element(e, source, handle)


def flat_mapped(e: Emitter, node: Node, source: Source, function: Callable[[Element], Source]) -> Source:
    return Source(
        _per_element(e, source, lambda element, reader: function(element).read(reader)).read, varies=1
    )


def unbatched(e: Emitter, node: Node, source: Source) -> Source:
    def fail(job: Any, *leaves: np.ndarray) -> Any:
        try:
            return count_rows([leaf.shape for leaf in leaves])
        except FedtypesError as error:
            relocate(error, node.span)
            raise

    def handle(element: Element, reader: Reader) -> None:
        if (gap := length_gap(element)) != 0:
            with e.when(gap):
                e.host(fail, element, name="raise")
        reader.receive(run_of_rows(e, element))

    return _per_element(e, source, handle)


def batched(e: Emitter, node: Node, source: Source, given: Tensor) -> Source:
    """Copies elements into one batch's memory. A batch may take its rows from several runs."""
    rows, columns = node.params["rows"], list(map(var_type, columns_of(node.inputs[0].type)))
    size = rows or _constant(given)
    assert size

    def read(reader: Reader) -> None:
        stacks = [allocate(column.dtype, (size, *column.shape)) for column in columns]
        fence, waiting = Fence(frozenset(map(buffer_of, stacks))), Counter(e)
        full = rows or Counter(e, size).get()  # If the type does not promise it, kernels must not rely on it.

        def receive(run: Run) -> None:
            before = waiting.get()
            whole = (before + run.count) // size

            def fill(index: Dim, stop: Dim) -> Element:
                kept, start = (dims.maximum(0, sign * (before - index * size)) for sign in (1, -1))
                _copy_rows(e, run.window(start, stop - kept), stacks, kept)
                return _rows(stacks, 0, full)

            with e.when(whole):
                reader.receive(Run(whole, functools.partial(fill, stop=size)))
            waiting.set(rest := before + run.count - whole * size)
            with e.when(reader.if_wanted(rest)):
                fill(whole, rest)

        e.add(fence)  # The rows that wait must outlive each loop.
        limit = None if reader.limit is None else dims.minimum(reader.limit, _ENDLESS // size) * size
        source.read(reader.with_receiver(receive, limit=limit))
        if not (rows or node.params["drop_remainder"]):
            with e.when(reader.if_wanted(rest := waiting.get())):
                reader.receive(Run(1, lambda _: _rows(stacks, 0, rest)))
        e.add(attrs.evolve(fence))

    return attrs.evolve(source, read=read)


def _rows(stacks: Sequence[Tensor], first: Dim, count: Dim) -> Element:
    return [in_buffer(buffer_of(x), (count, *x.shape[1:]), first * dims.product(x.shape[1:])) for x in stacks]


def _copy_rows(e: Emitter, run: Run, stacks: Sequence[Tensor], first: Dim) -> None:
    if run.stack is not None:
        run.stack(0, run.count, _rows(stacks, first, run.count))
        return
    with each_index(e, run.count) as index:
        for row, leaf in zip(_rows(stacks, first + index, 1), run.element(index)):
            e.store(view_of(row), leaf)
