"""What a graph is lowered to. Control flow depends on sizes alone, which `Bind` can read from memory."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape, Symbol
from fedtypes.core.graph.nodes import symbols_of_param
from fedtypes.core.spans import Span
from fedtypes.runtime.cpu.ir.views import (
    Buffer,
    Expression,
    View,
    replace_views,
    terms_of,
    views_of,
    without_repeats,
)
from fedtypes.runtime.cpu.native.loader import Kernel


@attrs.frozen(eq=False)
class Tensor:
    """A value that kernels can hold: its shape, and how to compute its elements."""

    shape: Shape
    expression: Expression

    @property
    def count(self) -> Dim:
        return dims.product(self.shape)


@attrs.frozen(eq=False)
class Handle:
    """A value that only Python can hold: a sequence, or an array of strings, of float16 or of unknown rank.

    Attributes:
        descriptor: The address of a sequence's descriptor, if that has been prepared already.
        shape: That of an array. Its arrival binds the symbols there.
    """

    descriptor: Dim | None = None
    shape: Shape = ()


Lowered = Tensor | Handle
Block = tuple["Statement", ...]


def _buffers(values: Iterable[Any]) -> frozenset[Buffer]:
    expressions = [value.expression if isinstance(value, Tensor) else value for value in values]
    return _buffers_of(views_of(x for x in expressions if isinstance(x, Expression)))


def _buffers_of(views: Iterable[View]) -> frozenset[Buffer]:
    return frozenset([view.buffer for view in views if view.buffer is not None])


class Statement:
    """`reads` and `writes` include those of the blocks inside it."""

    blocks: tuple[Block, ...] = ()

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset().union(*(inner.reads for block in self.blocks for inner in block))

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset().union(*(inner.writes for block in self.blocks for inner in block))

    @property
    def binds(self) -> Iterable[Symbol]:
        """The symbols that the statements after it may use."""
        return ()


@attrs.frozen
class Store:
    """With `combine` the value is reduced over the target's modes of stride 0. With `adds` it is added."""

    target: View
    value: Expression
    combine: str | None = None
    adds: bool = False


class Packing(enum.Enum):
    """How a product gets through a large right factor."""

    IN_BLOCKS = enum.auto()  # It copies some columns at a time into panels.
    AHEAD = enum.auto()  # An earlier call has copied all of them.
    STREAMED = enum.auto()  # It reads some rows at a time in place, and keeps its sums in memory.


@attrs.frozen
class Contraction:
    """A product. Both views run over the statement's elements, and for each of them over `depth` terms.

    Attributes:
        dot: Whether it takes dot products, with vectors along the sum, and not outer products.
        workspace: The memory for the panels, or for those sums.
        transform: If `left` is the Kronecker product of a small matrix with itself, that matrix.
    """

    left: View
    right: View
    depth: Dim
    dot: bool
    packing: Packing | None = None
    workspace: Buffer | None = None
    transform: tuple[tuple[float, ...], ...] | None = None


@attrs.frozen(eq=False, slots=False)
class Loop(Statement):
    """One vector kernel over `count` elements. A `commit` copies a loop's new state over the old."""

    count: Dim
    stores: tuple[Store, ...]
    spans: tuple[Span | None, ...]
    contraction: Contraction | None = None
    commit: bool = False

    @functools.cached_property
    def terms(self) -> list[Expression]:
        return terms_of([store.value for store in self.stores])

    @functools.cached_property
    def loads(self) -> list[View]:
        return [term for term in self.terms if isinstance(term, View)]

    @functools.cached_property
    def factor_buffers(self) -> frozenset[Buffer]:
        if (product := self.contraction) is None:
            return frozenset()
        workspace = [product.workspace] if product.workspace else []
        return _buffers_of([product.left, product.right]).union(workspace)

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        added_to = [store.target for store in self.stores if store.adds]
        return _buffers_of(self.loads + added_to) | self.factor_buffers

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return _buffers_of([store.target for store in self.stores])

    @functools.cached_property
    def views(self) -> list[View]:
        factors = [self.contraction.left, self.contraction.right] if self.contraction else []
        return [*factors, *self.loads, *(store.target for store in self.stores)]

    @functools.cached_property
    def symbols(self) -> set[Symbol]:
        return symbols_of_param((self.count, *((view.offset, view.modes) for view in self.views)))


@attrs.frozen(eq=False, slots=False)
class ScalarCall(Statement):
    """A scalar kernel. Views reach it as pointers, and it may change the first `changes` of them."""

    name: str
    kernel: Kernel
    operands: tuple[View | Dim, ...]
    changes: int
    span: Span | None = None
    result: Symbol = attrs.field(factory=Symbol)

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return _buffers(self.operands)

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return _buffers(self.operands[: self.changes])

    @property
    def binds(self) -> Iterable[Symbol]:
        return [self.result]


@attrs.frozen(eq=False, slots=False)
class Host(Statement):
    """Returns to Python for `action(job, *inputs)`, whose results become the outputs.

    Tensors are contiguous. An output binds the symbols in its shape that have no value yet. A buffer
    is pointed at a sequence's descriptor.

    Attributes:
        reason: Why it is not native, if it is an op of the graph. `ft.explain` shows that.
    """

    action: Callable[..., Sequence[Any]]
    inputs: tuple[Lowered | Dim, ...] = ()
    outputs: tuple[Lowered | Symbol | Buffer, ...] = ()
    name: str = ""
    reason: str | None = None
    span: Span | None = None

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return _buffers(self.inputs)

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return _buffers(self.outputs) | {x for x in self.outputs if isinstance(x, Buffer)}

    @property
    def binds(self) -> Iterable[Symbol]:
        shapes = tuple(output.shape for output in self.outputs if isinstance(output, Lowered))
        return symbols_of_param(shapes) | {output for output in self.outputs if isinstance(output, Symbol)}


@attrs.frozen(eq=False, slots=False)
class Bind(Statement):
    """Gives a symbol the value of an int64 in memory."""

    symbol: Symbol
    source: Buffer
    index: Dim

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset([self.source])

    @property
    def binds(self) -> Iterable[Symbol]:
        return [self.symbol]


@attrs.frozen(eq=False, slots=False)
class Point(Statement):
    """Points a buffer that has no memory of its own at an address."""

    buffer: Buffer
    address: Dim

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset([self.buffer])


@attrs.frozen(eq=False, slots=False)
class Alias(Statement):
    """Makes `buffer` use the memory of `owner`, instead of a copy."""

    buffer: Buffer
    owner: Buffer

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset([self.buffer, self.owner])

    @functools.cached_property
    def reads(self) -> frozenset[Buffer]:
        return self.writes


@attrs.frozen(eq=False, slots=False)
class Fence(Statement):
    """Does nothing, but counts as changing the buffers: they stay alive, and no access moves across it."""

    buffers: frozenset[Buffer]

    @functools.cached_property
    def writes(self) -> frozenset[Buffer]:
        return self.buffers


@attrs.frozen(eq=False, slots=False)
class Branch(Statement):
    """Runs the first block if `condition` is positive, and otherwise the second."""

    condition: Dim
    blocks: tuple[Block, ...]


@attrs.frozen(eq=False, slots=False)
class Repeat(Statement):
    """Runs its one block `count` times. In a loop over clients, `position` says which is at work."""

    index: Symbol
    count: Dim
    blocks: tuple[Block, ...]
    position: Dim | None = None

    @property
    def symbols(self) -> set[Symbol]:
        return dims.symbols(self.count)


@attrs.frozen(eq=False, slots=False)
class Microbatches(Statement):
    """Cuts `size` rows into `count` microbatches, and runs its one block for each: in any order, or at once.

    Attributes:
        index, first, rows: The microbatch at work, its first row and its number of rows.
        most_rows: A bound on `rows`.
        scratch: The buffers that no microbatch leaves anything in.
    """

    size: Dim
    count: Dim
    index: Symbol
    first: Symbol
    rows: Symbol
    most_rows: int
    scratch: frozenset[Buffer]
    blocks: tuple[Block, ...]

    @functools.cached_property
    def users(self) -> dict[Buffer, list[Statement]]:
        """For each buffer, the statements of the block that read or write it, in order."""
        found: dict[Buffer, list[Statement]] = {}
        for inner in self.blocks[0]:
            for buffer in inner.reads | inner.writes:
                found.setdefault(buffer, []).append(inner)
        return found


@attrs.frozen(eq=False, slots=False)
class While(Statement):
    """Runs the first block, which binds `condition`, and while that is positive the second and the first."""

    condition: Dim
    blocks: tuple[Block, ...]


def copy_loop(target: View, source: View, spans: tuple[Span | None, ...]) -> Loop:
    """Copies between views that are broadcast alike, and visits each element once."""
    target, source = without_repeats(target), without_repeats(source)
    return Loop(dims.product(size for size, _ in source.modes), (Store(target, source),), spans)


def with_blocks(original: Statement, change: Callable[[Block], Iterable[Statement]]) -> Statement:
    if not isinstance(original, Branch | Repeat | While):
        return original
    return attrs.evolve(original, blocks=tuple(tuple(change(block)) for block in original.blocks))


def with_views(loop: Loop, change: Callable[[View], View]) -> Loop:
    """The loop with each view changed: those that it loads, those that it stores to, and its factors."""
    values = replace_views([store.value for store in loop.stores], change)
    stores = tuple(Store(change(s.target), x, s.combine, s.adds) for s, x in zip(loop.stores, values))
    if (product := loop.contraction) is not None:
        product = attrs.evolve(product, left=change(product.left), right=change(product.right))
    return Loop(loop.count, stores, loop.spans, product, loop.commit)


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    for each in block:
        yield each
        for inner in each.blocks:
            yield from walk(inner)


def only_computes(statement: Statement) -> bool:
    """Whether it can neither fail, nor bind a symbol, nor call Python."""
    if isinstance(statement, Repeat | Microbatches):
        return all(map(only_computes, statement.blocks[0]))
    return isinstance(statement, Loop)


def loops_in(block: Iterable[Statement]) -> list[Loop]:
    return [statement for statement in walk(block) if isinstance(statement, Loop)]
