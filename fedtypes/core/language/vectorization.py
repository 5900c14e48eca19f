"""`vmap`: applies a function to each row of its arguments, with one array operation for all rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.containers import child_path, describe, fields_of, match_fields, tree_like
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.graph.builder import Scope, new_scope
from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Graph, Shaped
from fedtypes.core.language.binding import signature_error
from fedtypes.core.language.control_flow import staged
from fedtypes.core.language.values import flatten, from_vars, type_of
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.batching import inline_batched, repeated
from fedtypes.core.tensor.operands import lift, shape_error
from fedtypes.core.tensor.primitives.layout import ensure_shape, surely_differ
from fedtypes.core.tensor.promotion import common_size
from fedtypes.core.types import FederatedType, TensorType

_PLACED_HINT = "use `vmap` inside the function that `federated_map` applies"


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that applies `function` to each row of its arguments, and stacks the results.

    It is traced once, for one row, and runs on all rows together. Only these take the rows in turn: opaque
    functions, `debug_print`, loops over datasets, a `while_loop` whose condition differs by row, and a
    function that makes an array whose size differs by row. A branch of a `cond` sees only the values of rows
    that take it. What depends on no mapped argument runs once, so random numbers differ by row only if their
    key is mapped.

    Args:
        in_axes: The axis of the arguments that holds the rows, or None for what all rows share. A tuple has
            an entry for each positional argument, and an entry may be a struct like its argument, in which
            an axis stands for all arrays below it. Keyword arguments are mapped along their first axis.
        out_axes: Where the rows go in the results, in the same form. None is for a result that depends on no
            mapped argument.
    """
    if not callable(function):
        raise signature_error(f"`vmap` needs a function, found {describe(function)}")
    if not (_is_axis(in_axes) or isinstance(in_axes, tuple | list)):
        raise signature_error(
            f"`in_axes` must be an int, None, or a tuple, found {describe(in_axes)}",
            "the tuple has an entry for each argument: for one, write `in_axes=(axes,)`",
        )

    @functools.wraps(function, updated=())
    @staged
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if not _is_axis(in_axes) and len(in_axes) != len(args):
            raise signature_error(f"`in_axes` is for {len(in_axes)} positional arguments, found {len(args)}")
        leaves = [*_leaves(args, in_axes, "in_axes", "args"), *_leaves(kwargs, 0, "in_axes", "")]
        stacks, size = _stacks([leaf for leaf in leaves if leaf.axis is not None])
        with new_scope() as scope:
            row_args, row_kwargs = tree_like((args, kwargs), _row_arguments(scope, leaves, stacks))
            type_, outputs = flatten(function(*row_args, **row_kwargs))
            closure = scope.finish(outputs)
        _check_arrays(closure.graph)
        inputs = [*(x.variable for x in stacks), *closure.captured]
        results, flags = inline_batched(
            closure.graph, inputs, size, [i < len(stacks) for i in range(len(inputs))]
        )
        result = from_vars(type_, results)
        wanted = _leaves(result, out_axes, "out_axes", "result")
        return tree_like(
            result, [_output(leaf, flag, size) for leaf, flag in zip(wanted, flags, strict=True)]
        )

    return mapped


@attrs.frozen
class _Leaf:
    """A leaf of the arguments or of the result, with the axis that holds its rows."""

    value: Any
    axis: int | None
    path: str


def _is_axis(value: Any) -> bool:
    return value is None or (isinstance(value, int | np.integer) and not isinstance(value, bool))


def _leaves(tree: Any, axes: Any, option: str, path: str) -> Iterator[_Leaf]:
    """Pairs the leaves of `tree` with `axes`, a struct like it that may end early."""
    fields = fields_of(tree)
    if _is_axis(axes) and fields is None:
        yield _Leaf(tree, axes, path)
        return
    names = [name for name, _ in fields or ()]
    parts = [axes] * len(names) if _is_axis(axes) else match_fields(axes, names)
    if fields is None or parts is None:
        raise signature_error(
            f"`{option}` has {describe(axes)} for {path}, which is {describe(tree)}",
            "give an int, None, or a struct of them with the same fields",
        )
    for index, ((name, item), part) in enumerate(zip(fields, parts)):
        yield from _leaves(item, part, option, child_path(path, name, index))


def _checked_axis(leaf: _Leaf, rank: int, option: str, hint: str | None = None) -> int:
    assert leaf.axis is not None
    if not -rank <= leaf.axis < rank:
        raise shape_error(
            f"`{option}` names axis {leaf.axis} of {leaf.path}, whose rank is {rank}", hint=hint
        )
    return int(leaf.axis)


def _rows_first(leaf: _Leaf) -> TracedArray:
    hint = "give it None in `in_axes` if all rows share it"
    if not isinstance(found := type_of(leaf.value), TensorType):
        code, hint = (
            (Code.PLACEMENT, _PLACED_HINT) if isinstance(found, FederatedType) else (Code.SIGNATURE, hint)
        )
        raise FedtypesTypeError(f"`vmap` maps arrays, and {leaf.path} is a {found}", code, hint=hint)
    x: Array = lift(leaf.value)
    axis = _checked_axis(leaf, x.ndim, "in_axes", f"{hint}; a list is a struct, until `np.asarray` stacks it")
    return TracedArray(np.moveaxis(x, axis, 0).variable, x.weak)


def _stacks(leaves: Sequence[_Leaf]) -> tuple[list[TracedArray], Dim]:
    """The mapped arrays with their rows first, and the number of rows. Unknown numbers are compared later."""
    if not leaves:
        raise signature_error(
            "`vmap` needs an array to map", "give `in_axes` an axis for a positional argument"
        )
    arrays = list(map(_rows_first, leaves))
    size = common_size(x.dims[0] for x in arrays)
    sized = next(leaf for leaf, x in zip(leaves, arrays) if x.dims[0] == size)
    for leaf, x in zip(leaves, arrays):
        if surely_differ(size, x.dims[0]):
            found = f"{sized.path} has {size} rows, and {leaf.path} has {x.dims[0]}"
            raise shape_error(f"the mapped axes must have one size: {found}")
    return [TracedArray(ensure_shape(x, (size, *x.dims[1:])).variable, x.weak) for x in arrays], size


def _row_arguments(scope: Scope, leaves: Sequence[_Leaf], stacks: Sequence[TracedArray]) -> Iterator[Any]:
    """The leaves that the function gets: a parameter of `scope` for each mapped one."""
    rows = (TracedArray(scope.param(Shaped(x.dtype, x.dims[1:])), x.weak) for x in stacks)
    for leaf in leaves:
        if leaf.axis is not None:
            yield next(rows)
        elif isinstance(leaf.value, np.ndarray) and leaf.value.ndim:
            yield lift(leaf.value)  # A mapped index could not select from an ordinary array.
        else:
            yield leaf.value


def _check_arrays(graph: Graph) -> None:
    if (var := graph.placed_var) is not None:
        raise FedtypesTypeError(
            f"`vmap` takes local functions, and this one uses a {var.type}", Code.PLACEMENT, hint=_PLACED_HINT
        )
    for var in graph.outputs:
        if not isinstance(var.type, Shaped):
            raise signature_error(f"the function of a `vmap` must return arrays, found a {var.type}")


def _output(leaf: _Leaf, is_mapped: bool, size: Dim) -> Any:
    if leaf.axis is None:
        if is_mapped:
            raise shape_error(f"`out_axes` is None for {leaf.path}, which depends on a mapped argument")
        return leaf.value
    x = leaf.value if is_mapped else repeated(leaf.value, size)
    return np.moveaxis(x, 0, _checked_axis(leaf, x.ndim, "out_axes"))
