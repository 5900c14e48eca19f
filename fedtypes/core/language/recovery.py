"""Lets `fedtypes check` go on after a broken definition, and keeps it from reporting the consequences."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import attrs

from fedtypes.core.spans import Span, user_span


class Poisoned(BaseException):
    """Something used the result of a broken definition. It is no `Exception`, so that no handler takes it."""


class Poison:
    """What a broken definition gives. Every use of it raises `Poisoned`, even `isinstance`."""


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Poisoned


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_PROTOCOLS = (  # noqa: SIM905
    "getattribute setattr call iter next len getitem setitem contains enter exit fspath repr format "
    "bool int float index hash neg abs invert eq ne lt le gt ge"
).split()
for _name in (*_PROTOCOLS, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(Poison, f"__{_name}__", _refuse)

POISON: Any = Poison()


@attrs.frozen
class Failure:
    """An error, with the name and the place of the definition that it broke."""

    error: BaseException
    name: str | None
    span: Span | None


@attrs.frozen
class Record:
    """What has become of the definitions so far."""

    failures: list[Failure] = attrs.Factory(list)
    computations: list[Any] = attrs.Factory(list)


_record: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    """In this block, a definition that fails is recorded and gives `POISON`."""
    record = Record()
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def attempt(define: Callable[[], Any], name: str | None = None) -> Any:
    """The result of `define`, whose error is raised as ever unless definitions are being recorded.

    With a `name` the result is a computation, and without one it is something that a definition needs.
    """
    if (record := _record.get()) is None:
        return define()
    try:
        defined = define()
    except Poisoned:
        return POISON
    except Exception as error:
        record.failures.append(Failure(error, name, user_span()))
        return POISON
    if name is not None:
        record.computations.append(defined)
    return defined
