"""Types from Python's annotations. What an annotation leaves open is `UNKNOWN` in its type."""

import collections.abc
import sys
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Final, ForwardRef, NewType, Required, TypeVar, get_args, get_origin

import attrs
from typing_extensions import Format, ReadOnly, get_annotations, is_typeddict

from fedtypes.core.containers import declared_names
from fedtypes.core.errors import FedtypesError
from fedtypes.core.types.classes import (
    DTYPES,
    FederatedType,
    FunctionType,
    Operations,
    SequenceType,
    StructType,
    TensorType,
    Type,
    contains,
    invalid,
)
from fedtypes.core.types.leaves import leaf_types, replace_leaves
from fedtypes.core.types.relations import Difference, differences

FULL_TYPE_HINT = 'give each array a dtype and a shape, as in `Annotated[ft.Array, "float32[?,10]"]`'
_SCALARS = frozenset(dtype.type for dtype in DTYPES.values())
_QUALIFIERS = (Final, ReadOnly, Required)  # These say nothing of a field's type.


@attrs.frozen(repr=False)
class Unknown(Type):
    """Stands for any type."""

    def __str__(self) -> str:
        return "Any"


UNKNOWN = Unknown()


def annotations_of(owner: Any) -> dict[str, Any]:
    """Its own annotations. Python 3.14 evaluates them only now, and a name may still be undefined."""
    return get_annotations(owner, format=Format.FORWARDREF)


def is_full(type_: Type) -> bool:
    return not contains(type_, Unknown)


def is_annotation(spec: Any) -> bool:
    """Whether `spec` is a class, or one of `typing`'s forms."""
    return isinstance(spec, type | NewType) or get_origin(spec) is not None or _is_alias(spec)


def _is_alias(spec: Any) -> bool:
    """Whether it comes from a `type` statement, or from that statement's backport."""
    return type(spec).__name__ == "TypeAliasType"


def disagreements(annotated: Type, found: Type, path: str = "") -> Iterator[Difference]:
    """Where `found` is not what an annotation says, in the parts that the annotation does not leave open."""
    for difference in differences(annotated, found, path):
        if difference.expected is UNKNOWN:
            continue
        if (rearranged := _in_expected_form(difference.found, difference.expected)) is None:
            yield difference
        else:
            yield from disagreements(difference.expected, rearranged, difference.path)


def _in_expected_form(found: Type, expected: Type) -> Type | None:
    """A struct that differs from `expected` in its form alone, in that form.

    Placed fields are zipped, a dict has no order, and a named tuple is a tuple.
    """
    if not isinstance(found, StructType):
        return None
    if isinstance(expected, FederatedType):
        if {getattr(leaf, "placement", None) for leaf in leaf_types(found)} != {expected.placement}:
            return None
        return FederatedType(replace_leaves(lambda placed: placed.member, found), expected.placement)
    if not isinstance(expected, StructType) or len(found) != len(expected):
        return None
    if expected._container is dict and set(found._names) == set(expected._names):
        return StructType([(name, found[str(name)]) for name in expected._names])
    return StructType(list(found)) if expected._container is tuple else None


class Reader:
    """Reads annotations. The classes that fedtypes has for them give their types by `_annotated_type`.

    Attributes:
        is_marked: Whether it has met such a class, or a type as metadata. Other annotations may be
            meant for other tools.
        failures: What could not be evaluated, and so was taken for `UNKNOWN`.
    """

    def __init__(self, local_names: Mapping[str, Any] | None = None, *, defines: bool = True) -> None:
        """Where annotations do not define a type, Python's `float`, `int` and `Sequence` are left open.

        They may then describe any float, any integer, and a list of arrays. `local_names` serve the
        classes that are defined inside a function.
        """
        self._local_names, self._defines = dict(local_names or {}), defines
        self._open: list[Any] = []  # The classes and aliases that are being read, since one may hold itself.
        self.is_marked = False
        self.failures: list[str] = []

    def read(self, annotation: Any, names: dict[str, Any]) -> Type:
        """`names` are those that can be seen where the annotation is written."""
        try:
            return self._read(annotation, names, {})
        except Exception as error:
            if self.is_marked:
                raise
            self.failures.append(f"`{annotation}`: {error}")
            return UNKNOWN

    def _read(self, annotation: Any, names: dict[str, Any], bound: Mapping[Any, Type]) -> Type:
        """`bound` has the types of the type variables of the generic class or alias around it."""
        if isinstance(annotation, Type):
            return annotation
        if isinstance(annotation, TypeVar):
            return bound.get(annotation, UNKNOWN)
        if isinstance(annotation, NewType):
            return self._read(annotation.__supertype__, names, bound)
        if isinstance(annotation, str | ForwardRef):
            return self._read(self._evaluated(annotation, names), names, bound)
        origin, args = get_origin(annotation) or annotation, get_args(annotation)
        if origin is Annotated and args:
            return self._with_metadata(args[0], self._read(args[0], names, bound), args[1:])
        if any(origin is qualifier for qualifier in _QUALIFIERS) and args:
            return self._read(args[0], names, bound)
        if not (isinstance(origin, type) or _is_alias(origin)) or origin in self._open:
            return UNKNOWN
        if origin is tuple and (annotation is tuple or ... in args):
            return UNKNOWN
        return self._applied(origin, [self._read(arg, names, bound) for arg in args])

    def _evaluated(self, text: str | ForwardRef, names: dict[str, Any]) -> Any:
        def holder() -> None: ...

        holder.__annotations__ = {"it": text}
        try:
            return typing.get_type_hints(holder, names, {}, include_extras=True)["it"]
        except Exception as error:
            self.failures.append(f"`{getattr(text, '__forward_arg__', text)}`: {error}")
            return Any

    def _with_metadata(self, base: Any, base_type: Type, metadata: Sequence[Any]) -> Type:
        """The first type in the metadata. Text that is none is a mistake only beside a class of fedtypes."""
        is_ours, errors = hasattr(base, "_annotated_type"), []
        for item in (item for item in metadata if isinstance(item, Type | str)):
            try:
                found = Operations.to_type(item)
            except FedtypesError as error:
                errors.append(error)
                continue
            self.is_marked |= is_ours or isinstance(item, Type)
            if is_ours and list(disagreements(base_type, found)):
                raise invalid(f"the metadata {found} does not fit the annotation {base_type}")
            return found
        if errors and is_ours and base_type is UNKNOWN:
            raise errors[0]
        return base_type

    def _applied(self, origin: Any, args: list[Type]) -> Type:
        """The type of a class or an alias, with the types of the arguments in its brackets."""
        if hasattr(origin, "_annotated_type"):
            # Programs wrote a bare `ft.Dataset` before annotations had a meaning, and must work as they did.
            self.is_marked |= bool(args) or origin.__name__ != "Dataset"
            own: Type = origin._annotated_type(args[0] if args else UNKNOWN)
            return own
        if origin in _SCALARS or origin in (bool, str) or (origin in (int, float) and self._defines):
            return TensorType(origin)
        if origin is tuple:
            return StructType(args, tuple)
        if origin in (collections.abc.Sequence, collections.abc.Iterable) and args and self._defines:
            holds_tensors = not contains(args[0], SequenceType | FederatedType | FunctionType)
            return SequenceType(args[0]) if holds_tensors else UNKNOWN
        if not (_is_alias(origin) or is_typeddict(origin) or declared_names(origin) is not None):
            return UNKNOWN
        bound = dict(zip(getattr(origin, "__parameters__", ()), args))
        self._open.append(origin)
        try:
            if _is_alias(origin):
                return self._read(origin.__value__, self._names_at(origin), bound)
            return self._struct(origin, bound)
        finally:
            self._open.pop()

    def _struct(self, cls: type, bound: Mapping[Any, Type]) -> Type:
        if getattr(cls, "__optional_keys__", None):
            return UNKNOWN
        fields, container = (annotations_of(cls), dict) if is_typeddict(cls) else (declared_names(cls), cls)
        return StructType([(name, self._field(cls, name, bound)) for name in fields or ()], container)

    def _field(self, cls: type, name: str, bound: Mapping[Any, Type]) -> Type:
        for owner in cls.__mro__:
            if name in (own := annotations_of(owner)):
                return self._read(own[name], self._names_at(owner), bound)
        return UNKNOWN

    def _names_at(self, defined: Any) -> dict[str, Any]:
        """The names that the annotations of a class or an alias can see."""
        return {
            **getattr(sys.modules.get(defined.__module__), "__dict__", {}),
            **(self._local_names if "." in getattr(defined, "__qualname__", "") else {}),
            **{variable.__name__: variable for variable in getattr(defined, "__type_params__", ())},
        }


def annotation_type(annotation: Any) -> Type | None:
    """The type that an annotation gives in full, or None if it gives no part of one."""
    reader = Reader()
    found = reader.read(annotation, {})
    if is_full(found):
        return found
    if reader.failures:
        raise invalid(f"cannot evaluate the annotation {reader.failures[0]}")
    if found is UNKNOWN and not reader.is_marked:
        return None
    raise invalid(f"the annotation gives only a part of a type: {found}", FULL_TYPE_HINT)
