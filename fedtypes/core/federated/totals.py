"""Sums of structs that raise where they would overflow."""

from typing import Any

import numpy as np

from fedtypes.core.containers import tree_map
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.creation import zeros
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.types import SequenceType, TensorType, Type
from fedtypes.core.types.leaves import as_struct, leaf_paths, leaf_types, map_type

CAST_HINT = "cast it with `x.astype(np.float32)` in a `federated_map`"


def require_numbers(name: str, member: Type, kinds: str, hint: str | None = None) -> None:
    """Each leaf must be a tensor of a known shape, whose dtype is of one of NumPy's `kinds`."""
    wanted = {"f": "floats", "iu": "integers"}.get(kinds, "numbers")
    for path, leaf in zip(leaf_paths(member), leaf_types(member)):
        where = f" at {path}" if path else ""
        if not isinstance(leaf, TensorType) or leaf.dtype.kind not in kinds:
            if isinstance(leaf, SequenceType):
                hint = "reduce each sequence first, with `sequence_sum` or `sequence_reduce`"
            elif isinstance(leaf, TensorType) and leaf.dtype.kind == "b" and "i" in kinds:
                hint = "to count, cast it with `x.astype(np.int32)` in a `federated_map`"
            raise FedtypesTypeError(f"`{name}` needs {wanted}, found {leaf}{where}", Code.DTYPE, hint=hint)
        if leaf.shape is None or None in leaf.shape:
            message = f"`{name}` needs shapes that are known, found {leaf}{where}"
            raise FedtypesTypeError(message, Code.SHAPE, hint="reduce over the unknown axis first")


def zero_totals(member: Type) -> Any:
    """Where a sum starts. Narrow dtypes are summed in wider ones, and narrowed at the end."""

    def zero(leaf: Any) -> Array:
        wide = {"i": np.int64, "u": np.uint64}.get(leaf.dtype.kind, np.promote_types(leaf.dtype, np.float32))
        return zeros(leaf.shape, wide)

    return map_type(zero, member)


def add(totals: Any, values: Any) -> Any:
    """The leaves of `values` added to those of `totals`, in the dtypes of the totals."""
    return tree_map(_add_checked, totals, values)


def narrow(totals: Any, member: Type) -> Any:
    """The totals in the dtypes of `member`."""
    return tree_map(_narrow_checked, totals, as_struct(member))


def _add_checked(total: Array, x: Array) -> Array:
    result = total + x.astype(total.dtype)
    # Narrower integers would take billions of terms to overflow a total of 64 bits.
    if x.dtype.kind in "iu" and x.dtype.itemsize == 8:
        check((result < total) == (x < 0), f"the sum overflows {total.dtype}", Code.OVERFLOW)
    return result


def _narrow_checked(total: Array, leaf: TensorType) -> Array:
    result = total.astype(leaf.dtype)
    if leaf.dtype.kind in "iu" and leaf.dtype != total.dtype:
        is_kept = (result.astype(total.dtype) == total) & ((result < 0) == (total < 0))
        check(is_kept, f"the sum overflows {leaf.dtype}", Code.OVERFLOW)
    return result
