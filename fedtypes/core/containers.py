"""Python containers as structs: taking them apart, and building them again."""

import collections
import dataclasses
import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, TypeVar

import attrs

from fedtypes.core.errors import FedtypesTypeError, FieldError

T = TypeVar("T")
Name = str | None
Fields = list[tuple[Name, Any]]


class Struct:
    """The value of a struct type that names no class. Read it by attribute, name, index or unpacking."""

    __slots__ = ("_names", "_values")

    def __init__(self, fields: Iterable[tuple[Name, Any]]) -> None:
        pairs = list(fields)
        self._names = tuple(name for name, _ in pairs)
        self._values = tuple(value for _, value in pairs)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return Struct(zip(self._names[key], self._values[key]))
        return self._values[field_position(self._names, key)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in self.__slots__:
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Struct) and (self._names, self._values) == (other._names, other._values)

    def __repr__(self) -> str:
        fields = (f"{n}={v!r}" if n else repr(v) for n, v in zip(self._names, self._values))
        return f"Struct({', '.join(fields)})"


def field_position(names: Sequence[Name], key: str | int) -> int:
    """The position of the field that has the name or index `key`."""
    if isinstance(key, str):
        if key in names:
            return names.index(key)
        known = [name for name in names if name]
        close = difflib.get_close_matches(key, known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"its named fields are {known}"
        raise FieldError(f"the struct has no field {key!r}", hint=hint)
    try:
        return range(len(names))[key]
    except (IndexError, TypeError):
        raise FieldError(f"a struct of {len(names)} fields has no field {key!r}") from None


def fields_of(value: Any) -> Fields | None:
    """The names and values in a struct, or None if `value` is a leaf."""
    kind = type(value)
    if isinstance(value, tuple | list):
        names = getattr(kind, "_fields", None)
        return list(zip(names, value)) if names else [(None, item) for item in value]
    if isinstance(value, Mapping) and not attrs.has(kind):
        if not all(isinstance(key, str) for key in value):
            raise FedtypesTypeError(f"the keys of a struct must be strings, found {list(value)}")
        return list(value.items())
    if kind is Struct:
        return list(zip(value._names, value._values))
    if value is None:
        return []
    if attrs.has(kind) and not getattr(kind, "_is_leaf", False):
        return [(field.name, getattr(value, field.name)) for field in attrs.fields(kind)]
    if dataclasses.is_dataclass(kind):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(kind)]
    return None


def container_of(value: Any) -> type | None:
    """The class that rebuilds the struct `value`."""
    return None if type(value) is Struct else type(value)


def build(container: type | None, names: Sequence[Name], values: Sequence[Any]) -> Any:
    """The inverse of `fields_of`."""
    if container is None:
        return Struct(zip(names, values))
    if container is NoneType:
        return None
    if issubclass(container, tuple | list):
        return container(*values) if hasattr(container, "_fields") else container(values)
    if attrs.has(container) or dataclasses.is_dataclass(container):
        # Validators and converters expect real values, and these may be tracers or types.
        instance: Any = object.__new__(container)
        for name, value in zip(names, values):
            object.__setattr__(instance, str(name), value)
        return instance
    if issubclass(container, collections.defaultdict):
        return container(None, zip(names, values))
    return container(dict(zip(names, values)))


def child_path(path: str, name: Name, index: int) -> str:
    """How messages spell the way to a field: `model.layers[0]`."""
    return f"{path}[{index}]" if name is None else f"{path}.{name}" if path else name


def match_fields(value: Any, names: Sequence[Name]) -> list[Any] | None:
    """The fields of `value` in the order of `names`, or None if it is no such struct.

    Dicts bind by key. Other structs bind by position, and the names that they have must agree.
    """
    fields = fields_of(value)
    if fields is None or len(fields) != len(names):
        return None
    if isinstance(value, Mapping):
        return [value[name] for name in names] if all(name in value for name in names) else None
    if any(found is not None and found != name for (found, _), name in zip(fields, names)):
        return None
    return [item for _, item in fields]


def describe(value: Any) -> str:
    """A few words on what `value` is, for messages."""
    fields = fields_of(value)
    if value is None or fields is None:
        return "None" if value is None else f"a {type(value).__name__}"
    names = [name for name, _ in fields if name]
    return f"a {type(value).__name__} of {names if names else f'{len(fields)} items'}"


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the corresponding leaves of structs, and gives a struct like the first."""

    def visit(path: str, first: Any, rest: Sequence[Any]) -> Any:
        fields = fields_of(first)
        if fields is None:
            return function(first, *rest)
        names = [name for name, _ in fields]
        columns = []
        for other in rest:
            matched = match_fields(other, names)
            if matched is None:
                where = f" at {path}" if path else ""
                raise FedtypesTypeError(f"the structs differ{where}: {describe(first)} and {describe(other)}")
            columns.append(matched)
        mapped = [
            visit(child_path(path, name, i), item, [column[i] for column in columns])
            for i, (name, item) in enumerate(fields)
        ]
        return build(container_of(first), names, mapped)

    return visit("", tree, others)


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves of a struct, in order."""
    fields = fields_of(tree)
    return [tree] if fields is None else [leaf for _, item in fields for leaf in tree_leaves(item)]


def tree_like(tree: Any, leaves: Iterable[Any]) -> Any:
    """A struct like `tree` that holds `leaves`."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)


def update_struct(struct: T, /, **changes: Any) -> T:
    """A copy of `struct`, of the same class, in which the named fields are replaced."""
    fields = fields_of(struct)
    if fields is None:
        raise FedtypesTypeError(f"update_struct needs a struct, found {describe(struct)}")
    names, values = [name for name, _ in fields], [value for _, value in fields]
    for name, value in changes.items():
        values[field_position(names, name)] = value
    updated: T = build(container_of(struct), names, values)
    return updated
