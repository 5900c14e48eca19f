"""How the steps of a native pipeline hand elements to each other. All of this emits code, and runs none.

A source pushes *runs* to its reader: stretches of elements, any of which can be asked for by its index. So
`take` and `skip` only do arithmetic, and the loop over one run is as tight as that over a plain dataset.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.ir.statements import Repeat, Tensor, While
from fedtypes.runtime.cpu.lowering.emitter import Emitter
from fedtypes.runtime.cpu.lowering.tensor_rules import region
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, as_scalar, buffer_of, view_of

Element = list[Tensor]


@attrs.frozen
class Run:
    """`count` elements. `stack(first, count, targets)` is a quicker way to copy several, if there is one."""

    count: Dim
    element: Callable[[Dim], Element]
    stack: Callable[[Dim, Dim, Sequence[Tensor]], None] | None = None

    def window(self, start: Dim, count: Dim) -> "Run":
        stack = self.stack
        shifted = stack and (lambda first, *rest: stack(start + first, *rest))
        return Run(count, lambda index: self.element(start + index), shifted)

    def mapped(self, function: Callable[[Element], Element]) -> "Run":
        return Run(self.count, lambda index: function(self.element(index)))


@attrs.frozen
class Reader:
    """The rest of a pipeline, for one pass.

    Attributes:
        receive: Takes the next run.
        wants_more: Gives a size that is positive while more are wanted. Without it, all are.
        limit, epoch: As for `Stream.pieces`.
    """

    receive: Callable[[Run], None]
    wants_more: Callable[[], Dim] | None = None
    limit: Dim | None = None
    epoch: Dim = 0

    def with_receiver(self, receive: Callable[[Run], None], **changes: Any) -> "Reader":
        return attrs.evolve(self, receive=receive, **changes)

    def if_wanted(self, condition: Dim) -> Dim:
        """Positive if `condition` is, and more elements are wanted."""
        return condition if self.wants_more is None else dims.minimum(condition, self.wants_more())


@attrs.frozen
class Source:
    """`read` makes one pass. `varies` is positive if two passes may give different elements."""

    read: Callable[[Reader], None]
    varies: Dim = 0


def as_size(e: Emitter, scalar: Tensor) -> Dim:
    """The value of an int64 scalar that is not negative, as a size."""
    return e.read_word(buffer_of(e.copy(scalar)), 0)


class Counter:
    """A size that changes while loops run."""

    def __init__(self, e: Emitter, first: Dim = 0) -> None:
        self._e, self._word = e, allocate(WORD, ())
        self.set(first)

    def get(self) -> Dim:
        return self._e.read_word(buffer_of(self._word), 0)

    def set(self, value: Dim) -> None:
        self._e.store(view_of(self._word), as_scalar(value))

    def add(self, amount: Dim) -> Dim:
        """Gives the value from before the addition."""
        self.set((before := self.get()) + amount)
        return before


@contextlib.contextmanager
def while_positive(e: Emitter, condition: Callable[[], Dim]) -> Iterator[None]:
    with e.block() as head:
        size = condition()
    with e.block() as block:
        yield
    e.add(While(size, (tuple(head), tuple(block))))


@contextlib.contextmanager
def each_index(e: Emitter, count: Dim, reader: Reader | None = None) -> Iterator[Dim]:
    """A loop, which ends early if `reader` wants no more."""
    if reader is not None and reader.wants_more is not None:
        done = Counter(e)
        with while_positive(e, lambda: reader.if_wanted(count - done.get())):
            yield done.add(1)
        return
    index = Symbol()
    with e.block() as block:
        yield dims.of(index)
    e.add(Repeat(index, count, (tuple(block),)))


def rows_of(e: Emitter, arrays: Sequence[Tensor]) -> Callable[[Dim], Element]:
    """Gives a row of each array, as a view."""
    sources = [_by_rows(e, x) for x in arrays]
    return lambda index: [
        Tensor(x.shape[1:], region(e, x, 0, index, 1).expression)
        if x.count != 0
        else allocate(x.expression.dtype, x.shape[1:])
        for x in sources
    ]


def _by_rows(e: Emitter, x: Tensor) -> Tensor:
    """`x` in a form of which one row is a view."""
    with e.block() as copies:
        if x.count != 0:
            region(e, x, 0, 1, 1)
    return e.contiguous(x) if copies else x
