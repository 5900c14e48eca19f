"""Describes a `Loop` as a kernel, in which sizes that are unknown and addresses are operands."""

import weakref

import attrs

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.runtime.cpu.codegen.loop_nest import Access, Extent, LoopNest, Output, Step, Unknown
from fedtypes.runtime.cpu.ir.statements import Loop
from fedtypes.runtime.cpu.ir.views import Expression, View, common_loops
from fedtypes.runtime.passes.estimates import estimate_size


@attrs.frozen
class KernelSpec:
    """`summed` is the number of the nest's last axes that a product sums over."""

    nest: LoopNest
    sizes: tuple[Dim, ...]
    strides: tuple[tuple[Dim, ...], ...]
    summed: int
    operands: tuple[View | Dim, ...]

    def extent(self, *, left: bool, right: bool) -> Dim:
        """The size of the axes of a product's result along which just these factors move."""
        axes = list(zip(self.sizes, *self.strides[:2]))[: len(self.sizes) - self.summed]
        return dims.product(size for size, a, b in axes if (a != 0, b != 0) == (left, right))


_specs: weakref.WeakKeyDictionary[Loop, KernelSpec | None] = weakref.WeakKeyDictionary()


def kernel_spec(loop: Loop) -> KernelSpec | None:
    """None if no nest of loops walks all of the statement's views."""
    if loop not in _specs:
        _specs[loop] = _make_spec(loop)
    return _specs[loop]


def _make_spec(loop: Loop) -> KernelSpec | None:
    factors = [loop.contraction.left, loop.contraction.right] if loop.contraction else []
    others = list(dict.fromkeys([*loop.loads, *(store.target for store in loop.stores)]))
    depth = ((loop.contraction.depth, 0),) if loop.contraction else ()
    found = common_loops([view.modes for view in factors] + [view.modes + depth for view in others])
    if found is None:
        return None
    unknown: dict[Dim, Unknown] = {}

    def extent(size: Dim) -> Extent:
        return (
            size
            if isinstance(size, int)
            else unknown.setdefault(size, Unknown(len(unknown), estimate_size(size)))
        )

    sizes = tuple(map(extent, found[0]))
    arrays = tuple(
        Access(view.dtype, tuple(map(extent, strides)), view.buffer is None)
        for view, strides in zip(factors + others, found[1])
    )
    array_of = {view: len(factors) + i for i, view in enumerate(others)}
    steps: dict[Step, int] = {}
    step_of: dict[Expression, int] = {}
    for term in loop.terms:
        if isinstance(term, View):
            step = Step("load", term.dtype, (array_of[term],))
        else:
            step = Step(term.function, term.dtype, tuple(step_of[arg] for arg in term.args))
        step_of[term] = steps.setdefault(step, len(steps))
    outputs = tuple(Output(array_of[s.target], step_of[s.value], s.combine, s.adds) for s in loop.stores)
    summed = sum(stride == 0 for stride in arrays[outputs[0].array].strides) if loop.contraction else 0
    return KernelSpec(
        LoopNest(sizes, arrays, tuple(steps), outputs),
        tuple(found[0]),
        tuple(map(tuple, found[1])),
        summed,
        (*factors, *others, *unknown),
    )
