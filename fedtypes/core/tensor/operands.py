"""Applies primitives to arrays: as nodes while tracing, and at once otherwise."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.graph.builder import check_visible, emit, is_tracing
from fedtypes.core.graph.dims import Shape, show
from fedtypes.core.graph.evaluator import resolve
from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.shared import find_shared, is_immutable, read_only_copy
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.masks import check_unmasked
from fedtypes.core.types.classes import to_dtype

CONSTANT = Op("constant", lambda *, value: Shaped(to_dtype(value.dtype), value.shape), lambda *, value: value)


def to_numpy(value: Any, dtype: Any = None) -> np.ndarray:
    """An ordinary array of a supported dtype."""
    check_unmasked(value)
    try:
        array = np.asarray(value, dtype)
    except OverflowError as error:
        raise FedtypesValueError(str(error), Code.OVERFLOW) from None
    except FedtypesValueError:
        raise
    except ValueError as error:
        raise FedtypesTypeError(f"this is not an array: {error}") from None
    if array.dtype == object:
        if all(isinstance(item, str) for item in array.flat):
            return array.astype(str)
        raise FedtypesTypeError(f"expected an array, found {type(value).__name__}")
    return array


def lift(value: Array, dtype: Any = None) -> TracedArray:
    """`value` as a traced array. A constant that could change later is copied, so that the graph cannot."""
    if isinstance(value, TracedArray):
        return value
    given = to_numpy(value, dtype)
    if (array := find_shared(given)) is None:
        array = given if is_immutable(given) else read_only_copy(given)
    return TracedArray(emit(CONSTANT, [], value=array)[0], weak=dtype is None and type(value) in (int, float))


def operand(value: Array) -> Array:
    """`value` as something with a dtype and a shape."""
    return value if isinstance(value, TracedArray) else to_numpy(value)


def dims_of(value: Array) -> Shape:
    """The shape of any operand, as the graph has it."""
    return value.dims if isinstance(value, TracedArray) else to_numpy(value).shape


def apply(op: Op, /, *operands: Array, **params: Any) -> Any:
    """The result of `op`, or the list of its results."""
    if is_tracing():
        outputs = [TracedArray(var) for var in emit(op, [lift(x).variable for x in operands], **params)]
        return outputs if op.multiple else outputs[0]
    check_visible(x.variable for x in operands if isinstance(x, TracedArray))
    arrays = [to_numpy(x) for x in operands]
    op.infer(*[Shaped(to_dtype(x.dtype), x.shape) for x in arrays], **params)
    with np.errstate(all="ignore"):
        return op.reference(*arrays, **{name: resolve(value, {}) for name, value in params.items()})


def shape_error(message: str, *shapes: Shape, hint: str | None = None) -> FedtypesTypeError:
    """The error for `shapes` that do not fit."""
    found = " and ".join(map(show, shapes))
    return FedtypesTypeError(f"{message}: found {found}" if shapes else message, Code.SHAPE, hint=hint)


def dtype_error(message: str, *types: Any, hint: str | None = None) -> FedtypesTypeError:
    """The error for `types` whose dtypes do not fit."""
    return FedtypesTypeError(f"{message}: found {' and '.join(map(str, types))}", Code.DTYPE, hint=hint)


def ranked(type_: Shaped) -> Shape:
    """The shape of a primitive's operand."""
    if not type_.ranked:
        raise shape_error(f"this needs the rank of a {type_}, which is unknown")
    return type_.shape


def same_dtype(name: str, types: Sequence[Shaped]) -> np.dtype[Any]:
    """The one dtype that the operands of the primitive `name` must have."""
    if any(type_.dtype != types[0].dtype for type_ in types):
        raise dtype_error(f"the operands of {name} must have one dtype", *types)
    return types[0].dtype


def to_axis(axis: Any, rank: int) -> int:
    """An axis counted from the front."""
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise shape_error(f"an array of rank {rank} has no axis {axis!r}")
    return int(axis) % rank


def to_axes(axis: Any, rank: int) -> tuple[int, ...]:
    """The axes that NumPy's `axis=` stands for, in the order given."""
    if axis is None:
        return tuple(range(rank))
    axes = tuple(to_axis(a, rank) for a in (axis if isinstance(axis, tuple | list) else (axis,)))
    if len(set(axes)) != len(axes):
        raise shape_error(f"an axis is repeated in {axis}")
    return axes
