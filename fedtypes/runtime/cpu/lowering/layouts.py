"""Chooses the order in memory of what is stored, and the order of the loop that stores it.

A result takes its largest operand's layout, as with NumPy's order "K". So a transpose alone moves no
data: an image that PyTorch sees as NCHW stays NHWC in memory from one convolution to the next.
"""

import collections
import functools
from collections.abc import Sequence
from typing import Any, overload

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim, Shape
from fedtypes.runtime.cpu.ir.views import Buffer, Mode, View, common_loops
from fedtypes.runtime.cpu.native.abi import ALIGNMENT
from fedtypes.runtime.passes.estimates import estimate_size

Order = tuple[int, ...]  # Axes, from the one with the largest stride to the one with the smallest.


@overload
def row_stride(length: int, dtype: np.dtype[Any]) -> int: ...
@overload
def row_stride(length: Dim, dtype: np.dtype[Any]) -> Dim: ...
def row_stride(length: Dim, dtype: np.dtype[Any]) -> Dim:
    """Each row starts on a cache line, so that no vector straddles two, and no two devices share one."""
    line = ALIGNMENT // dtype.itemsize
    lines = (length + line - 1) // line
    # Rows a large power of two apart would evict each other.
    return line * (lines + (lines % 4 == 0 and lines > 4 if isinstance(lines, int) else 1))


@functools.lru_cache(1024)
def _footprint(modes: tuple[Mode, ...]) -> int:
    return estimate_size(dims.product(size for size, stride in modes if stride != 0))


def footprint(view: View) -> int:
    """About how many different elements it has."""
    return _footprint(view.modes)


def _distance(stride: Dim) -> int:
    return max(estimate_size(stride), estimate_size(-stride))


def order_of(strides: Sequence[Dim]) -> Order:
    """The axes by falling stride. Those of stride 0 keep their places."""
    moving = [axis for axis, stride in enumerate(strides) if stride != 0]
    ordered = iter(sorted(moving, key=lambda axis: -_distance(strides[axis])))
    return tuple(axis if stride == 0 else next(ordered) for axis, stride in enumerate(strides))


def dense_strides(sizes: Sequence[Dim], order: Order) -> tuple[list[Dim], Dim]:
    """The strides of an array with just the axes in `order`, 0 for the others, and its size."""
    strides: list[Dim] = [0] * len(sizes)
    count: Dim = 1
    for axis in reversed(order):
        strides[axis], count = count, count * sizes[axis]
    return strides, count


@attrs.frozen
class Domain:
    """Loops that walk several views together, and each view's strides in them."""

    sizes: Shape
    strides: dict[View, Shape]

    @staticmethod
    def of(views: Sequence[View]) -> "Domain":
        found = common_loops([view.modes for view in views])
        assert found is not None
        return Domain(found[0], dict(zip(views, found[1])))

    def best_order(self, views: Sequence[View]) -> Order:
        """The order that most of the largest views have. The natural order wins a tie."""
        natural, stored = tuple(range(len(self.sizes))), [view for view in views if view.buffer is not None]
        largest = max(map(footprint, stored), default=0)
        votes = collections.Counter(order_of(self.strides[x]) for x in stored if footprint(x) == largest)
        return max(votes, key=lambda order: (votes[order], order == natural), default=natural)

    def reordered(self, view: View, order: Order) -> View:
        strides = self.strides[view]
        return view.with_modes([(self.sizes[i], strides[i]) for i in order])

    def allocate(self, dtype: np.dtype[Any], order: Order) -> View:
        """A view of a new buffer, which has just the axes in `order`."""
        strides, count = dense_strides(self.sizes, order)
        return View(Buffer(dtype, count), dtype, 0, tuple(zip(self.sizes, strides)))
