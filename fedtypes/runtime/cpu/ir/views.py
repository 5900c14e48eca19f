"""Tensors that are not computed yet: elementwise expressions over strided views of buffers.

A view lists its elements in row-major order as *modes*, which are pairs of a size and a stride. It has no
shape of its own, so reshaping is free, and loops fuse across it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape

Mode = tuple[Dim, Dim]


@attrs.frozen(eq=False)
class Buffer:
    """Memory for `size` elements. Without a size it belongs to someone else, and is only pointed at.

    Attributes:
        constant: Its contents, if they are known now.
        in_parts: Whether the statements that write it write disjoint parts, so that their order is free.
        shard: If it is sharded over a mesh, the number of elements in one shard.
    """

    dtype: np.dtype[Any]
    size: Dim | None = None
    constant: np.ndarray | None = None
    in_parts: bool = False
    shard: int | None = None


def _coalesced(modes: Iterable[Mode]) -> tuple[Mode, ...]:
    """Drops modes of size 1, and merges neighbours that are contiguous."""
    return _merge_modes(tuple(modes))


@functools.lru_cache(4096)
def _merge_modes(modes: tuple[Mode, ...]) -> tuple[Mode, ...]:
    merged: list[Mode] = []
    for size, stride in modes:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size = size * merged.pop()[0]
        merged.append((size, stride))
    return tuple(merged)


@attrs.frozen(cache_hash=True)
class View:
    """Elements of a buffer. Without a buffer, each element is its own position, as in `arange`."""

    buffer: Buffer | None
    dtype: np.dtype[Any]
    offset: Dim
    modes: tuple[Mode, ...] = attrs.field(converter=_coalesced)

    @property
    def is_contiguous(self) -> bool:
        return self.buffer is not None and [stride for _, stride in self.modes] in ([], [1])

    @property
    def is_uniform(self) -> bool:
        return all(stride == 0 for _, stride in self.modes)

    def with_modes(self, modes: Iterable[Mode]) -> View:
        return View(self.buffer, self.dtype, self.offset, modes)


@attrs.frozen(eq=False)
class Apply:
    """An elementwise primitive. "product", without arguments, is the result of its statement's product."""

    function: str
    dtype: np.dtype[Any]
    args: tuple[Expression, ...] = ()
    _parts: dict[Expression, None] = attrs.field(init=False, repr=False)  # The terms of its arguments.

    @_parts.default
    def _find_parts(self) -> dict[Expression, None]:
        return _distinct_terms(self.args)


Expression = View | Apply


def whole(buffer: Buffer, count: Dim, offset: Dim = 0) -> View:
    return View(buffer, buffer.dtype, offset, ((count, 1),))


def without_repeats(view: View) -> View:
    """The view without its modes of stride 0."""
    return view.with_modes([mode for mode in view.modes if mode[1] != 0])


def terms_of(roots: Iterable[Expression]) -> list[Expression]:
    """Each distinct part of the expressions, after its arguments."""
    return list(_distinct_terms(roots))


def _distinct_terms(roots: Iterable[Expression]) -> dict[Expression, None]:
    found: dict[Expression, None] = {}
    for root in roots:
        if isinstance(root, Apply):
            found |= root._parts
        found[root] = None
    return found


def views_of(roots: Iterable[Expression]) -> list[View]:
    return [term for term in _distinct_terms(roots) if isinstance(term, View)]


def replace_views(
    roots: Sequence[Expression], replace: Callable[[View], Expression], product: View | None = None
) -> list[Expression]:
    """With `product`, the result of the product is read from there."""
    new: dict[Expression, Expression] = {}
    for term in terms_of(roots):
        if isinstance(term, View):
            new[term] = replace(term)
        elif term.function == "product" and product is not None:
            new[term] = product
        else:
            new[term] = Apply(term.function, term.dtype, tuple([new[arg] for arg in term.args]))
    return [new[root] for root in roots]


def common_loops(layouts: Sequence[Sequence[Mode]]) -> tuple[Shape, tuple[Shape, ...]] | None:
    """Loops that walk all layouts together: their sizes, and each layout's strides, if there are any."""
    return _common_loops(tuple(map(tuple, layouts)))


@functools.lru_cache(4096)
def _common_loops(layouts: tuple[tuple[Mode, ...], ...]) -> tuple[Shape, tuple[Shape, ...]] | None:
    rests = [list(layout) for layout in layouts]
    sizes: list[Dim] = []
    strides: list[list[Dim]] = [[] for _ in layouts]
    while all(rests):
        inner = dict.fromkeys(rest[-1][0] for rest in rests)
        size = next((a for a in inner if all(dims.divide(b, a) is not None for b in inner)), None)
        if size is None:
            return None
        sizes.insert(0, size)
        for rest, own in zip(rests, strides):
            length, stride = rest.pop()
            own.insert(0, stride)
            if length != size:
                rest.append((dims.floordiv(length, size), stride * size))
    return None if any(rests) else (tuple(sizes), tuple(map(tuple, strides)))


class NotStrided(Exception):
    """A view's modes do not line up with the axes of its shape."""


def by_axis(view: View, shape: Shape) -> list[list[Mode]]:
    """The modes of each axis."""
    return list(map(list, _by_axis(view.modes, tuple(shape))))


@functools.lru_cache(4096)
def _by_axis(layout: tuple[Mode, ...], shape: Shape) -> list[list[Mode]]:
    found = common_loops([layout, [(size, 0) for size in shape if size != 1]])
    if found is None:
        raise NotStrided
    modes = list(zip(found[0], found[1][0]))
    axes: list[list[Mode]] = [[] for _ in shape]
    for own, size in zip(axes, shape):
        while dims.product(length for length, _ in own) != size:
            own.append(modes.pop(0))
    return axes


def has_axes(view: View, shape: Shape) -> bool:
    """Whether `by_axis` succeeds. It may not for a transpose that was then reshaped."""
    try:
        by_axis(view, shape)
    except NotStrided:
        return False
    return True


def _from_axes(view: View, axes: Iterable[Sequence[Mode]], shift: Dim = 0) -> View:
    return View(view.buffer, view.dtype, view.offset + shift, itertools.chain(*axes))


def _stride(axis: Sequence[Mode]) -> Dim:
    if len(axis) > 1:
        raise NotStrided
    return axis[0][1] if axis else 0


def transposed(view: View, shape: Shape, order: Sequence[int]) -> View:
    axes = by_axis(view, shape)
    return _from_axes(view, (axes[i] for i in order))


def stretched(view: View, shape: Shape, wanted: Shape) -> View:
    """The view, broadcast to the shape `wanted`."""
    return _from_axes(view, (axis or [(size, 0)] for axis, size in zip(by_axis(view, shape), wanted)))


def sliced(view: View, shape: Shape, starts: Shape, counts: Shape, steps: Sequence[int]) -> View:
    axes = by_axis(view, shape)
    shift: Dim = 0
    for i, region in enumerate(zip(starts, counts, steps)):
        if region != (0, shape[i], 1):
            start, count, step = region
            shift, axes[i] = shift + start * _stride(axes[i]), [(count, step * _stride(axes[i]))]
    return _from_axes(view, axes, shift)


def windowed(view: View, shape: Shape, counts: Shape, sizes: Shape, steps: Sequence[int]) -> View:
    batch, *spatial, channels = by_axis(view, shape)
    strides = [_stride(axis) for axis in spatial]
    windows = [(count, step * stride) for count, step, stride in zip(counts, steps, strides)]
    return _from_axes(view, [batch, windows, list(zip(sizes, strides)), channels])
