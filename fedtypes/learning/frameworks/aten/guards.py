"""Finds the sizes for which an export may be wrong.

An export follows one path through the module's Python code. Each comparison of a size on that path leaves a
guard, a condition under which the graph is sure to hold. Most guards come from PyTorch's own choices of
memory layout, and make no difference. Only running both at a size that breaks a guard can tell.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import sympy
import torch

Shapes = tuple[tuple[int, ...], ...]


@attrs.frozen
class Breach:
    """The shapes of all inputs, at which a guard fails since the axes `(input, axis)` have `size`."""

    shapes: Shapes
    axes: tuple[tuple[int, int], ...]
    size: int
    is_partial: bool  # Another input has an unknown size on the same axis, and that stays.


def breaches(exported: Any, shapes: Shapes) -> set[Breach]:
    """For each guard and each unknown size, the nearest change of the exported `shapes` that breaks it."""
    names = exported.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in exported.graph.nodes if node.name in names]
    sizes = {
        (i, axis): size.node
        for i, tensor in enumerate(inputs)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    symbols = {place: size._expr for place, size in sizes.items()}
    # An axis changes in all inputs at once, as the batch does, and a length also in one input alone.
    whole = {tuple(place for place in sizes if place[1] == axis) for _, axis in sizes}
    groups = whole | {(place,) for place in sizes if place[1]}
    guards = {guard.expr for size in list(sizes.values())[:1] for guard in size.shape_env.guards}
    present = {symbol: sympy.Integer(shapes[i][axis]) for (i, axis), symbol in symbols.items()}
    failures = {
        (axes, size)
        for guard in guards
        for axes in groups
        for size in _nearest_failures(guard, present, [symbols[place] for place in axes])
    }
    # An export assumes without a guard that no size is 1. Every trial has a batch of one row.
    failures |= {(axes, 1) for axes in whole if axes[0][1]}
    return {Breach(_resized(shapes, axes, size), axes, size, axes not in whole) for axes, size in failures}


def _nearest_failures(guard: Any, present: dict[Any, Any], changed: Sequence[Any]) -> Iterator[int]:
    """The nearest size below the present one, and the nearest above, at which the guard fails."""
    if not guard.free_symbols & set(changed):
        return

    def fails(size: int) -> bool:
        try:
            return guard.xreplace(present | dict.fromkeys(changed, sympy.Integer(size))) is sympy.false
        except (AssertionError, ZeroDivisionError):  # No tensor can have such a size.
            return False

    start = int(present[changed[0]])
    yield from [size for size in range(start - 1, 1, -1) if fails(size)][:1]
    constants = [abs(int(number)) for number in guard.atoms(sympy.Number) if number.is_finite]
    tried = {*range(start, start + 9), *constants, *(n + 1 for n in constants), 2**31}
    if end := next((size for size in sorted(tried) if size > start and fails(size)), None):
        yield bisect.bisect_left(range(end), True, start, key=fails)


def _resized(shapes: Shapes, axes: Sequence[tuple[int, int]], size: int) -> Shapes:
    return tuple(
        tuple(size if (i, axis) in axes else old for axis, old in enumerate(shape))
        for i, shape in enumerate(shapes)
    )
