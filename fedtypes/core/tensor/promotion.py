"""NumPy 2's rules for bringing operands to one dtype and one shape."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code
from fedtypes.core.graph import dims
from fedtypes.core.graph.builder import is_tracing
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.core.tensor.array import Array, Size, TracedArray
from fedtypes.core.tensor.broadcast_warning import warn_of_pairwise_broadcast
from fedtypes.core.tensor.operands import apply, dims_of, dtype_error, lift, operand, shape_error, to_numpy
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.elementwise import cast
from fedtypes.core.tensor.primitives.layout import EMBED, broadcast, surely_differ
from fedtypes.core.types.classes import to_dtype


def is_weak(x: Array) -> bool:
    """Whether `x` takes the dtype of the arrays that it meets, as a Python number does."""
    return x.weak if isinstance(x, TracedArray) else type(x) in (int, float)


def strong(x: Array) -> Array:
    """`x` with a dtype of its own: a Python int becomes int32, and a float float32."""
    return convert(x, default_dtype(x)) if is_weak(x) else x


def common_dtype(*operands: Array) -> np.dtype[Any]:
    """The dtype in which NumPy would combine the operands."""

    def stand_in(x: Array) -> Any:
        if not is_weak(x):
            return operand(x).dtype
        return x.dtype.type(0).item() if isinstance(x, TracedArray) else type(x)(0)

    stand_ins = [stand_in(x) for x in operands]
    if len({np.result_type(x).kind in "US" for x in stand_ins}) > 1:
        names = (to_dtype(np.result_type(x)).name for x in stand_ins)
        raise dtype_error("strings and numbers do not mix", *dict.fromkeys(names))
    return to_dtype(np.result_type(*stand_ins))


def default_dtype(*operands: Array) -> np.dtype[Any]:
    """As `common_dtype`, except that weak operands alone give float32 or int32."""
    dtype = common_dtype(*operands)
    return np.dtype(f"{dtype.kind}4") if all(map(is_weak, operands)) else dtype


def convert(x: Array, dtype: Any) -> Array:
    """`x` as a strongly typed array of `dtype`."""
    if isinstance(x, TracedArray):
        return cast(TracedArray(x.variable), dtype)
    array = to_numpy(x, to_dtype(dtype)) if is_weak(x) else to_numpy(x).astype(to_dtype(dtype), copy=False)
    return lift(array) if is_tracing() else array


def floating(x: Array) -> Array:
    """`x` as NumPy's statistics take it: integers and booleans become float64."""
    return x if x.dtype.kind == "f" else convert(x, np.float64)


def common_size(sizes: Iterable[Dim]) -> Dim:
    """One size to stand for several that must be equal: a known one, if there is any."""
    return min(sizes, key=lambda size: not isinstance(size, int))


def _at_most_one(size: Dim) -> bool:
    """Whether `size` is unknown, but 0 or 1, as that of `x[:1]` is."""
    return not isinstance(size, int) and dims.never_negative(1 - size)


def common_shape(*shapes: Shape) -> Shape:
    """The shape that these broadcast to. An unknown size stretches only if it is at most 1."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        others = [size for size in sizes if size != 1]
        size = common_size([size for size in others if not _at_most_one(size)] or others or [1])
        if any(other != 1 and surely_differ(size, other) for other in sizes):
            raise shape_error("these shapes do not broadcast together", *shapes)
        result.append(size)
    return tuple(reversed(result))


def stretch(x: Array, shape: Shape) -> Array:
    """As `broadcast`, and it also stretches an unknown size that is at most 1, as in `x - x[:1]`."""
    own = dims_of(x)
    filled = list(own)
    for axis, (size, wanted) in enumerate(zip(own[::-1], shape[::-1])):
        if _at_most_one(size) and not dims.never_negative(1 - wanted):
            filled[-1 - axis] = 1
            if size != (needed := dims.minimum(1, wanted)):
                check(Size(size - needed, x.variable) >= 0, "an empty axis cannot broadcast", Code.SHAPE)
    if tuple(filled) != own:
        x = apply(
            EMBED,
            x,
            np.zeros((), x.dtype),
            starts=(0,) * len(own),
            shape=tuple(filled),
            steps=(1,) * len(own),
        )
    return broadcast(x, shape)


def broadcast_operands(operands: Sequence[Array]) -> list[Array]:
    """Operands for an elementwise primitive, which takes scalars as they are."""
    if any(isinstance(x, TracedArray) and not x.spec.ranked for x in operands):
        return list(operands)
    shape = common_shape(*map(dims_of, operands))
    warn_of_pairwise_broadcast(operands, shape)
    return [stretch(x, shape) if dims_of(x) else x for x in operands]
