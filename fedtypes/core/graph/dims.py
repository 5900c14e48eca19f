"""Sizes that are known only at run time, as polynomials in normal form.

Equal polynomials are equal sizes. Unequal ones may yet be, so whoever needs that checks it at run time.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Mapping

import attrs

_serials = itertools.count()


@attrs.frozen
class Symbol:
    """One unknown size, which is never negative."""

    name: str = attrs.field(factory=lambda: f"n{next(_serials)}")

    def __str__(self) -> str:
        return self.name


@attrs.frozen(cache_hash=True)
class Call:
    """A function of two sizes that is no polynomial."""

    function: str
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"{self.function}({self.left},{self.right})"


Atom = Symbol | Call
Monomial = tuple[Atom, ...]


@attrs.frozen(cache_hash=True)
class Poly:
    """A sum of products that is not constant, with its leading term first."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _normal([*self.terms, *terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _normal((m + n, a * b) for m, a in self.terms for n, b in terms(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __str__(self) -> str:
        products = ([str(c)] * (c != 1 or not m) + [str(atom) for atom in m] for m, c in self.terms)
        return "+".join("*".join(factors) for factors in products)

    __repr__ = __str__


Dim = int | Poly
Shape = tuple[Dim, ...]


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Poly) else (((), dim),) if dim else ()


def _normal(unsorted: Iterable[tuple[Monomial, int]]) -> Dim:
    total: dict[Monomial, int] = collections.defaultdict(int)
    for monomial, coefficient in unsorted:
        total[tuple(sorted(monomial, key=str))] += coefficient
    kept = sorted(((m, c) for m, c in total.items() if c), key=lambda t: (-len(t[0]), [*map(str, t[0])]))
    return Poly(tuple(kept)) if kept and kept[0][0] else total[()]


def of(atom: Atom) -> Poly:
    return Poly((((atom,), 1),))


def fresh() -> Poly:
    """A size about which nothing is known."""
    return of(Symbol())


def as_symbol(dim: Dim) -> Symbol | None:
    """The symbol that `dim` is, if it is nothing more."""
    match terms(dim):
        case (((Symbol() as symbol,), 1),):
            return symbol
    return None


def symbols(dim: Dim) -> set[Symbol]:
    found: set[Symbol] = set()
    for monomial, _ in terms(dim):
        for atom in monomial:
            found |= {atom} if isinstance(atom, Symbol) else symbols(atom.left) | symbols(atom.right)
    return found


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the division is exact whatever the symbols are."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    quotient: Dim = 0
    lead, scale = terms(divisor)[0]
    while dividend != 0:
        monomial, coefficient = terms(dividend)[0]
        rest = collections.Counter(monomial)
        rest.subtract(lead)
        if coefficient % scale or any(power < 0 for power in rest.values()):
            return None
        term = _normal([(tuple(rest.elements()), coefficient // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved."""
    return all(coefficient > 0 and all(map(_atom_never_negative, m)) for m, coefficient in terms(dim))


def _atom_never_negative(atom: Atom) -> bool:
    if isinstance(atom, Symbol):
        return True
    combine = any if atom.function == "max" else all
    return combine(map(never_negative, (atom.left, atom.right)))


def floordiv(left: Dim, right: Dim) -> Dim:
    """As in NumPy, a division by zero gives zero."""
    if right == 0:
        return 0
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    exact = divide(left, right)
    return of(Call("floordiv", left, right)) if exact is None else exact


def minimum(left: Dim, right: Dim) -> Dim:
    if never_negative(right - left):
        return left
    return right if never_negative(left - right) else of(Call("min", left, right))


def maximum(left: Dim, right: Dim) -> Dim:
    if never_negative(right - left):
        return right
    return left if never_negative(left - right) else of(Call("max", left, right))


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": floordiv, "min": minimum, "max": maximum}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replaces the symbols that `values` has, and leaves the others."""
    if isinstance(dim, int):
        return dim

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values[atom] if atom in values else of(atom)
        return FUNCTIONS[atom.function](substitute(atom.left, values), substitute(atom.right, values))

    return sum(coefficient * product(map(value, monomial)) for monomial, coefficient in dim.terms)


def show(shape: Iterable[Dim]) -> str:
    """A shape as messages print it."""
    return "[" + ",".join(str(size) if isinstance(size, int) else "?" for size in shape) + "]"
