"""Python containers as structs: taking them apart, and building them again."""

import collections
import dataclasses
import difflib
import functools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import NoneType
from typing import Any, TypeVar

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, FieldError
from fedtypes.core.memo import memoize_by_identity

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

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __eq__(self, other: object) -> bool:
        """It equals a struct of any class that has the same fields."""
        if isinstance(other, Mapping):
            return match_fields(other, self._names) == list(self._values)
        return other is not None and fields_of(other) == fields_of(self)

    def __repr__(self) -> str:
        fields = (f"{n}={v!r}" if n else repr(v) for n, v in zip(self._names, self._values))
        return f"Struct({', '.join(fields)})"


def suggestion(word: str, known: Iterable[str]) -> str | None:
    """The hint for a word that may be a misspelling of a known one."""
    spellings, names = {word, re.sub(r"(?<![^_])lr(?![^_])", "learning_rate", word)}, list(known)
    close = [
        (difflib.SequenceMatcher(None, match, spelling).ratio(), match)
        for spelling in spellings
        for match in difflib.get_close_matches(spelling, names, 1)
    ]
    return f"did you mean {max(close)[1]!r}?" if close else None


@memoize_by_identity
def _positions(names: tuple[Name, ...]) -> dict[Name, int]:
    return {name: position for position, name in enumerate(names)}


def field_position(names: Sequence[Name], key: str | int) -> int:
    """The position of the field that has the name or index `key`."""
    if isinstance(key, str):
        if (position := _positions(tuple(names)).get(key)) is not None:
            return position
        known = [name for name in names if name]
        hint = suggestion(key, known) or f"its named fields are {known}"
        raise FieldError(f"the struct has no field {key!r}", hint=hint)
    try:
        return range(len(names))[operator.index(key)]
    except (IndexError, TypeError):
        raise FieldError(f"a struct of {len(names)} fields has no field {key!r}") from None


def fields_of(value: Any) -> Fields | None:
    """The names and values in a struct, or None if `value` is a leaf."""
    kind: Any = type(value)
    if kind is np.ndarray:
        return None
    if kind is Struct:
        return list(zip(value._names, value._values))
    if kind is not dict:
        if (names := declared_names(kind)) is not None:
            return [(name, getattr(value, name)) for name in names]
        if isinstance(value, tuple | list):
            return [(None, item) for item in value]
        if not isinstance(value, Mapping):
            return [] if value is None else None
    for key in value:
        if not isinstance(key, str):
            raise FedtypesTypeError(f"the keys of a struct must be strings, found {list(value)}", Code.FIELD)
    return list(value.items())


@functools.lru_cache(maxsize=1024)
def declared_names(kind: Any) -> Sequence[str] | None:
    """The fields of a named tuple, an attrs class or a dataclass."""
    if attrs.has(kind):
        return None if getattr(kind, "_is_leaf", False) else [field.name for field in attrs.fields(kind)]
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def container_of(value: Any) -> type | None:
    """The class that rebuilds the struct `value`."""
    return None if type(value) is Struct else type(value)


def build(container: Any, names: Sequence[Name], values: Sequence[Any]) -> Any:
    """The inverse of `fields_of`, given the class that `container_of` gives."""
    if container is None:
        return Struct(zip(names, values))
    if container is NoneType:
        return None
    if container is dict:
        return dict(zip(names, values))
    if hasattr(container, "_fields") and issubclass(container, tuple):
        return tuple.__new__(container, values)
    if issubclass(container, tuple | list):
        return container(values)
    if declared_names(container) is not None:
        # Validators and converters expect real values, and these may be tracers or types.
        instance: Any = object.__new__(container)
        for name, value in zip(names, values):
            object.__setattr__(instance, str(name), value)
        return instance
    if issubclass(container, collections.defaultdict):
        return container(None, zip(names, values))
    return container(dict(zip(names, values)))


def child_path(path: str, name: Name, index: int) -> str:
    """The path of a field as messages print it: `model.layers[0]`."""
    return f"{path}[{index}]" if name is None else f"{path}.{name}" if path else name


def join_paths(outer: str, inner: str) -> str:
    """The path `inner`, appended to the path `outer`."""
    return f"{outer}.{inner}" if outer and inner and inner[0] != "[" else outer + inner


def match_fields(value: Any, names: Sequence[Name]) -> list[Any] | None:
    """The fields of `value` in the order of `names`, or None if it is no such struct.

    Dicts bind by key. Other structs bind by position, and the names that they have must agree.
    """
    if isinstance(value, Mapping):
        fits = len(value) == len(names) and all(name in value for name in names)
        return [value[name] for name in names] if fits else None
    fields = fields_of(value)
    if fields is None or len(fields) != len(names):
        return None
    if any(found is not None and found != name for (found, _), name in zip(fields, names)):
        return None
    return [item for _, item in fields]


def describe(value: Any) -> str:
    """A few words on what `value` is, for messages."""
    if value is None:
        return "None"
    is_no_struct = isinstance(value, Mapping) and not all(isinstance(key, str) for key in value)
    kind, fields = type(value).__name__, None if is_no_struct else fields_of(value)
    noun = "an array" if kind == "ndarray" else f"{'an' if kind[0] in 'aeioAEIO' else 'a'} {kind}"
    if fields is None:
        signature = getattr(value, "type_signature", None)
        return noun if signature is None else f"a value of type {signature}"
    return f"{noun} of {[name for name, _ in fields if name] or f'{len(fields)} items'}"


def _type_as_struct(tree: Any) -> Any:
    """A struct type as a struct of types. Anything else stays as it is."""
    return tree._as_struct() if hasattr(type(tree), "_as_struct") else tree


def tree_map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Applies `function` to the corresponding leaves of structs, and gives a struct like the first.

    A struct type counts as a struct of types, so this also builds a value from its type.
    """
    return _map_at(function, "", tree, others)


def _map_at(function: Callable[..., Any], path: str, first: Any, rest: Sequence[Any]) -> Any:
    # Not a closure: one that calls itself is a cycle, and would keep arrays alive until the next collection.
    first = _type_as_struct(first)
    fields = fields_of(first)
    if fields is None:
        return function(first, *rest)
    names = [name for name, _ in fields]
    columns = []
    for other in map(_type_as_struct, rest):
        matched = match_fields(other, names)
        if matched is None:
            where = f" at {path}" if path else ""
            raise FedtypesTypeError(f"the structs differ{where}: {describe(first)} and {describe(other)}")
        columns.append(matched)
    mapped = [
        _map_at(function, child_path(path, name, i), item, [column[i] for column in columns])
        for i, (name, item) in enumerate(fields)
    ]
    return build(container_of(first), names, mapped)


def tree_leaves(tree: Any) -> list[Any]:
    """The leaves of a struct or of a struct type, in order."""
    fields = fields_of(_type_as_struct(tree))
    return [tree] if fields is None else [leaf for _, item in fields for leaf in tree_leaves(item)]


def tree_like(tree: Any, leaves: Iterable[Any]) -> Any:
    """A struct like `tree` that holds `leaves`."""
    remaining = iter(leaves)
    return tree_map(lambda _: next(remaining), tree)


def pack_sequence_as(structure: Any, flat_sequence: Iterable[Any]) -> Any:
    """The inverse of `tree_leaves`: a struct like `structure`, or of that type, with the given leaves."""
    leaves, count = list(flat_sequence), len(tree_leaves(structure))
    if len(leaves) != count:
        raise FedtypesValueError(f"the struct has {count} leaves, but {len(leaves)} were given")
    return tree_like(structure, leaves)


def update_struct(structure: T, /, **changes: Any) -> T:
    """A copy of `structure`, of the same class, in which the named fields are replaced."""
    fields = fields_of(structure)
    if fields is None:
        is_placed = hasattr(getattr(structure, "type_signature", None), "placement")
        hint = "update it in a function that `federated_map` applies" if is_placed else None
        raise FedtypesTypeError(f"`update_struct` needs a struct, found {describe(structure)}", hint=hint)
    names, values = [name for name, _ in fields], [value for _, value in fields]
    for name, value in changes.items():
        values[field_position(names, name)] = value
    updated: T = build(container_of(structure), names, values)
    return updated
