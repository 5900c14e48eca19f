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


@attrs.frozen(order=True)
class Breach:
    """A guard fails if some inputs have `size` on `axis`.

    Attributes:
        inputs: Their positions.
        is_partial: Another input has an unknown size on the same axis, and that stays.
        exported: The shapes of all inputs in the export.
    """

    axis: int
    size: int
    inputs: tuple[int, ...]
    is_partial: bool
    exported: Shapes

    @property
    def is_below(self) -> bool:
        """Whether the size is less than the exported one."""
        return self.size < self.exported[self.inputs[0]][self.axis]

    def shapes_at(self, size: int) -> Shapes:
        """The shapes of all inputs, with `size` in place."""
        return tuple(
            (*shape[: self.axis], size, *shape[self.axis + 1 :]) if i in self.inputs else shape
            for i, shape in enumerate(self.exported)
        )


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
    return {
        Breach(axes[0][1], size, tuple(i for i, _ in axes), axes not in whole, shapes)
        for axes, size in failures
    }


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
