"""Types in a file: their text, and the names of their structs' classes."""

import collections
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType, NoneType
from typing import Any

import attrs

from fedtypes.core.containers import Name, declared_names
from fedtypes.core.saving.validation import expect, invalid
from fedtypes.core.types import FederatedType, FunctionType, SequenceType, StructType, Type, parse_type
from fedtypes.core.types.classes import children

_BUILT_IN: dict[str, type | None] = {
    "struct": None,
    "none": NoneType,
    "tuple": tuple,
    "list": list,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": collections.defaultdict,
    "dict": dict,
}
# Files name a class by its module. This leads from each module whose classes have moved to their present one.
FORMER_PATHS = {
    "fedtypes.algorithms.templates.composition": "fedtypes.algorithms.rounds.composition",
    "fedtypes.algorithms.templates.parts": "fedtypes.algorithms.rounds.parts",
    "fedtypes.algorithms.templates.process": "fedtypes.algorithms.rounds.process",
}


def write_type(type_: Type) -> dict[str, Any]:
    return {"text": str(type_), "containers": list(map(_write_container, _structs(type_)))}


def read_type(saved: Any) -> Type:
    type_, containers = parse_type(saved["text"]), expect(saved["containers"], list)
    if len(containers) != sum(1 for _ in _structs(type_)):
        raise invalid("a type does not have one class for each of its structs")
    return _with_containers(type_, iter(containers))


def _structs(type_: Type) -> Iterator[StructType]:
    """The structs in a type, each after those inside it."""
    for child in children(type_):
        yield from _structs(child)
    if isinstance(type_, StructType):
        yield type_


def _with_containers(type_: Type, saved: Iterator[Any]) -> Type:
    inner = [_with_containers(child, saved) for child in children(type_)]
    match type_:
        case StructType():
            return StructType(zip(type_._names, inner), _read_container(next(saved), type_._names))
        case SequenceType():
            return SequenceType(*inner)
        case FederatedType():
            return attrs.evolve(type_, member=inner[0])
        case FunctionType():
            return FunctionType(None if type_.parameter is None else inner[0], inner[-1])
    return type_


def _write_container(struct: StructType) -> Any:
    container = struct._container
    if container is None:
        return "struct"
    if declared_names(container) is not None:
        kind = "namedtuple" if issubclass(container, tuple) else "class"
        return [kind, container.__module__, container.__qualname__]
    if not issubclass(container, dict) and issubclass(container, Mapping):
        return "dict"
    return next((name for name, base in _BUILT_IN.items() if base and issubclass(container, base)), "struct")


def _read_container(saved: Any, names: Sequence[Name]) -> type | None:
    if isinstance(saved, list):
        kind, module, name = (expect(part, str) for part in saved)
        found = find_class(module, name)
        if isinstance(found, type) and (own := declared_names(found)) is not None and tuple(own) == names:
            return found
        return _named_tuple(name.rpartition(".")[2], tuple(names)) if kind == "namedtuple" else None
    if expect(saved, str) not in _BUILT_IN:
        raise invalid(f"{saved[:40]!r} is no kind of struct")
    container = _BUILT_IN[saved]
    if (container is NoneType and names) or (container and issubclass(container, dict) and None in names):
        raise invalid(f"a {saved} cannot have the fields {list(names)}")
    return container


def find_class(module: str, name: str) -> Any:
    """What a file means by this name, wherever it is now, or None."""
    found = _imported(module, name)
    return find_class(FORMER_PATHS[module], name) if found is None and module in FORMER_PATHS else found


def _imported(module: str, name: str) -> Any:
    """What has this name in a module that is imported already. It runs no code, not even a `__getattr__`."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if issubclass(type(found), type | ModuleType) else None
    return found


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[Any, ...]) -> type | None:
    """A substitute for a named tuple whose class has not been imported."""
    try:
        return collections.namedtuple(name, fields)
    except ValueError:  # They are not identifiers.
        return None
