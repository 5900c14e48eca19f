"""Convolves small images without multiplying their padding.

On a 2x2 image, five of the nine cells of a 3x3 window lie in the padding wherever it stands. The pairs of a
position and a cell that meet the image are cut into boxes, and each box is a convolution without padding.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Op
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply
from fedtypes.core.tensor.primitives.convolution import (
    CONV,
    CONV_INPUT_GRADIENT,
    CONV_KERNEL_GRADIENT,
    Geometry,
)
from fedtypes.core.tensor.primitives.layout import embed_in_zeros
from fedtypes.runtime.passes.estimates import estimate_size

_LARGEST = 32  # With more positions along an axis, few of them reach into the padding.
# Each box has kernels and copies of its own, so it must save this share of the multiplications, and so many.
_LEAST_SHARE, _LEAST_SAVING = 1 / 16, 1 << 18


@attrs.frozen
class _Span:
    """One side of a box. At all these `positions`, all these `cells` meet the image, within its `pixels`."""

    positions: range
    cells: range
    pixels: range


_Box = Sequence[_Span]


def _spans(geometry: Any, axis: int, by_cells: bool) -> list[_Span]:
    """No two share a position, or if `by_cells` a cell."""
    positions, cells = range(geometry.output[1 + axis]), range(geometry.window[axis])

    def pixel(position: int, cell: int) -> int:
        return int(position * geometry.steps[axis] + cell * geometry.dilation[axis] - geometry.before[axis])

    def meets(position: int, cell: int) -> bool:
        return pixel(position, cell) in range(geometry.input[1 + axis])

    def span(positions: list[int], cells: list[int]) -> _Span:
        pixels = range(pixel(positions[0], cells[0]), pixel(positions[-1], cells[-1]) + 1)
        return _Span(range(positions[0], positions[-1] + 1), range(cells[0], cells[-1] + 1), pixels)

    if by_cells:
        runs = itertools.groupby(cells, lambda cell: [p for p in positions if meets(p, cell)])
        return [span(met, list(run)) for met, run in runs if met]
    runs = itertools.groupby(positions, lambda position: [c for c in cells if meets(position, c)])
    return [span(list(run), met) for met, run in runs if met]


def _all_spans(geometry: Geometry, by_cells: bool = False) -> list[list[_Span]]:
    return [_spans(geometry, axis, by_cells) for axis in range(geometry.rank)]


def _has_gaps(geometry: Geometry) -> bool:
    """Whether positions or cells that miss the image lie between some that meet it."""
    sides = [[span.positions for span in side] for side in _all_spans(geometry)]
    sides += [[span.cells for span in side] for side in _all_spans(geometry, by_cells=True)]
    return any(a.stop != b.start for side in sides for a, b in itertools.pairwise(side))


def is_worth_it(geometry: Geometry) -> bool:
    sizes = (*geometry.input[1:], *geometry.kernel, *geometry.before, *geometry.after)
    positions: Any = geometry.output[1:-1]
    if not all(isinstance(size, int) for size in sizes) or max(positions) > _LARGEST:
        return False
    spans = _all_spans(geometry)
    boxes, pairs = math.prod(map(len, spans)), math.prod((*positions, *geometry.window))
    idle = pairs - math.prod(sum(len(span.positions) * len(span.cells) for span in side) for side in spans)
    each = estimate_size(dims.product((geometry.input[0], *geometry.kernel[-2:])))
    least = boxes * max(_LEAST_SHARE * pairs * each, _LEAST_SAVING)
    return boxes > 0 and idle * each >= least and not _has_gaps(geometry)


def _slices(ranges: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(r.start, r.stop) for r in ranges)


def _pixels(x: Array, box: _Box) -> Array:
    return x[(slice(None), *_slices(span.pixels for span in box))]


def _positions(g: Array, box: _Box) -> Array:
    return g[(slice(None), *_slices(span.positions for span in box))]


def _cells(kernel: Array, box: _Box) -> Array:
    return kernel[_slices(span.cells for span in box)]


def _unpadded(op: Op, a: Array, b: Array, geometry: Geometry, **params: Any) -> Array:
    params |= {"steps": geometry.steps, "dilation": geometry.dilation, "groups": geometry.groups}
    return apply(op, a, b, before=(0,) * geometry.rank, after=(0,) * geometry.rank, **params)


def _embedded(x: Array, starts: tuple[int, ...], shape: Any) -> Array:
    return x if x.dims == shape else embed_in_zeros(x, starts, shape)


def _block(part: Callable[[_Box], Array], spans: list[list[_Span]], axis: int, box: _Box = ()) -> Array:
    """Joins the parts of all boxes, along the axes from `axis` on."""
    if not spans:
        return part(box)
    parts = [_block(part, spans[1:], axis + 1, (*box, span)) for span in spans[0]]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def conv(x: Array, kernel: Array, geometry: Geometry) -> Array:
    def part(box: _Box) -> Array:
        return _unpadded(CONV, _pixels(x, box), _cells(kernel, box), geometry)

    spans = _all_spans(geometry)
    return _embedded(_block(part, spans, 1), (0, *(s[0].positions.start for s in spans), 0), geometry.output)


def input_gradient(g: Array, kernel: Array, geometry: Geometry) -> Array:
    def part(box: _Box) -> Array:
        shape = (g.dims[0], *(len(span.pixels) for span in box), geometry.input[-1])
        own = _unpadded(CONV_INPUT_GRADIENT, _positions(g, box), _cells(kernel, box), geometry, shape=shape)
        return _embedded(own, (0, *(span.pixels.start for span in box), 0), geometry.input)

    return functools.reduce(operator.add, map(part, itertools.product(*_all_spans(geometry))))


def kernel_gradient(x: Array, g: Array, geometry: Geometry) -> Array:
    def part(box: _Box) -> Array:
        shape = (*(len(span.cells) for span in box), *geometry.kernel[-2:])
        return _unpadded(CONV_KERNEL_GRADIENT, _pixels(x, box), _positions(g, box), geometry, shape=shape)

    spans = _all_spans(geometry, by_cells=True)
    return _embedded(_block(part, spans, 0), (*(s[0].cells.start for s in spans), 0, 0), geometry.kernel)
