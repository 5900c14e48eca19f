"""Finds the result type of code that cannot be traced, by trying it at several sizes."""

from collections.abc import Callable, Iterable
from typing import Any

from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError
from fedtypes.core.types import TensorType, Type
from fedtypes.core.types.leaves import replace_leaves, tensor_types


def with_size(type_: Type, size: int) -> Type:
    """`type_` with `size` for every unknown dimension."""

    def known(leaf: Type) -> Type:
        if not isinstance(leaf, TensorType) or leaf.shape is None or leaf.dtype.kind not in "biuf":
            raise FedtypesTypeError(
                f"another framework takes only numeric arrays of known rank, found {leaf}",
                hint="loop over a dataset with `ft.sequence_reduce`, and declare shapes such as [None, 3]",
            )
        return TensorType(leaf.dtype, [size if dim is None else dim for dim in leaf.shape])

    return replace_leaves(known, type_)


def probe_result(
    name: str, result_for: Callable[[Type], Type], parameter: Type, sizes: Iterable[int]
) -> Type:
    """What `result_for` gives, with each dimension unknown that follows the parameter's unknown ones.

    The first two of `sizes` that the code accepts are compared.
    """
    results: list[Type] = []
    failure: Exception | None = None
    for size in sizes:
        concrete = with_size(parameter, size)
        try:
            results.append(result_for(concrete))
        except FedtypesError:
            raise
        except Exception as error:  # The other framework's, of any class.
            failure = failure or error
        if len(results) == 2 or concrete == parameter:
            break
    if len(results) < (1 if concrete == parameter else 2):
        message = f"`{name}` fails on {parameter}: {type(failure).__name__}: {failure}"
        raise FedtypesTypeError(message) from failure
    return _common(name, results[0], results[-1])


def _common(name: str, first: Type, second: Type) -> Type:
    if _skeleton(first) != _skeleton(second):
        raise FedtypesTypeError(f"the result of `{name}` changes with sizes: {first} or {second}", Code.SHAPE)
    others = iter(tensor_types(second))

    def common(leaf: Any) -> Type:
        sizes = zip(leaf.shape, next(others).shape or ())
        return TensorType(leaf.dtype, [a if a == b else None for a, b in sizes])

    return replace_leaves(common, first)


def _skeleton(type_: Type) -> Type:
    def unsized(leaf: Any) -> Type:
        return TensorType(leaf.dtype, [None] * len(leaf.shape))

    return replace_leaves(unsized, type_)
