"""Writes the interpreter's instructions for arithmetic on sizes, and for control flow."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Symbol
from fedtypes.runtime.cpu.native import abi

_FUNCTIONS = {"floordiv": abi.FLOORDIV, "min": abi.MIN, "max": abi.MAX}


class InstructionWriter:
    def __init__(self) -> None:
        self.code: list[int] = []
        self.registers = [0] * abi.FIRST_FREE
        self._numbers: dict[int, int] = {}
        # The register of each symbol and each operation that has a value at this point.
        self._known: collections.ChainMap[Any, int] = collections.ChainMap()

    def register(self, value: int = 0) -> int:
        self.registers.append(value)
        return len(self.registers) - 1

    def emit(self, *words: int) -> int:
        self.code += words
        return len(self.code) - len(words)

    def move(self, destination: int, source: int) -> None:
        self.emit(abi.ADD, destination, source, self.number(0))

    def jump(self, to: int = 0) -> int:
        return self.emit(abi.JUMP_UNLESS_LESS, to, self.number(0), self.number(0))

    def land(self, jump: int) -> None:
        self.code[jump + 1] = len(self.code)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    @contextlib.contextmanager
    def if_less(self, left: int, right: int) -> Iterator[None]:
        skip = self.emit(abi.JUMP_UNLESS_LESS, 0, left, right)
        with self.scope():
            yield
        self.land(skip)

    @contextlib.contextmanager
    def counting(self, symbol: Symbol, start: Dim, stop: Dim) -> Iterator[None]:
        limit, index = self.size(stop), self.register()
        self.move(index, self.size(start))
        top = len(self.code)
        with self.if_less(index, limit):
            self._known[symbol] = index
            yield
            self.emit(abi.ADD, index, index, self.number(1))
            self.jump(top)

    def number(self, value: int) -> int:
        if value not in self._numbers:
            self._numbers[value] = self.register(max(-(2**63), min(value, 2**63 - 1)))
        return self._numbers[value]

    def compute(self, operation: int, left: int, right: int) -> int:
        if (result := self._known.get((operation, left, right))) is None:
            result = self._known[operation, left, right] = self.register()
            self.emit(operation, result, left, right)
        return result

    def size(self, dim: Dim) -> int:
        """The register that holds a size."""
        if isinstance(dim, int):
            return self.number(dim)
        calls: dict[dims.Atom, int] = {}

        def term(monomial: dims.Monomial, coefficient: int) -> int:
            factors = [self._known[atom] if isinstance(atom, Symbol) else calls[atom] for atom in monomial]
            factors += [self.number(coefficient)] * (coefficient != 1 or not monomial)
            return functools.reduce(functools.partial(self.compute, abi.MUL), factors)

        def total(size: Dim) -> int:
            terms = [term(*each) for each in dims.terms(size)] or [self.number(0)]
            return functools.reduce(functools.partial(self.compute, abi.ADD), terms)

        for call in dims.calls(dim):
            calls[call] = self.compute(_FUNCTIONS[call.function], total(call.left), total(call.right))
        return total(dim)

    def bind(self, symbol: Symbol) -> int:
        self._known[symbol] = self.register()
        return self._known[symbol]
