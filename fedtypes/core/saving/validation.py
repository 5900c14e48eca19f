"""The limits of a saved computation, and checks on what a file holds."""

import math
import reprlib
from typing import Any, TypeVar

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Shape

T = TypeVar("T")

MAX_FILE_BYTES = 2**31
MAX_TEXT_BYTES = 2**27  # Of all but the arrays.
MAX_NODES = 1_000_000
# Arithmetic on unknown sizes could otherwise grow exponentially from node to node.
MAX_SIZE_TERMS, MAX_SIZE_FACTORS = 1024, 10_000


def invalid(message: str) -> FedtypesValueError:
    return FedtypesValueError(message, Code.FORMAT)


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise FedtypesValueError(f"a saved computation has at most {limit:,} {what}", Code.LIMIT)


def expect(value: Any, kind: type[T]) -> T:
    """`value`, which must be of exactly this class: `True` is no integer here."""
    if type(value) is not kind:
        raise invalid(f"expected {kind.__name__}, found {reprlib.repr(value)}")
    return value


def integer(value: Any, least: int = -(2**63)) -> int:
    if not least <= expect(value, int) < 2**63:
        raise invalid(f"the number {reprlib.repr(value)} is out of range")
    return int(value)


def count(value: Any) -> int:
    return integer(value, 0)


def item(items: list[T], position: Any) -> T:
    """What a file refers to by its position."""
    if count(position) >= len(items):
        raise invalid(f"it refers to number {position} of {len(items)} values")
    return items[int(position)]


def check_shape(shape: Shape) -> None:
    """Checks that the arithmetic that type rules do on these sizes stays small."""
    if all(type(size) is int and abs(size) < 2**63 for size in shape):
        return
    check_limit(math.prod(len(dims.terms(size)) or 1 for size in shape), MAX_SIZE_TERMS, "terms in a shape")
    operands = [side for call in dims.calls(*shape) for side in (call.left, call.right)]
    terms = [term for size in (*shape, *operands) for term in dims.terms(size)]
    check_limit(sum(1 + len(monomial) for monomial, _ in terms), MAX_SIZE_FACTORS, "factors in a shape")
    for _, coefficient in terms:
        integer(coefficient)
