"""Collects statements while a graph is lowered, and decides which tensors get memory."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape, Symbol
from fedtypes.core.graph.nodes import Shaped
from fedtypes.core.spans import Span
from fedtypes.runtime.cpu.codegen.elementwise import COSTLY
from fedtypes.runtime.cpu.ir.statements import (
    Bind,
    Branch,
    Host,
    Loop,
    Lowered,
    Point,
    ScalarCall,
    Statement,
    Store,
    Tensor,
    copy_loop,
)
from fedtypes.runtime.cpu.ir.views import (
    Apply,
    Buffer,
    Expression,
    NotStrided,
    View,
    common_loops,
    replace_views,
    stretched,
    terms_of,
    views_of,
    without_repeats,
)
from fedtypes.runtime.cpu.lowering.layouts import Domain, footprint
from fedtypes.runtime.cpu.lowering.tensors import WORD, allocate, buffer_of, in_buffer, view_of
from fedtypes.runtime.cpu.scalar.kernel import ScalarKernel
from fedtypes.runtime.cpu.vm.memory import TOO_MANY_ELEMENTS
from fedtypes.runtime.passes.estimates import estimate_size

_LONGEST_EXPRESSION = 48  # In terms. The operands of a longer one are stored, to keep kernels small.
_LONGEST_REPEATED = 8  # In terms. So much arithmetic on scalars is done again wherever it is needed.
# A tensor of at least so many elements, and at most so many terms, may be computed again instead of kept.
_LEAST_RECOMPUTED, _LONGEST_RECOMPUTED = 1 << 15, 20
_RECENT = 12  # In statements. A stored copy of such a tensor is reused only for this long.
_LEAST_TRANSPOSED = 1 << 10  # In elements. A smaller operand is gathered instead.
_SLOW = {*COSTLY, "divide", "reciprocal", "sqrt"}


def _is_quick(terms: Sequence[Expression], longest: int) -> bool:
    return len(terms) <= longest and _SLOW.isdisjoint(t.function for t in terms if isinstance(t, Apply))


def _is_trivial(expression: Expression) -> bool:
    """Whether it is a view, or a little arithmetic on scalars."""
    terms = terms_of([expression])
    is_scalar = all(term.is_uniform for term in terms if isinstance(term, View))
    return len(terms) == 1 or (is_scalar and _is_quick(terms, _LONGEST_REPEATED))


def fits_one_loop(expressions: Sequence[Expression]) -> bool:
    return common_loops(list({view.modes for view in views_of(expressions)})) is not None


class Emitter:
    """Builds a block. An elementwise tensor stays an expression until something needs it in memory."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.span: Span | None = None
        self._spans: dict[Expression, Span | None] = {}
        self._stored: dict[Expression, View] = {}  # Where expressions have been stored, within this block.
        self._shared: set[Buffer | None] = set()  # The buffers that several nodes read.

    def add(self, statement: Statement) -> None:
        if isinstance(statement, Loop) and isinstance(statement.count, int) and statement.count >= 2**63:
            raise MemoryError(TOO_MANY_ELEMENTS)
        self.statements.append(statement)

    @contextlib.contextmanager
    def block(self) -> Iterator[list[Statement]]:
        outer = self.statements, self._stored
        self.statements, self._stored = [], dict(self._stored)
        yield self.statements
        self.statements, self._stored = outer

    def apply(self, function: str, dtype: np.dtype[Any], shape: Shape, *operands: Tensor) -> Tensor:
        """An elementwise function of scalars, and of tensors of `shape`."""
        spread = [x if x.shape == shape else self.repeated(x, shape) for x in operands]
        args = [x.expression for x in spread]
        if not fits_one_loop(args) or len(terms_of(args)) > _LONGEST_EXPRESSION:
            args = [(self.in_memory(x) if x in operands else x).expression for x in spread]
        if not fits_one_loop(args):
            args = [(self.contiguous(x) if x in operands else x).expression for x in spread]
        result = Apply(function, dtype, tuple(args))
        self._spans[result] = self.span
        return Tensor(shape, result)

    def repeated(self, scalar: Tensor, shape: Shape) -> Tensor:
        """A scalar, broadcast to `shape`."""
        modes = ((dims.product(shape), 0),)
        return self.move(
            self.repeatable(scalar), shape, lambda view: View(view.buffer, view.dtype, view.offset, modes)
        )

    def zeros(self, dtype: np.dtype[Any], shape: Shape) -> Tensor:
        return self.repeated(in_buffer(Buffer(dtype, constant=np.zeros((), dtype)), ()), shape)

    def move(self, x: Tensor, shape: Shape, change: Callable[[View], View]) -> Tensor:
        """`x` with each of its views rearranged alike."""
        with contextlib.suppress(NotStrided):
            (moved,) = replace_views([x.expression], change)
            if fits_one_loop([moved]):
                self._spans.setdefault(moved, self._spans.get(x.expression))
                return Tensor(shape, moved)
        return Tensor(shape, change(view_of(self.contiguous(x))))

    def store(self, target: View, x: Tensor, combine: str | None = None, *, adds: bool = False) -> None:
        """The loop follows the layout of the target, or for a reduction that of its source."""
        if x.count == 0:
            return
        if not fits_one_loop([target, x.expression]):
            x = self.contiguous(x)
        span = self.span if combine else self._spans.get(x.expression) or self.span
        value, sources = x.expression, views_of([x.expression])
        domain = Domain.of([target, *sources])
        if len(domain.sizes) > 1 and not adds:
            order = domain.best_order(sources if combine else [target])
            (value,) = replace_views([value], lambda view: domain.reordered(view, order))
            target = domain.reordered(target, order)
            if isinstance(value, Apply):
                (value,) = replace_views([value], self._without_gather)
        self.add(Loop(x.count, (Store(target, value, combine, adds),), (span,)))

    def _without_gather(self, view: View) -> View:
        """A large operand whose layout is across the loop's is transposed first, which beats gathering it."""
        strides = [stride for _, stride in view.modes]
        if (
            view.buffer is None
            or 1 not in strides
            or strides[-1] in (0, 1)
            or footprint(view) < _LEAST_TRANSPOSED
        ):
            return view
        if view not in self._stored:
            domain = Domain.of([view])
            copy = domain.allocate(
                view.dtype, tuple(axis for axis, stride in enumerate(strides) if stride != 0)
            )
            self.add(copy_loop(copy, view, (self.span,)))
            self._stored[view] = copy
        return self._stored[view]

    def allocate_like(self, x: Tensor, shape: Shape) -> Tensor:
        """Memory with the layout of `x`'s operands, for `x` itself or for its reduction to `shape`."""
        sources, plain = views_of([x.expression]), allocate(x.expression.dtype, shape)
        spread = stretched(view_of(plain), shape, x.shape) if x.count != 0 else view_of(plain)
        if x.count == 0 or not fits_one_loop([spread, x.expression]):
            return plain
        domain = Domain.of([spread, *sources])
        kept = tuple(axis for axis in domain.best_order(sources) if domain.strides[spread][axis] != 0)
        return Tensor(shape, without_repeats(domain.allocate(plain.expression.dtype, kept)))

    def copy(self, x: Tensor) -> Tensor:
        """A contiguous copy."""
        result = allocate(x.expression.dtype, x.shape)
        self.store(view_of(result), x)
        return result

    def contiguous(self, x: Tensor) -> Tensor:
        found = x.expression if isinstance(x.expression, View) else self._stored.get(x.expression)
        if found is not None and found.is_contiguous:
            return Tensor(x.shape, found)
        source = x.expression if found is None else found
        if source not in self._stored or not self._stored[source].is_contiguous:
            self._stored[source] = view_of(self.copy(Tensor(x.shape, source)))
        return Tensor(x.shape, self._stored[source])

    def in_memory(self, x: Tensor) -> Tensor:
        """`x` as a view of a buffer, in any layout."""
        if isinstance(x.expression, View) and x.expression.buffer is not None:
            return x
        found = self._stored.get(x.expression)
        if found is None or (self._is_worth_recomputing(x) and not self._is_recent(found)):
            self._stored[x.expression] = view_of(self.allocate_like(x, x.shape))
            self.store(self._stored[x.expression], x)
        return Tensor(x.shape, self._stored[x.expression])

    def _is_recent(self, view: View) -> bool:
        """Whether one of the last statements wrote it, so that it need not be kept for long."""
        return any(view.buffer in statement.writes for statement in self.statements[-_RECENT:])

    def repeatable(self, x: Tensor) -> Tensor:
        """`x` in a form of which each element may be read many times."""
        return x if _is_trivial(x.expression) else self.in_memory(x)

    def shared(self, x: Tensor) -> Tensor:
        """`x` in a form that several nodes may read."""
        if self._is_worth_recomputing(x):
            return x
        x = self.repeatable(x)
        self._shared.update(view.buffer for view in views_of([x.expression]))
        return x

    def _is_worth_recomputing(self, x: Tensor) -> bool:
        """A little arithmetic on one large array that is kept anyway costs less than a second such array."""
        if isinstance(x.expression, View) or (count := estimate_size(x.count)) < _LEAST_RECOMPUTED:
            return False
        terms = terms_of([x.expression])
        large = [term for term in terms if isinstance(term, View) and 4 * footprint(term) > count]
        return (
            len(large) <= 1
            and all(view.buffer in self._shared for view in large)
            and _is_quick(terms, _LONGEST_RECOMPUTED)
        )

    def read_word(self, source: Buffer, index: Dim) -> Dim:
        """Loads an int64, which can then serve as a size."""
        symbol = Symbol()
        self.add(Bind(symbol, source, index))
        return dims.of(symbol)

    def pointed(self, dtype: np.dtype[Any], address: Dim) -> Buffer:
        """A buffer at an address that is known at run time."""
        buffer = Buffer(dtype)
        self.add(Point(buffer, address))
        return buffer

    def read_tensor(self, type_: Shaped, words: Buffer, index: int, unbound: set[Symbol]) -> Tensor:
        """The tensor whose pointer and sizes start at `index`. Its sizes bind the symbols still `unbound`."""
        for axis, size in enumerate(type_.shape):
            if (symbol := dims.as_symbol(size)) is not None and symbol in unbound:
                unbound.remove(symbol)
                self.add(Bind(symbol, words, index + 1 + axis))
        return in_buffer(self.pointed(type_.dtype, self.read_word(words, index)), type_.shape)

    def truth(self, flag: Tensor) -> Dim:
        """A boolean scalar as 0 or 1."""
        return self.read_word(buffer_of(self.copy(self.apply("cast", WORD, (), flag))), 0)

    def call(self, kernel: ScalarKernel, *operands: View | Dim, changes: int = 1) -> Dim:
        call = ScalarCall(kernel.name, kernel, operands, changes, self.span)
        self.add(call)
        return dims.of(call.result)

    @contextlib.contextmanager
    def when(self, condition: Dim) -> Iterator[None]:
        with self.block() as inside:
            yield
        self.add(Branch(condition, (tuple(inside), ())))

    def host(
        self,
        action: Callable[..., Sequence[Any]],
        inputs: Sequence[Lowered | Dim],
        outputs: Sequence[Lowered | Symbol | Buffer] = (),
        name: str = "",
        reason: str | None = None,
    ) -> None:
        given = tuple(self.contiguous(x) if isinstance(x, Tensor) else x for x in inputs)
        self.add(Host(action, given, tuple(outputs), name, reason, self.span))
