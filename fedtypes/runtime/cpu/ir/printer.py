"""The loop IR as text.

A view is `buffer[offset; size:stride, ...]`, with its outermost mode first. An offset of 0 and a stride of 1
are left out. Buffers are `b0, b1, ...`, large constants `c0, ...`, and sizes known at run time `n0, ...`.
"""

import collections
import re
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from fedtypes.core.graph.dims import Call, Poly, Symbol
from fedtypes.runtime.cpu.ir import statements as s
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, Expression, View

_DEEPEST_CALL = 4  # Sizes share their parts, so the text of a deeper one could be exponentially long.
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


def format_block(block: s.Block) -> str:
    return "\n".join(_Printer().block(block))


class _Printer:
    def __init__(self) -> None:
        self._names: dict[str, dict[Hashable, str]] = collections.defaultdict(dict)

    def name(self, prefix: str, thing: Hashable) -> str:
        """Things are numbered as they appear, so equal programs print alike."""
        known = self._names[prefix]
        return known.setdefault(thing, f"{prefix}{len(known)}")

    def show(self, value: Any) -> str:
        match value:
            case s.Tensor():
                return self.show(value.expression)
            case s.Handle():
                return self.name("object", value)
            case Poly():  # Its own order goes by the symbols' names, which differ from run to run.
                terms = [(sorted(map(self.show, atoms)), factor) for atoms, factor in value.terms]
                terms.sort(key=lambda term: (-len(term[0]), term[0]))
                products = ([str(factor)] * (factor != 1 or not names) + names for names, factor in terms)
                return "+".join(map("*".join, products)).replace("+-", "-")
            case Call() if value.depth <= _DEEPEST_CALL:
                args = [self.show(value.left), self.show(value.right)]
                args = sorted(args) if value.function in ("min", "max") else args
                return f"{value.function}({','.join(args)})"
            case Call():
                return self.name("size", value)
            case Buffer():
                return self.name("b" if value.constant is None else "c", value)
            case View(buffer=Buffer(constant=constant)) if constant is not None and constant.size == 1:
                return str(constant.flat[0])
            case View():
                modes = [
                    self.show(n) + (f":{self.show(step)}" if step != 1 else "") for n, step in value.modes
                ]
                offset = f"{self.show(value.offset)}; " if value.offset != 0 else ""
                name = "arange" if value.buffer is None else self.show(value.buffer)
                return f"{name}[{offset}{', '.join(modes)}".rstrip("; ") + "]"
        return re.sub(r"\bn\d+", lambda found: self.name("n", Symbol(found[0])), str(value)).replace(
            "+-", "-"
        )

    def listed(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self.show, values))

    def block(self, block: s.Block) -> Iterator[str]:
        for statement in block:
            yield from self.statement(statement)

    def nested(self, header: str, block: s.Block) -> Iterator[str]:
        yield f"{header}:"
        yield from (f"  {line}" for line in self.block(block))

    def statement(self, x: s.Statement) -> Iterator[str]:
        show = self.show
        match x:
            case s.Loop():
                yield f"{'commit' if x.commit else 'loop'} {show(x.count)}:"
                yield from (f"  {line}" for line in self.loop_body(x))
            case s.ScalarCall():
                yield f"{show(x.result)} = call {x.name}({self.listed(x.operands)})"
            case s.Host():
                results = f"{self.listed(x.outputs)} = " if x.outputs else ""
                yield f"{results}python {x.name}({self.listed(x.inputs)})"
            case s.Bind():
                yield f"{show(x.symbol)} = load {show(x.source)}[{show(x.index)}]"
            case s.Point():
                yield f"{show(x.buffer)} = pointer {show(x.address)}"
            case s.Alias():
                yield f"{show(x.buffer)} = alias {show(x.owner)}"
            case s.Fence():
                yield "fence"
            case s.Branch():
                yield from self.nested(f"if {show(x.condition)} > 0", x.blocks[0])
                yield from self.nested("else", x.blocks[1]) if x.blocks[1] else ()
            case s.Repeat():
                yield from self.nested(f"for {show(x.index)} in range({show(x.count)})", x.blocks[0])
            case s.Microbatches():
                rows = f"{show(x.rows)} rows from {show(x.first)} of {show(x.size)}"
                yield from self.nested(f"for microbatch {show(x.index)}, {rows}", x.blocks[0])
            case s.While():
                yield from self.nested("while true", x.blocks[0])
                yield f"  break unless {show(x.condition)} > 0"
                yield from (f"  {line}" for line in self.block(x.blocks[1]))

    def loop_body(self, loop: s.Loop) -> Iterator[str]:
        """A term that is used more than once gets a line and a name."""
        roots = [store.value for store in loop.stores]
        uses = collections.Counter([*roots, *(x for t in loop.terms if isinstance(t, Apply) for x in t.args)])
        texts: dict[Expression, str] = {}
        for term in loop.terms:
            texts[term] = self.show(term) if isinstance(term, View) else self.applied(term, loop, texts)
            if isinstance(term, Apply) and uses[term] > 1:
                yield f"{self.name('t', term)} = {_bare(texts[term])}"
                texts[term] = self.name("t", term)
        for store in loop.stores:
            value = _bare(texts[store.value])
            value = f"{store.combine}({value})" if store.combine else value
            yield f"{self.show(store.target)} {'+=' if store.adds else '='} {value}"

    def applied(self, term: Apply, loop: s.Loop, texts: dict[Expression, str]) -> str:
        if term.function == "product" and loop.contraction:
            product = loop.contraction
            operands = self.listed([product.left, product.right])
            if product.packing:
                operands += f", {product.packing.name.lower()}={self.show(product.workspace)}"
            return f"{'transform' if product.transform else 'product'}({operands})"
        args = [texts[arg] for arg in term.args]
        if term.function in _OPERATORS:
            return f"({f' {_OPERATORS[term.function]} '.join(args)})"
        return f"{term.dtype if term.function == 'cast' else term.function}({', '.join(map(_bare, args))})"


def _bare(text: str) -> str:
    return text[1:-1] if text.startswith("(") else text
