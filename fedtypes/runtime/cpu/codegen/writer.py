"""Writes one LLVM function as text."""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.runtime.cpu.native.loader import ENTRY


@attrs.frozen
class Value:
    """A scalar, or a vector of `lanes` of them."""

    element: str
    lanes: int | None
    name: str

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


Index = int | Value  # An int64 that is known now, or at run time.
_FLOATS = {"float": "f32", "double": "f64"}


def type_name(element: str, lanes: int | None) -> str:
    return element if lanes is None else f"<{lanes} x {element}>"


def element_of(dtype: np.dtype[Any]) -> str:
    """How a register holds the dtype. In memory a boolean is a byte."""
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"


def _literal(element: str, number: float) -> str:
    if element not in _FLOATS:
        return str(int(number))
    rounded = float(np.float32(number)) if element == "float" else number
    return "0x" + struct.pack(">d", rounded).hex().upper()


def vector(element: str, numbers: Sequence[float]) -> Value:
    return Value(
        element, len(numbers), "<" + ", ".join(f"{element} {_literal(element, n)}" for n in numbers) + ">"
    )


def constant(like: Value, number: float) -> Value:
    if like.lanes is None:
        return attrs.evolve(like, name=_literal(like.element, number))
    return vector(like.element, [number] * like.lanes)


def index(value: Index) -> Value:
    return value if isinstance(value, Value) else Value("i64", None, str(value))


def suffix(like: Value) -> str:
    """How the name of an intrinsic spells a type."""
    element = "p0" if like.element == "ptr" else _FLOATS.get(like.element, like.element)
    return element if like.lanes is None else f"v{like.lanes}{element}"


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, writer: "Writer", first: Value) -> None:
        self._writer, self.like, self._slot = writer, first, writer.stack_slot(first.type)
        self.set(first)

    def get(self) -> Value:
        return self._writer.emit(self.like, f"load {self.like.type}, ptr {self._slot}")

    def set(self, value: Value) -> None:
        self._writer.line(f"store {value}, ptr {self._slot}")


class Writer:
    def __init__(self) -> None:
        self._serials = itertools.count()
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._shifted: dict[Value, tuple[Index, int]] = {}
        self.part, self.parts = Value("i64", None, "%part"), Value("i64", None, "%parts")

    def text(self) -> str:
        header = f"define i64 @{ENTRY}(ptr %registers, ptr %operands, i64 %part, i64 %parts) nounwind {{"
        return "\n".join([*self._declarations.values(), header, *self._slots, *self._lines, "ret i64 0", "}"])

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, like: Value, text: str, element: str | None = None) -> Value:
        """The result of an instruction, which has the type of `like` but for `element`."""
        result = Value(element or like.element, like.lanes, f"%v{next(self._serials)}")
        self._lines.append(f"{result.name} = {text}")
        return result

    def stack_slot(self, type_: str) -> str:
        name = f"%s{next(self._serials)}"
        self._slots.append(f"{name} = alloca {type_}")
        return name

    def operand(self, position: int, element: str = "i64") -> Value:
        like = index(0)
        register = self.emit(
            like, f"load i64, {self.offset(Value('ptr', None, '%operands'), 'i64', position)}"
        )
        return self.emit(
            like, f"load {element}, {self.offset(Value('ptr', None, '%registers'), 'i64', register)}", element
        )

    def offset(self, pointer: Value, element: str, by: Index) -> Value:
        return (
            pointer
            if by == 0
            else self.emit(index(by), f"getelementptr {element}, {pointer}, {index(by)}", "ptr")
        )

    def binary(self, instruction: str, a: Value, b: Value | float) -> Value:
        return self.emit(a, f"{instruction} {a}, {(b if isinstance(b, Value) else constant(a, b)).name}")

    def compare(self, predicate: str, a: Value, b: Value | float) -> Value:
        family = "fcmp" if a.element in _FLOATS else "icmp"
        return self.emit(
            a, f"{family} {predicate} {a}, {(b if isinstance(b, Value) else constant(a, b)).name}", "i1"
        )

    def select(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        like = a if isinstance(a, Value) else b
        assert isinstance(like, Value)
        a, b = (x if isinstance(x, Value) else constant(like, x) for x in (a, b))
        return self.emit(like, f"select {condition}, {a}, {b}")

    def convert(self, instruction: str, value: Value, element: str) -> Value:
        if value.element == element:
            return value
        return self.emit(value, f"{instruction} {value} to {type_name(element, value.lanes)}", element)

    def call(self, name: str, like: Value | None, *args: Value) -> Value:
        """Calls a function that returns the type of `like`, or nothing."""
        returned = "void" if like is None else like.type
        self._declarations[name] = f"declare {returned} @{name}({', '.join(arg.type for arg in args)})"
        text = f"call {returned} @{name}({', '.join(map(str, args))})"
        if like is not None:
            return self.emit(like, text)
        self.line(text)
        return index(0)

    def intrinsic(self, name: str, first: Value, *rest: Value | float) -> Value:
        args = [x if isinstance(x, Value) else constant(first, x) for x in rest]
        return self.call(f"llvm.{name}.{suffix(first)}", first, first, *args)

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        """Fetches into the cache of that level. Any address will do: it is a hint, and never a fault."""
        self.call(
            "llvm.prefetch.p0",
            None,
            pointer,
            *(Value("i32", None, flag) for flag in ("0", str(4 - level), "1")),
        )

    def shuffle(self, a: Value, picks: Sequence[int], b: Value | None = None) -> Value:
        """The lanes at `picks`, counting on from those of `a` into those of `b`, or of zeros."""
        if list(picks) == list(range(a.lanes or 0)):
            return a
        other = b or attrs.evolve(a, name="zeroinitializer")
        return self.emit(
            Value(a.element, len(picks), ""), f"shufflevector {a}, {other}, {vector('i32', picks)}"
        )

    def splat(self, scalar: Value, lanes: int) -> Value:
        like = Value(scalar.element, 1, "poison")
        return self.shuffle(self.emit(like, f"insertelement {like}, {scalar}, i32 0"), [0] * lanes)

    def add(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if a == 0 or b == 0:
            return a if b == 0 else b
        total = self.binary("add nsw", index(a), index(b))
        if isinstance(b, int):
            variable, known = self.split(a)
            self._shifted[total] = variable, known + b
        return total

    def split(self, value: Index) -> tuple[Index, int]:
        """An index as a sum of a part that is known at run time, and one that is known now."""
        return (0, value) if isinstance(value, int) else self._shifted.get(value, (value, 0))

    def mul(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return (
            0 if 0 in (a, b) else a if b == 1 else b if a == 1 else self.binary("mul nsw", index(a), index(b))
        )

    def div(self, a: Index, b: Index) -> Index:
        """The quotient of two numbers that are not negative."""
        return (
            a // b if isinstance(a, int) and isinstance(b, int) else self.binary("udiv", index(a), index(b))
        )

    def min(self, a: Index, b: Index) -> Index:
        return (
            min(a, b)
            if isinstance(a, int) and isinstance(b, int)
            else self.intrinsic("smin", index(a), index(b))
        )

    def max(self, a: Index, b: Index) -> Index:
        return (
            max(a, b)
            if isinstance(a, int) and isinstance(b, int)
            else self.intrinsic("smax", index(a), index(b))
        )

    def divmod(self, a: Index, b: int) -> tuple[Index, Index]:
        quotient = self.div(a, b)
        return quotient, self.add(a, self.mul(quotient, -b))

    def share(self, count: Index) -> tuple[Index, Index]:
        """This part's range of `count` items.

        `freeze` hides the division. LLVM does not simplify addresses that follow from one that may trap, and
        a product then takes twice as long.
        """
        bounds = (index(self.div(self.mul(count, self.add(self.part, i)), self.parts)) for i in (0, 1))
        start, stop = (self.emit(bound, f"freeze {bound}") for bound in bounds)
        return start, stop

    def _label(self) -> str:
        return f"b{next(self._serials)}"

    @contextlib.contextmanager
    def when(self, condition: Value, *, is_rare: bool = False) -> Iterator[None]:
        inside, after = self._label(), self._label()
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' * is_rare
        self.line(f"br {condition}, label %{inside}, label %{after}{weights}\n{inside}:")
        yield
        self.line(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def until(self, cursor: Variable, stop: Index) -> Iterator[Value]:
        """Repeats while `cursor` is below `stop`. The body moves it on."""
        head, inside, after = self._label(), self._label(), self._label()
        self.line(f"br label %{head}\n{head}:")
        current = cursor.get()
        self.line(
            f"br {self.compare('slt', current, index(stop))}, label %{inside}, label %{after}\n{inside}:"
        )
        yield current
        self.line(f"br label %{head}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and 0 < stop - start <= step
        ):
            yield start
            return
        cursor = Variable(self, index(start))
        with self.until(cursor, stop) as current:
            yield current
            cursor.set(index(self.add(current, step)))
