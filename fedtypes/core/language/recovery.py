"""Records each computation for `fedtypes check`, and lets a file's import go on after a broken one."""

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import attrs

from fedtypes.core.spans import Span, is_library, user_span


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


@attrs.define(eq=False)
class Origin:
    """Where and how a computation was defined.

    Attributes:
        namespace: That of the module whose import made it. It is None in another thread.
        owner: The name that the top-level statement binds, if it binds one.
        trace_again: Traces its function once more. It is None if the computation was read from a file.
        is_users: Whether the user wrote that function.
    """

    namespace: dict[str, Any] | None
    owner: str | None = None
    trace_again: Callable[[], Any] | None = None
    is_users: bool = False


@attrs.frozen
class Record:
    """The definitions that have been made so far, and their failures.

    Attributes:
        computations: Those that the user has defined with types.
        origins: Every computation that was made, also the library's own.
        polymorphic: The federated computations without types that have not been traced.
        steps: The computations that another one has called.
        run: Those that were called on data.
        processes: The processes that were made.
    """

    failures: list[Failure] = attrs.Factory(list)
    computations: list[Any] = attrs.Factory(list)
    origins: dict[Any, Origin] = attrs.Factory(dict)
    polymorphic: dict[Any, Span | None] = attrs.Factory(dict)
    steps: set[Any] = attrs.Factory(set)
    run: set[Any] = attrs.Factory(set)
    processes: list[Any] = attrs.Factory(list)


_records: list[Record] = []  # Not a context variable, since a file may trace in threads of its own.


def current_record() -> Record | None:
    return _records[-1] if _records else None


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    """In this block, computations are recorded. A definition that fails is too, and gives `POISON`."""
    _records.append(record := Record())
    try:
        yield record
    finally:
        _records.pop()


def importing_namespace() -> dict[str, Any] | None:
    """The globals of the innermost module of the user's that is being imported."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        file, namespace = frame.f_code.co_filename, frame.f_globals
        is_import = frame.f_code.co_name == "<module>" and namespace.get("__name__") != "__main__"
        if is_import and namespace.get("__file__") == file and not is_library(file):
            return namespace
    return None


def attempt(define: Callable[[], Any], name: str | None = None) -> Any:
    """The result of `define`, or `POISON` if it fails while definitions are being recorded.

    With a `name` the result is a computation, and without one it is something that a definition needs.
    """
    if (record := current_record()) is None:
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
