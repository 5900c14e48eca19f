"""Sizes that are known only at run time, as polynomials in normal form.

Equal polynomials are equal sizes. Unequal ones may yet be, so whoever needs that checks it at run time.

Sizes share their parts: one that is made in 30 steps, each of which uses the last twice, has a billion
leaves as a tree. So nothing here recurses into a `Call`, and other code should go through `calls`.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping

import attrs

_LONGEST_NAME = 100
_LARGEST_BOUND = 2**63
_serials = itertools.count()


@attrs.frozen(cache_hash=True)
class Symbol:
    """One unknown size, which is never negative."""

    name: str = attrs.field(factory=lambda: f"n{next(_serials)}")
    bounds = (0, math.inf)

    def __str__(self) -> str:
        return self.name


@attrs.frozen(cache_hash=True, repr=False)
class Call:
    """A function of two sizes that is no polynomial.

    Attributes:
        name: Its text, or a digest of that if it is long. Calls are compared and sorted by it.
        depth: How many calls are nested here, itself included.
        symbols: Those that it depends on.
        bounds: It is never less than the first, nor more than the second.
    """

    function: str = attrs.field(eq=False)
    left: Dim = attrs.field(eq=False)
    right: Dim = attrs.field(eq=False)
    name: str = attrs.field(init=False)
    depth: int = attrs.field(init=False, eq=False)
    symbols: frozenset[Symbol] = attrs.field(init=False, eq=False)
    bounds: Bounds = attrs.field(init=False, eq=False)

    @name.default
    def _name(self) -> str:
        text = f"{self.left},{self.right}"
        if len(text) > _LONGEST_NAME:
            text = "#" + hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
        return f"{self.function}({text})"

    @depth.default
    def _depth(self) -> int:
        return 1 + max((call.depth for call in _outer_calls(self.left, self.right)), default=0)

    @symbols.default
    def _symbols(self) -> frozenset[Symbol]:
        return frozenset(symbols(self.left) | symbols(self.right))

    @bounds.default
    def _bounds(self) -> Bounds:
        low, high = _bounds_of_call(self.function, self.left, self.right)
        # Beyond this limit bounds are widened, since a huge int cannot be added to an infinity.
        return (
            -math.inf if low < -_LARGEST_BOUND else min(low, _LARGEST_BOUND),
            math.inf if high > _LARGEST_BOUND else max(high, -_LARGEST_BOUND),
        )

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


Bounds = tuple[float, float]  # Ints or infinities.
Atom = Symbol | Call
Monomial = tuple[Atom, ...]
Term = tuple[Monomial, int]


@attrs.frozen(eq=False)
class Poly:
    """A sum of products that is not constant, with its leading term first.

    Only `_interned` makes one. So equal ones are the same object, and are quick to compare and to hash.
    """

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if self == other else self + -other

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

    def __reduce__(self) -> tuple[Callable[..., Poly], tuple[object]]:
        return _interned, (self.terms,)


Dim = int | Poly
Shape = tuple[Dim, ...]

_name = operator.attrgetter("name")
_memoized = functools.lru_cache(4096, typed=True)  # A program has few distinct sizes, and uses each often.
_polys: weakref.WeakValueDictionary[tuple[Term, ...], Poly] = weakref.WeakValueDictionary()
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):  # A child must not inherit the lock from a thread that it does not have.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _interned(ordered: tuple[Term, ...]) -> Poly:
    with _lock:
        return _polys.setdefault(ordered, Poly(ordered))


@_memoized
def _add(left: Poly, right: Dim) -> Dim:
    if isinstance(right, Poly):
        return _normal(left.terms + right.terms)
    variable, constant = _split_constant(left)
    return _interned(variable + terms(constant + right))


@_memoized
def _multiply(left: Poly, right: Dim) -> Dim:
    if not isinstance(right, Poly):
        return _interned(tuple([(m, c * right) for m, c in left.terms])) if right else 0
    products = [(tuple(sorted(m + n, key=_name)), a * b) for m, a in left.terms for n, b in right.terms]
    # Multiplying by one term keeps the terms apart and in order.
    return _interned(tuple(products)) if 1 in (len(left.terms), len(right.terms)) else _normal(products)


def terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Poly) else (((), dim),) if dim else ()


def _split_constant(poly: Poly) -> tuple[tuple[Term, ...], int]:
    monomial, coefficient = poly.terms[-1]
    return (poly.terms, 0) if monomial else (poly.terms[:-1], coefficient)


def _normal(unsorted: Iterable[Term]) -> Dim:
    """The sum of terms whose factors are in order."""
    total: dict[Monomial, int] = {}
    for monomial, coefficient in unsorted:
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [term for term in total.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: (-len(term[0]), *map(_name, term[0])))
    return _from_terms(kept)


def _from_terms(ordered: list[Term]) -> Dim:
    if not ordered:
        return 0
    return _interned(tuple(ordered)) if ordered[0][0] else ordered[0][1]


@_memoized
def of(atom: Atom) -> Poly:
    return _interned((((atom,), 1),))


def fresh() -> Poly:
    """A size about which nothing is known."""
    return of(Symbol())


@_memoized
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
            found.update((atom,) if isinstance(atom, Symbol) else atom.symbols)
    return found


def _outer_calls(*sizes: Dim) -> list[Call]:
    return [atom for size in sizes for m, _ in terms(size) for atom in m if isinstance(atom, Call)]


def calls(*sizes: Dim) -> list[Call]:
    """Every call in the sizes, once, and after those in its own operands."""
    found: dict[Call, None] = {}
    pending = _outer_calls(*sizes)
    while pending:
        if (call := pending.pop()) not in found:
            found[call] = None
            pending += _outer_calls(call.left, call.right)
    return sorted(found, key=lambda call: call.depth)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


@_memoized
def divide(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the division is exact whatever the symbols are."""
    if not isinstance(divisor, Poly):
        if divisor in (0, 1):
            return dividend if divisor else None
        if not isinstance(dividend, Poly):
            return None if dividend % divisor else dividend // divisor
    lead, *others = terms(divisor)
    if not others:
        return _divide_terms(terms(dividend), lead)
    quotient: Dim = 0
    while dividend != 0:
        term = _divide_terms(terms(dividend)[:1], lead)
        if term is None:
            return None
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _divide_terms(dividends: Iterable[Term], divisor: Term) -> Dim | None:
    factors, scale = divisor
    quotients = []
    for monomial, coefficient in dividends:
        if coefficient % scale:
            return None
        rest = list(monomial)
        for factor in factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        quotients.append((tuple(rest), coefficient // scale))
    return _from_terms(quotients)


@_memoized
def bounds(dim: Dim) -> Bounds:
    """Numbers that `dim` is sure to lie between, by interval arithmetic."""
    if not isinstance(dim, Poly):
        return dim, dim
    if len(dim.terms[0][0]) == 1 or not any(atom.bounds[0] > 0 for m, _ in dim.terms for atom in m):
        return _interval(dim.terms, operator.attrgetter("bounds"))
    # Counting each atom from its least value shows that `m * max(2, n) - 2 * m` is never negative.
    least = {atom: int(max(0, atom.bounds[0])) for m, _ in dim.terms for atom in m}
    shifted = sum(c * product(of(atom) + least[atom] for atom in m) for m, c in dim.terms)
    return _interval(terms(shifted), lambda a: (a.bounds[0] - least[a], a.bounds[1] - least[a]))


def _interval(summands: Iterable[Term], bounds_of: Callable[[Atom], Bounds]) -> Bounds:
    low: float = 0
    high: float = 0
    for monomial, coefficient in summands:
        if len(monomial) < 2:
            least, most = bounds_of(monomial[0]) if monomial else (1, 1)
        else:
            least, most = 0 if all(bounds_of(atom)[0] >= 0 for atom in monomial) else -math.inf, math.inf
        low += coefficient * (least if coefficient > 0 else most)
        high += coefficient * (most if coefficient > 0 else least)
    return low, high


def _bounds_of_call(function: str, left: Dim, right: Dim) -> Bounds:
    (low, high), (other_low, other_high) = bounds(left), bounds(right)
    if function != "floordiv":
        choose = min if function == "min" else max
        return choose(low, other_low), choose(high, other_high)
    if isinstance(right, int) and right > 0:
        return low if low == -math.inf else low // right, high if high == math.inf else high // right
    return (0, high) if low >= 0 and other_low >= 0 else (-math.inf, math.inf)


def never_negative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved."""
    return bounds(dim)[0] >= 0


def _as_shifted_call(dim: Dim, function: str) -> tuple[Call, int] | None:
    """The call and the number, if `dim` is a call of `function` plus a number."""
    if isinstance(dim, Poly):
        match _split_constant(dim):
            case (((Call() as call,), 1),), shift if call.function == function:
                return call, shift
    return None


@_memoized
def floordiv(left: Dim, right: Dim) -> Dim:
    """As in NumPy, a division by zero gives zero."""
    if right == 0:
        return 0
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    if (exact := divide(left, right)) is not None:
        return exact
    if isinstance(left, Poly) and isinstance(right, int) and right > 0:
        return _floordiv_by_number(left, right)
    return of(Call("floordiv", left, right))


def _floordiv_by_number(left: Poly, right: int) -> Dim:
    """Cancels common factors, moves whole numbers out, and makes one division of two in a row."""
    variable, constant = _split_constant(left)
    if (common := math.gcd(right, *(coefficient for _, coefficient in variable))) > 1:
        return floordiv(
            _interned(tuple((m, c // common) for m, c in variable)) + constant // common, right // common
        )
    match _as_shifted_call(left, "floordiv"):
        case Call(left=inner, right=int(first)), shift if first > 0:
            return floordiv(inner + shift * first, first * right)
    whole, remainder = divmod(constant, right)
    call = Call("floordiv", _interned(variable) + remainder, right)
    low, high = call.bounds
    return (int(low) if low == high else of(call)) + whole


def minimum(left: Dim, right: Dim) -> Dim:
    return _extremum("min", left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    return _extremum("max", left, right)


def _extremum(function: str, left: Dim, right: Dim) -> Dim:
    low, high = bounds(right - left)
    if low >= 0 or high <= 0:
        return left if (low >= 0) == (function == "min") else right
    if isinstance(right, int):
        left, right = right, left  # A number stands first.
    if isinstance(left, int):
        match _as_shifted_call(right, function):
            case Call(left=int(), right=inner), shift:
                # max(0, max(0, n - 2) - 2) is max(0, n - 4). If the inner limit were the tighter one,
                # the bounds would have decided above.
                return _extremum(function, left, inner + shift)
    return of(Call(function, left, right))


FUNCTIONS: dict[str, Callable[[Dim, Dim], Dim]] = {"floordiv": floordiv, "min": minimum, "max": maximum}


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """Replaces the symbols that `values` has, and leaves the others."""
    if isinstance(dim, int):
        return dim
    if (symbol := as_symbol(dim)) is not None:
        return values.get(symbol, dim)
    done: dict[Call, Dim] = {}

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Call):
            return done[atom]
        return values[atom] if atom in values else of(atom)

    def total(size: Dim) -> Dim:
        return sum([coefficient * product(map(value, monomial)) for monomial, coefficient in terms(size)])

    for call in calls(dim):
        done[call] = FUNCTIONS[call.function](total(call.left), total(call.right))
    return total(dim)


def show(shape: Iterable[Dim]) -> str:
    """A shape as messages print it."""
    return "[" + ",".join(str(size) if isinstance(size, int) else "?" for size in shape) + "]"
