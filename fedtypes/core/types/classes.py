"""The five kinds of type. `==` is equivalence: it ignores the Python class of a struct."""

from __future__ import annotations

import collections
import enum
import itertools
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Final

import attrs
import numpy as np

from fedtypes.core.containers import Name, build, field_position, fields_of
from fedtypes.core.errors import Code, FedtypesTypeError

STRING = np.dtype(np.str_)
DTYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    "str": STRING,
    **{f"{kind}{n}": np.dtype(f"{kind}{n}") for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": np.dtype(f"float{n}") for n in (16, 32, 64)},
}
_CANONICAL = {dtype: dtype for dtype in DTYPES.values()}
_PYTHON_DTYPES = {int: DTYPES["int32"], float: DTYPES["float32"]}

MAX_DEPTH = 64  # Of types inside types. Every walk over a type may therefore recurse.
MAX_PARTS = 1_000_000  # Of types inside one type, each counted as often as it appears.
MAX_RANK = 64  # As in NumPy.
PLAIN_NAME = r"[\w/:]+(?:\.[\w/:]+)*"  # A name that prints without quotes.


class Placement(enum.Enum):
    """Where a federated value lives."""

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __str__(self) -> str:
        return self.name

    __repr__ = __str__


SERVER: Final = Placement.SERVER
"""The placement of a value at the server."""
CLIENTS: Final = Placement.CLIENTS
"""The placement of a value at each client."""


def invalid(message: str, hint: str | None = None) -> FedtypesTypeError:
    return FedtypesTypeError(message, Code.INVALID_TYPE, hint=hint)


def beyond_limit(message: str) -> FedtypesTypeError:
    return FedtypesTypeError(message, Code.LIMIT)


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise beyond_limit(f"types nest at most {MAX_DEPTH} deep")


def to_dtype(spec: Any) -> np.dtype[Any]:
    """One of the supported dtypes. Strings of every length are one dtype."""
    try:
        dtype = np.dtype(object if spec is None else spec)
    except (TypeError, ValueError, SyntaxError):
        raise invalid(f"{spec!r} is not a dtype") from None
    if dtype.kind in "UST":
        return STRING
    if (known := _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))) is None:
        raise invalid(f"the dtype {dtype} is not supported", f"use one of {', '.join(DTYPES)}")
    return known


def _to_shape(spec: Any) -> tuple[int | None, ...] | None:
    if spec is None:
        return None
    try:
        sizes = itertools.islice(spec, MAX_RANK + 1)
        shape = tuple(None if size is None else operator.index(size) for size in sizes)
    except TypeError:
        raise invalid(f"{spec!r} is not a shape", "give a list of sizes, as in [None, 784]") from None
    if len(shape) > MAX_RANK or any(size is not None and abs(size) >= 2**63 for size in shape):
        raise beyond_limit(f"a tensor has at most {MAX_RANK} axes, each of a size below 2**63")
    if any(size is not None and size < 0 for size in shape):
        raise invalid(f"the shape {list(shape)} has a negative size", "write None for an unknown size")
    return shape


class Operations:
    """Functions that the methods of types call. `__init__` sets them, since importing them would cycle."""

    to_type: ClassVar[Callable[[Any], Type]]
    differences: ClassVar[Callable[[Type, Type], Iterator[Any]]]
    check_assignable: ClassVar[Callable[[Type, Type, str], None]]
    check_equivalent: ClassVar[Callable[[Type, Type, str], None]]
    folded: ClassVar[Callable[[Type], str]]


def _to_type(spec: Any) -> Type:
    return spec if isinstance(spec, Type) else Operations.to_type(spec)


@attrs.frozen(repr=False, eq=False)
class Type:
    """The type of a value or of a computation."""

    _extent: tuple[int, int] = attrs.field(init=False, eq=False)  # Its depth and its number of parts.
    _is_leaf: ClassVar[bool] = True  # Although types are attrs classes, they are not structs.

    def __attrs_post_init__(self) -> None:
        depth, parts = 0, 1
        for child in children(self):
            depth, parts = max(depth, child._extent[0] + 1), parts + child._extent[1]
        check_depth(depth)
        if parts > MAX_PARTS:
            raise beyond_limit(f"a type has at most {MAX_PARTS:,} parts")
        object.__setattr__(self, "_extent", (depth, parts))

    def is_assignable_from(self, source_type: Any) -> bool:
        """Whether a value of `source_type` may be used where this type is expected."""
        return next(Operations.differences(self, _to_type(source_type)), None) is None

    def is_equivalent_to(self, other: Any) -> bool:
        """Whether each of the two types is assignable from the other."""
        return self == _to_type(other)

    def is_identical_to(self, other: Any) -> bool:
        """Whether the types are equivalent, and their structs are of the same Python classes."""
        return identity(self) == identity(_to_type(other))

    def check_assignable_from(self, source_type: Any) -> None:
        """Raises, showing each difference, unless this type is assignable from `source_type`."""
        Operations.check_assignable(self, _to_type(source_type), "the type is not assignable")

    def check_equivalent_to(self, other: Any) -> None:
        """Raises, showing each difference, unless the types are equivalent."""
        Operations.check_equivalent(self, _to_type(other), "the types are not equivalent")

    def check_identical_to(self, other: Any) -> None:
        """Raises unless the types are identical."""
        self.check_equivalent_to(other)
        if not self.is_identical_to(other):
            raise FedtypesTypeError(f"the types are both {self}, but their structs are of different classes")

    def formatted_representation(self) -> str:
        """Its text, folded to lines of 120 columns. `parse_type` reads that too."""
        return Operations.folded(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    if TYPE_CHECKING:  # A type's kind is known only at run time, so checkers allow what any kind has.

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, key: str | int | slice) -> Any: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __len__(self) -> int: ...
        def __contains__(self, name: str) -> bool: ...


@attrs.frozen(repr=False, init=False)
class TensorType(Type):
    """An array. A size of None is unknown, and so is the rank if the shape is None."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        if isinstance(dtype, Type):
            raise invalid(f"{dtype} is a type, and not a dtype", "give its `dtype`")
        python = _PYTHON_DTYPES.get(dtype) if isinstance(dtype, type) else None
        self.__attrs_init__(to_dtype(dtype) if python is None else python, _to_shape(shape))

    def __str__(self) -> str:
        name = "str" if self.dtype == STRING else self.dtype.name
        if self.shape is None:
            return f"{name}[...]"
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{name}[{sizes}]" if sizes else name


def _field_specs(elements: Any) -> Iterable[Any]:
    """The items of a list, or the fields of a struct that has names of its own."""
    if isinstance(elements, Mapping | StructType):
        return elements.items()
    if (fields := fields_of(elements)) and fields[0][0] is not None:
        return fields
    if not isinstance(elements, Iterable) or isinstance(elements, str):
        raise invalid(f"a struct type takes a list of fields, found {elements!r}")
    return elements


def quoted_name(name: str) -> str:
    """A field's name as it prints: in quotes if it would not read back without them."""
    return name if re.fullmatch(PLAIN_NAME, name) else json.dumps(name)


def _to_field(spec: Any) -> tuple[Name, Type]:
    is_pair = isinstance(spec, tuple | list) and len(spec) == 2 and isinstance(spec[0], str | None)
    name, member = spec if is_pair else (None, spec)
    if name == "":
        raise invalid("the name of a field must not be empty")
    return name, _to_type(member)


@attrs.frozen(repr=False, init=False)
class StructType(Type):
    """Fields in order, given as types or as `(name or None, type)` pairs.

    It is read like its values: by attribute, name, index or unpacking. They have the class `container`.
    """

    _names: tuple[Name, ...]
    _types: tuple[Type, ...]
    _container: type | None = attrs.field(eq=False)

    def __init__(self, elements: Iterable[Any], container: type | None = None) -> None:
        if not isinstance(container, type | None):
            raise invalid(f"the container of a struct must be a class, found {container!r}")
        fields = [_to_field(spec) for spec in _field_specs(elements)]
        names, types = tuple(name for name, _ in fields), tuple(type_ for _, type_ in fields)
        named = [name for name in names if name is not None]
        if len(set(named)) != len(named):
            repeated = next(name for name, count in collections.Counter(named).items() if count > 1)
            raise invalid(f"a struct has two fields named {repeated!r}")
        self.__attrs_init__(names, types, container)

    @property
    def python_container(self) -> type | None:
        """The class of its values, if it names one."""
        return self._container

    def items(self) -> list[tuple[Name, Type]]:
        """The `(name or None, type)` pairs."""
        return list(zip(self._names, self._types))

    def _as_struct(self) -> Any:
        return build(self._container, self._names, self._types)

    def __getitem__(self, key: str | int | slice) -> Any:
        if isinstance(key, slice):
            return StructType(self.items()[key])
        return self._types[field_position(self._names, key)]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]

    def __iter__(self) -> Iterator[Type]:
        return iter(self._types)

    def __len__(self) -> int:
        return len(self._types)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __str__(self) -> str:
        return "<" + ",".join(f"{quoted_name(n)}={t}" if n else str(t) for n, t in self.items()) + ">"


@attrs.frozen(repr=False, init=False)
class SequenceType(Type):
    """Any number of elements, each a tensor or a struct of tensors."""

    element: Type

    def __init__(self, element: Any) -> None:
        element = _to_type(element)
        if contains(element, SequenceType | FederatedType | FunctionType):
            raise invalid(f"the elements of a sequence must be tensors or structs of them, found {element}")
        self.__attrs_init__(element)

    def __str__(self) -> str:
        return f"{self.element}*"


@attrs.frozen(repr=False, init=False)
class FunctionType(Type):
    """A computation. Its parameter is None if it takes none."""

    parameter: Type | Any  # Or None, for which checkers would demand a test before each use.
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        self.__attrs_init__(None if parameter is None else _to_type(parameter), _to_type(result))

    def __str__(self) -> str:
        return f"({'' if self.parameter is None else self.parameter} -> {self.result})"


@attrs.frozen(repr=False, init=False)
class FederatedType(Type):
    """A value at the server, or one at each client. `all_equal` says that they all hold the same."""

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool | None = None) -> None:
        member = _to_type(member)
        if not isinstance(placement, Placement):
            raise invalid(f"{placement!r} is not a placement", "use ft.SERVER or ft.CLIENTS")
        if contains(member, FederatedType | FunctionType):
            raise invalid(f"a placed value cannot hold placed values or functions, found {member}")
        if placement is SERVER and all_equal is False:
            raise invalid("there is one server, so a value at SERVER is always all_equal")
        self.__attrs_init__(member, placement, placement is SERVER or bool(all_equal))

    def __str__(self) -> str:
        member = str(self.member) if self.all_equal else "{" + str(self.member) + "}"
        return f"{member}@{self.placement}"


def children(type_: Type) -> tuple[Type, ...]:
    """The types directly inside `type_`."""
    match type_:
        case StructType():
            return type_._types
        case SequenceType(element):
            return (element,)
        case FederatedType(member):
            return (member,)
        case FunctionType(parameter, result):
            return (result,) if parameter is None else (parameter, result)
    return ()


def contains(type_: Type, kind: Any) -> bool:
    """Whether `type_`, or any type inside it, is an instance of `kind`."""
    return isinstance(type_, kind) or any(contains(child, kind) for child in children(type_))


def identity(type_: Type) -> tuple[Any, ...]:
    """A key that is equal for identical types only."""
    return type_, *_containers(type_)


def _containers(type_: Type) -> Iterator[type | None]:
    if isinstance(type_, StructType):
        yield type_._container
    for child in children(type_):
        yield from _containers(child)
