"""Writes the Python source that takes a function's arguments from a kernel's operands, and stores its result.

That source names the registers `r` and the operands `o`, as every scalar kernel does.
"""

import collections
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload
from numba.np.numpy_support import as_dtype

from fedtypes.core.language.tensors import can_cast
from fedtypes.core.types import StructType, TensorType, Type
from fedtypes.runtime.cpu.scalar.numba_support import inlined, pointer

# Python's own allocator, which needs no GIL and is there on every system.
_allocate = types.ExternalFunction("PyMem_RawMalloc", types.int64(types.int64))
free = types.ExternalFunction("PyMem_RawFree", types.void(types.int64))


class Mismatch(Exception):
    """The type that Numba finds for a result cannot be the declared one."""


@overload(operator.getitem, prefer_literal=True, strict=False)  # type: ignore[untyped-decorator]
def _field_by_key(struct: Any, key: Any) -> Any:
    """Lets the named tuples that stand for dicts be read as dicts are."""
    keys = getattr(getattr(struct, "instance_class", None), "_struct_keys", ())
    if not isinstance(key, types.StringLiteral) or key.literal_value not in keys:
        return None
    index = keys.index(key.literal_value)
    return lambda struct, key: struct[index]


@inlined
def _fill(target: Any, items: Any, is_integer: bool) -> bool:
    """Returns whether the target's dtype holds them all."""
    for i, item in enumerate(items):
        target[i] = item
        if is_integer and (target[i] != item or (target[i] < 0) != (item < 0)):
            return False
    return True


def is_fixed(type_: TensorType) -> bool:
    return None not in (type_.shape or ())


class Source:
    """Builds functions from expressions and lines, which take the operands in order from `first` on."""

    def __init__(self, first: int, **names: Any) -> None:
        self._operands = (f"r[o[{i}]]" for i in itertools.count(first))
        self._variables = (f"v{i}" for i in itertools.count())
        self._names = {"np": np, "carray": numba.carray, "pointer": pointer, **names}
        self._names |= {"allocate": _allocate, "fill": _fill}

    def function(self, lines: Sequence[str]) -> Any:
        exec("\n    ".join(["def adapter(r, o):", *lines]), self._names)
        return self._names["adapter"]

    def argument(self, type_: Type) -> str:
        """An expression for a value of the type. Scalars are numbers, and structs are tuples."""
        if isinstance(type_, TensorType):
            address = next(self._operands)
            sizes = "".join(f"{next(self._operands)}, " for _ in type_.shape or ())
            return _array(address, type_, f"({sizes})") if sizes else f"{_array(address, type_, '1')}[0]"
        assert isinstance(type_, StructType)
        fields = "".join(f"{self.argument(field)}, " for field in type_)
        if not any(type_._names):
            return f"({fields})"
        self._names[name := next(self._variables)] = _named_tuple(type_)
        return f"{name}({fields})"

    def store(self, value: str, found: Any, declared: Type) -> Iterator[str]:
        """Lines that store `value`, whose type for Numba is `found`. They return 1 if it does not fit."""
        if isinstance(found, types.Optional):
            found = found.type
        if isinstance(declared, TensorType):
            yield from self._store_tensor(value, found, declared)
            return
        assert isinstance(declared, StructType)
        if isinstance(found, types.DictType | types.List):
            yield f"if len({value}) != {len(declared)}: return 1"
        for (key, field), type_ in zip(_fields(found, declared._names), declared):
            yield from self.store(f"{value}[{key!r}]", field, type_)

    def _store_tensor(self, value: str, found: Any, declared: TensorType) -> Iterator[str]:
        dtype, rank = _dtype_and_rank(found)
        # Numba cannot tell Python's ints, which may stand for floats, from NumPy's.
        is_int = dtype == np.int64 and not isinstance(found, types.Array) and declared.dtype.kind == "f"
        if rank != len(declared.shape or ()) or not (is_int or can_cast(dtype, declared.dtype)):
            raise Mismatch
        target, items, count = next(self._operands), f"({value},)", "1"
        if not isinstance(found, types.Number | types.Boolean):
            array = next(self._variables)
            items, count = f"{array}.flat", f"{array}.size"
            yield f"{array} = np.asarray({value})"
            for axis, size in enumerate(declared.shape or ()):
                if size is not None:
                    yield f"if {array}.shape[{axis}] != {size}: return 1"
            if not is_fixed(declared):
                yield f"words = pointer({target}, np.int64)"
                yield from (f"words[{1 + axis}] = {array}.shape[{axis}]" for axis in range(rank))
                yield f"words[0] = allocate({count} * {declared.dtype.itemsize})"
                yield "if not words[0]: return 1"
                target = "words[0]"
        is_integer = declared.dtype.kind in "iu"
        yield f"if not fill({_array(target, declared, count)}, {items}, {is_integer}): return 1"


def _array(address: str, type_: TensorType, shape: str) -> str:
    dtype = "bool_" if type_.dtype.kind == "b" else type_.dtype.name
    return f"carray(pointer({address}, np.{dtype}), {shape})"


def _named_tuple(type_: StructType) -> Any:
    if hasattr(type_._container, "_fields"):
        return type_._container
    made: Any = collections.namedtuple("Struct", list(map(str, type_._names)), rename=True)  # type: ignore[misc]
    made._struct_keys = type_._names  # type: ignore[attr-defined]
    return made


def _dtype_and_rank(found: Any) -> tuple[np.dtype[Any], int]:
    if isinstance(found, types.Number | types.Boolean):
        return as_dtype(types.unliteral(found)), 0
    if not isinstance(found, types.Array | types.List | types.UniTuple):
        raise Mismatch
    dtype, rank = _dtype_and_rank(found.dtype)
    return dtype, rank + getattr(found, "ndim", 1)


def _fields(found: Any, names: Sequence[str | None]) -> list[tuple[str | int, Any]]:
    """The key and the type of each field. As everywhere, dicts bind by key and the others by position."""
    if isinstance(found, types.List):
        return [(i, found.dtype) for i in range(len(names))]
    if isinstance(found, types.DictType) and all(names):
        return [(str(name), found.value_type) for name in names]
    if isinstance(found, types.LiteralStrKeyDict):
        if set(found.fields) != set(names):
            raise Mismatch
        return [(str(name), found.types[found.fields.index(name)]) for name in names]
    if found == types.none and not names:
        return []
    if not isinstance(found, types.BaseTuple) or len(found) != len(names):
        raise Mismatch
    keys = getattr(getattr(found, "instance_class", None), "_struct_keys", getattr(found, "fields", names))
    if set(keys) != set(names):
        raise Mismatch
    order = [list(keys).index(name) if name else i for i, name in enumerate(names)]
    return [(i, found[i]) for i in order]
