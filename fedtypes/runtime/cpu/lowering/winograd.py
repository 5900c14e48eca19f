"""Convolves with 3x3 and 5x5 kernels by Winograd's minimal filtering (Lavin and Gray 2016).

The image is cut into tiles of 6x6 cells that overlap. With the matrices A, B and G of Toom-Cook
interpolation, a tile `d` and a kernel `k` give the outputs `Aᵀ ((G k Gᵀ) * (Bᵀ d B)) A`. Summed over the
channels, that is 36 matrix products, with a quarter (3x3) or a third (5x5) of the direct multiplications.
"""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from fedtypes.core.graph import dims
from fedtypes.core.graph.nodes import Node, Op, Shaped
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply
from fedtypes.core.tensor.primitives.convolution import Geometry
from fedtypes.core.tensor.primitives.layout import embed_in_zeros, reshape
from fedtypes.core.tensor.primitives.products import CONTRACT, WINDOWS
from fedtypes.runtime.cpu.ir import views
from fedtypes.runtime.cpu.ir.statements import Contraction, Loop, Store, Tensor
from fedtypes.runtime.cpu.ir.views import Apply, Buffer, View, whole
from fedtypes.runtime.cpu.lowering.emitter import Emitter, fits_one_loop
from fedtypes.runtime.cpu.lowering.layouts import row_stride
from fedtypes.runtime.cpu.lowering.tensors import view_of
from fedtypes.runtime.passes.estimates import estimate_size

# With infinity, the points of interpolation. They round about a third as badly as 0, ±1 and ±2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
_TILE = len(_POINTS) + 1
_LANES = 16  # Channels come in whole vectors on every machine, or the transforms would waste lanes.
_LEAST_GAIN = 1.5  # A smaller one is not worth the rounding.
_BLOCK_BYTES = 5 << 19  # A transformed kernel is made in blocks of about this size, which stay in the cache.

Matrix = tuple[tuple[float, ...], ...]


@functools.cache
def _matrices(window: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A, Bᵀ and G."""
    bases = [polyfromroots([q for q in _POINTS if q != p]) for p in _POINTS]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    scales = [*(np.polyval(basis[::-1], p) for basis, p in zip(bases, _POINTS)), 1]
    inputs = np.vstack([np.pad(bases, [(0, 0), (0, 1)]), polyfromroots(_POINTS)])
    return powers(_TILE + 1 - window), inputs, powers(window) / np.array(scales)[:, None]


def _transform_type(x: Shaped, *, matrix: Matrix, axis: int, order: tuple[int, ...], use: str) -> Shaped:
    shape = (*x.shape[:axis], len(matrix), len(matrix), *x.shape[axis + 2 :])
    return Shaped(x.dtype, tuple(shape[i] for i in order))


def _transform(x: np.ndarray, *, matrix: Matrix, axis: int, order: tuple[int, ...], use: str) -> np.ndarray:
    for each in (axis, axis + 1):
        x = np.moveaxis(np.tensordot(np.array(matrix, x.dtype), x, (1, each)), 0, each)
    return x.transpose(order)


# Multiplies the axes `axis` and `axis + 1` by `matrix`, and then transposes to `order`. Nodes of unlike `use`
# are not shared: a transformed image is several times as large, and quicker to make again than to keep.
TRANSFORM = Op("winograd_transform", _transform_type, _transform)


def lower_transform(
    e: Emitter, node: Node, x: Tensor, *, matrix: Matrix, axis: int, order: tuple[int, ...], use: str
) -> Tensor:
    """A product with the matrix's Kronecker square, for which there is a kernel that works axis by axis."""
    (rows, columns), dtype, rank = np.shape(matrix), x.expression.dtype, len(x.shape)
    x = e.in_memory(x)
    if view_of(x).modes[-1][1] != 1 or not views.has_axes(view_of(x), x.shape):
        x = e.contiguous(x)
    lead, trail, depth = x.shape[:axis], x.shape[axis + 2 :], columns**2
    domain, ones = (
        (*lead, rows, rows, *trail, depth),
        (*(1 for _ in lead), rows, rows, *(1 for _ in trail), depth),
    )
    square = np.kron(matrix, matrix).astype(dtype)
    left = views.stretched(whole(Buffer(dtype, constant=square), square.size), ones, domain)
    right = views.transposed(view_of(x), x.shape, (*range(axis), *range(axis + 2, rank), axis, axis + 1))
    right = views.stretched(right, (*lead, 1, 1, *trail, depth), domain)
    left, right = (views.transposed(view, domain, (*order, rank)) for view in (left, right))
    assert fits_one_loop([left, right])
    shape = node.outputs[0].type.shape
    count = dims.product(shape)
    result = (
        _spectra_memory(dtype, lead, dims.product(trail))
        if rows == _TILE
        else whole(Buffer(dtype, count), count)
    )
    product = Contraction(left, right, depth, dot=False, transform=matrix)
    e.add(Loop(count, (Store(result, Apply("product", dtype)),), (node.span,), product))
    return Tensor(shape, result)


def _spectra_memory(dtype: np.dtype[Any], lead: dims.Shape, length: dims.Dim) -> View:
    """`[*lead, 36, length]`, where each product's matrix lies together as far as one image goes.

    A transform writes to all 36 matrices side by side, so they must not lie a large power of two apart.
    """
    images, tiles = dims.product(lead[:1]), dims.product(lead[1:])
    if lead and estimate_size(tiles) < _LANES:  # So few would make the rows of a product's tile jump.
        stride = row_stride(_TILE**2 * length, dtype)
        return View(
            Buffer(dtype, images * tiles * stride),
            dtype,
            0,
            ((images * tiles, stride), (_TILE**2 * length, 1)),
        )
    stride = row_stride(tiles * length, dtype)
    modes = ((images, _TILE**2 * stride), (tiles, length), (_TILE**2, stride), (length, 1))
    return View(Buffer(dtype, images * _TILE**2 * stride), dtype, 0, modes)


def _transformed(
    x: Array, matrix: np.ndarray, axis: int, order: tuple[int, ...] = (), use: str = ""
) -> Array:
    rows = tuple(map(tuple, matrix.tolist()))
    return apply(TRANSFORM, x, matrix=rows, axis=axis, order=order or tuple(range(x.ndim)), use=use)


@attrs.frozen
class _Tiles:
    """How tiles cover an output of `size`, for a square `window`."""

    window: int
    size: tuple[Any, ...]

    @property
    def step(self) -> int:
        return _TILE + 1 - self.window

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(-(-length // self.step) for length in self.size)

    def spectra(self, x: Array, before: dims.Shape, matrix: np.ndarray, use: str = "") -> Array:
        """The transformed tiles of an image, as `[36, tiles, channels]`. `matrix` tells their size."""
        size = matrix.shape[1]
        shape = (x.dims[0], *((count - 1) * self.step + size for count in self.counts), x.dims[3])
        if shape != x.dims:
            x = embed_in_zeros(x, (0, *before, 0), shape)
        found = _transformed(
            apply(WINDOWS, x, sizes=(size, size), steps=(self.step,) * 2), matrix, 3, use=use
        )
        return reshape(found, (dims.product(found.dims[:3]), _TILE**2, x.dims[3])).transpose(1, 0, 2)

    def image(self, spectra: Array, batch: dims.Dim) -> Array:
        filters = spectra.dims[2]
        tiles = reshape(spectra.transpose(1, 0, 2), (batch, *self.counts, _TILE, _TILE, filters))
        cells = _transformed(tiles, _matrices(self.window)[0].T, 3, (0, 1, 3, 2, 4, 5))
        covered = reshape(cells, (batch, *(count * self.step for count in self.counts), filters))
        return covered[:, : self.size[0], : self.size[1]]


def _blocks(size: int, other: int) -> Iterator[slice]:
    """Parts of a kernel's channels or filters, where there are `other` of the other kind."""
    width = max(4 * _LANES, 1 << (_BLOCK_BYTES // (4 * _TILE**2 * other)).bit_length() >> 1)
    return (slice(start, start + width) for start in range(0, size, width))


def _joined(parts: list[Array], axis: int) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis)


def _kernel_spectra(kernel: Array, matrix: np.ndarray) -> Array:
    return reshape(_transformed(kernel, matrix, 0), (_TILE**2, *kernel.dims[2:]))


def conv(x: Array, kernel: Array, geometry: Geometry) -> Array:
    tiles = _Tiles(geometry.window[0], geometry.output[1:3])
    _, inputs, kernels = _matrices(tiles.window)
    spectra, (channels, filters) = tiles.spectra(x, geometry.before, inputs), kernel.dims[2:]
    factors = (_kernel_spectra(kernel[..., block], kernels) for block in _blocks(filters, channels))
    return _joined(
        [tiles.image(apply(CONTRACT, spectra, u, batch=1, summed=1), x.dims[0]) for u in factors], 3
    )


def input_gradient(g: Array, kernel: Array, geometry: Geometry) -> Array:
    """A convolution with the flipped kernel, in which channels and filters trade places."""
    tiles = _Tiles(geometry.window[0], geometry.input[1:3])
    _, inputs, kernels = _matrices(tiles.window)
    spectra = tiles.spectra(g, tuple(tiles.window - 1 - n for n in geometry.before), inputs)
    factors = (_kernel_spectra(kernel[:, :, block], kernels[:, ::-1]) for block in _blocks(*kernel.dims[2:]))
    return _joined(
        [tiles.image(apply(CONTRACT, spectra, u.mT, batch=1, summed=1), g.dims[0]) for u in factors], 3
    )


def kernel_gradient(x: Array, g: Array, geometry: Geometry) -> Array:
    tiles = _Tiles(geometry.window[0], geometry.output[1:3])
    outputs, inputs, kernels = _matrices(tiles.window)
    spectra, cotangents = (
        tiles.spectra(x, geometry.before, inputs, "gradient"),
        tiles.spectra(g, (0, 0), outputs),
    )

    def gradient(block: slice) -> Array:
        total = apply(CONTRACT, spectra[..., block].mT, cotangents, batch=1, summed=1)
        return _transformed(reshape(total, (_TILE, _TILE, *total.dims[1:])), kernels.T, 0)

    return _joined(list(map(gradient, _blocks(x.dims[3], g.dims[3]))), 2)


def is_worth_it(geometry: Geometry, dtype: np.dtype[Any]) -> bool:
    """It depends on the shapes alone, so that every machine and every batch round alike."""
    is_plain = geometry.steps == geometry.dilation == (1, 1) and geometry.groups == 1
    if dtype != np.float32 or not is_plain or geometry.window not in ((3, 3), (5, 5)):
        return False
    sizes: Any = (
        *geometry.kernel[2:],
        *geometry.input[1:3],
        *geometry.output[1:3],
        *geometry.before,
        *geometry.after,
    )
    if not all(isinstance(size, int) for size in sizes) or min(sizes[:6]) < 1:
        return False
    (channels, filters), window, batch = sizes[:2], geometry.window[0], estimate_size(geometry.input[0])
    if channels % _LANES or filters % _LANES or max(sizes[6:]) >= window:
        return False
    # In multiplications. A transformed element costs as much as about 8, or 6 for one of the kernel.
    tiles = batch * estimate_size(dims.product(_Tiles(window, sizes[4:6]).counts))
    cost = _TILE**2 * (tiles * (channels * filters + 8 * (channels + filters)) + 6 * channels * filters)
    return bool(batch * sizes[4] * sizes[5] * window**2 * channels * filters >= _LEAST_GAIN * cost)
