"""Assignability, found by walking two types together so that a mismatch has a path."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import Name, child_path
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.types.classes import (
    CLIENTS,
    SERVER,
    FederatedType,
    FunctionType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    contains,
)
from fedtypes.core.types.folding import WIDTH, folded

_DIFFERENCES_SHOWN = 10
_LINES_SHOWN = 16
_UNZIPPED = "a struct of placed values"


@attrs.frozen
class Difference:
    """A place where two types disagree."""

    path: str
    expected: Type
    found: Type

    def __str__(self) -> str:
        where = f"{self.path}: " if self.path else ""
        return f"{where}expected {abridged(self.expected)}, found {abridged(self.found)}"


def abridged(type_: object) -> str:
    """A type's text, folded if it is long, and without its middle if it is too long to read."""
    text = str(type_)
    if len(text) <= WIDTH or not isinstance(type_, Type):
        return text if len(text) <= 400 else f"{text[:260]} ... {text[-120:]}"
    lines = folded(type_).splitlines()
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN - 4 : -3] = ["  ..."]
    return "\n".join(lines)


def shape_fits(expected: Sequence[int | None] | None, found: Sequence[int | None] | None) -> bool:
    """Whether every array of the shape `found` has the shape `expected`."""
    if expected is None or found is None:
        return expected is None
    return len(expected) == len(found) and all(a is None or a == b for a, b in zip(expected, found))


def differences(expected: Type, found: Type, path: str = "") -> Iterator[Difference]:
    """Each reason why a `found` cannot be used where an `expected` is."""
    match expected, found:
        case _ if expected is found:
            pass
        case TensorType(), TensorType() if expected.dtype == found.dtype:
            if not shape_fits(expected.shape, found.shape):
                yield Difference(path, expected, found)
        case StructType(), StructType() if _names_fit(expected, found):
            for index, ((name, wanted), given) in enumerate(zip(expected.items(), found)):
                yield from differences(wanted, given, child_path(path, name, index))
        case SequenceType(), SequenceType():
            yield from differences(expected.element, found.element, path)
        case FederatedType(), FederatedType() if (
            expected.placement is found.placement and found.all_equal >= expected.all_equal
        ):
            yield from differences(expected.member, found.member, path)
        case FunctionType(), FunctionType() if (expected.parameter is None) == (found.parameter is None):
            if expected.parameter is not None and found.parameter is not None:
                yield from differences(found.parameter, expected.parameter, child_path(path, "parameter", 0))
            yield from differences(expected.result, found.result, child_path(path, "result", 0))
        case _:
            yield Difference(path, expected, found)


def _names_fit(expected: StructType, found: StructType) -> bool:
    return len(expected) == len(found) and all(b in (None, a) for a, b in zip(expected._names, found._names))


def _placement(type_: Type) -> object:
    if isinstance(type_, StructType) and contains(type_, FederatedType):
        return _UNZIPPED
    return type_.placement if isinstance(type_, FederatedType) else None


_ZIP_HINT = "this is a struct of placed values: make it one with `federated_zip`"
_PLACEMENT_HINTS: dict[tuple[object, object], str] = {
    (CLIENTS, SERVER): "this value is at SERVER: send it with `federated_broadcast`",
    (SERVER, CLIENTS): "this value is at CLIENTS: aggregate it, with `federated_mean` for example",
    (SERVER, None): "this value has no placement: give it one with `federated_value(x, ft.SERVER)`",
    (CLIENTS, None): "this value has no placement: give it one with `federated_value(x, ft.CLIENTS)`",
    (SERVER, _UNZIPPED): _ZIP_HINT,
    (CLIENTS, _UNZIPPED): _ZIP_HINT,
    (None, SERVER): "this value is placed: apply the function with `federated_map`",
    (None, CLIENTS): "this value is placed: apply the function with `federated_map`",
}


def field_hint(expected: Sequence[Name], found: Sequence[Name]) -> str | None:
    """How the names of two structs differ."""
    wanted, given = set(expected), set(found)
    missing = [name for name in expected if name and name not in given]
    extra = [name for name in found if name and name not in wanted]
    if len(expected) != len(found) and not (any(expected) and any(found)):
        return f"it has {len(found)} fields, and needs {len(expected)}"
    if list(found) in (list(expected), [None] * len(expected)):
        return None
    if not missing and not extra:
        return "the fields are in another order: only dicts bind by name, as arguments or under `returns=`"
    faults = {"lacks": missing, "should not have": extra}
    return "it " + " and ".join(f"{verb} {names}" for verb, names in faults.items() if names)


def cast_hint(found: np.dtype[Any], expected: np.dtype[Any]) -> str | None:
    are_numbers = found.kind in "biuf" and expected.kind in "biuf"
    return f"convert it with `x.astype(np.{expected.name})`" if are_numbers else None


def _hint(expected: Type, found: Type) -> str | None:
    match expected, found:
        case TensorType(), TensorType() if expected.dtype != found.dtype:
            return cast_hint(found.dtype, expected.dtype)
        case TensorType(), TensorType() if shape_fits(found.shape, expected.shape):
            return "a size that is unknown may not be the declared one: declare it as None"
        case StructType(), StructType():
            return field_hint(expected._names, found._names)
        case FederatedType(), FederatedType():
            return "the clients' values may differ, and only a broadcast one is known to be the same at all"
        case _, SequenceType():
            return "this is a whole sequence: fold it with `sequence_reduce`, or declare a `SequenceType`"
    return None


def listed(lines: Sequence[object]) -> list[str]:
    """The first few of these, and how many more there are."""
    hidden = len(lines) - _DIFFERENCES_SHOWN
    return [*map(str, lines[:_DIFFERENCES_SHOWN]), *([f"and {hidden} more"] if hidden > 0 else [])]


def mismatch(message: str, found: Sequence[Difference], notes: Sequence[str] = ()) -> FedtypesTypeError:
    """The error that lists the differences, with a hint for the first."""
    first, details = found[0], [*listed(found), *notes]
    if hint := _PLACEMENT_HINTS.get((_placement(first.expected), _placement(first.found))):
        return FedtypesTypeError(message, Code.PLACEMENT, hint=hint, details=details)
    return FedtypesTypeError(message, hint=_hint(first.expected, first.found), details=details)


def check_assignable(expected: Type, found: Type, message: str, notes: Sequence[str] = ()) -> None:
    if problems := list(differences(expected, found)):
        raise mismatch(message, problems, notes)


def check_equivalent(expected: Type, found: Type, message: str) -> None:
    check_assignable(expected, found, message)
    if reverse := [Difference(d.path, d.found, d.expected) for d in differences(found, expected)]:
        raise mismatch(message, reverse)
