"""The compact forms of a stack of matrices, and how its sum and its norms follow from each.

The per-example gradients of a dense layer are the outer products of its inputs and their cotangents. Those
of an embedding are zero in all but a few rows. A regularizer adds one matrix to all of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Dim
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import apply, lift
from fedtypes.core.tensor.primitives.elementwise import cast
from fedtypes.core.tensor.primitives.gathers import GATHER, SCATTER
from fedtypes.core.tensor.primitives.layout import broadcast, reshape
from fedtypes.core.tensor.primitives.products import CONTRACT, contract_groups
from fedtypes.runtime.passes.estimates import estimate_size
from fedtypes.runtime.passes.sparse_update import merged_updates

_LEAST_SAVING = 2  # A stack must be so many times as large as its parts.

# Changes a part of a stack, given a function that spreads one number for each matrix over that part.
Change = Callable[[Array, Callable[[Array], Array]], Array]


def _along_first_axis(values: Array, like: Array) -> Array:
    return broadcast(reshape(values, (*values.dims, *[1] * (like.ndim - values.ndim))), like.dims)


def _zeros(dtype: Any, shape: dims.Shape) -> Array:
    return broadcast(lift(np.zeros((), dtype)), shape)


@attrs.frozen
class Products:
    """The products of `[count, rows..., summed...]` and `[count, summed..., columns...]`."""

    left: Array
    right: Array
    summed: int

    @property
    def _sizes(self) -> tuple[Dim, ...]:
        """The number of matrices, their rows, the terms of each sum, and their columns."""
        return tuple(map(dims.product, contract_groups(self.left.dims, self.right.dims, 1, self.summed)))

    @property
    def shape(self) -> dims.Shape:
        count, rows, _, columns = contract_groups(self.left.dims, self.right.dims, 1, self.summed)
        return (*count, *rows, *columns)

    @property
    def is_compact(self) -> bool:
        _, rows, depth, columns = self._sizes
        rows, columns = estimate_size(rows), estimate_size(columns)
        return isinstance(depth, int) and 0 < _LEAST_SAVING * depth * (rows + columns) <= rows * columns

    def changed(self, change: Change, *, everywhere: bool) -> Products:
        """Unless it is needed `everywhere`, the change goes to the smaller factor alone."""
        smaller = "left" if estimate_size(self._sizes[1]) < estimate_size(self._sizes[3]) else "right"

        def new(factor: Array) -> Array:
            return change(factor, lambda values: _along_first_axis(values, factor))

        names = ("left", "right") if everywhere else (smaller,)
        return attrs.evolve(self, **{name: new(getattr(self, name)) for name in names})

    def joined(self, other: Products) -> Products:
        """`AB + CD` is the product of `[A C]` and `[B; D]`."""
        lefts, rights = zip(self._matrices(), other._matrices())
        return Products(np.concatenate(lefts, 2), np.concatenate(rights, 1), 1)

    def transposed(self) -> Products:
        left, right = self._matrices()
        return Products(right.mT, left.mT, 1)

    def _matrices(self) -> tuple[Array, Array]:
        count, rows, depth, columns = self._sizes
        return reshape(self.left, (count, rows, depth)), reshape(self.right, (count, depth, columns))

    def total(self) -> Array:
        """A sum of products is one product, with a longer sum."""
        left = np.moveaxis(self.left, 0, -1 - self.summed)
        return apply(CONTRACT, left, self.right, batch=0, summed=self.summed + 1)

    def squared_norms(self) -> Array | None:
        """`|AB|² = sum(AᵀA * BBᵀ)`, which for an outer product is `|a|² |b|²`.

        It is computed in float64. In float32 one factor's squares could overflow or vanish where the
        product's do not, and terms that cancel would leave an error far above that of the product itself.
        For that reason, factors that are float64 already must be vectors.
        """
        left, right = (cast(x, np.float64) for x in self._matrices())
        if left.dims[2] == 1:
            return np.sum(np.square(left), (1, 2)) * np.sum(np.square(right), (1, 2))
        if self.left.dtype == np.float64:
            return None
        return np.maximum(np.sum((left.mT @ left) * (right @ right.mT), (1, 2)), 0)

    def dots(self, matrix: Array) -> Array:
        """The inner product of each with one float64 `matrix`."""
        left, right = (cast(x, np.float64) for x in self._matrices())
        matrix = reshape(matrix, (left.dims[1], right.dims[2]))
        return np.sum(apply(CONTRACT, left.mT, matrix, batch=0, summed=1) * right, (1, 2))


@attrs.frozen
class SparseRows:
    """`count` tables of `height` rows, laid end to end, that are zero but for `updates` added at `index`."""

    count: Dim
    height: int
    index: Array
    updates: Array

    @property
    def shape(self) -> dims.Shape:
        return (self.count, self.height, *self.updates.dims[self.index.ndim :])

    @property
    def is_compact(self) -> bool:
        touched = estimate_size(dims.product(self.index.dims))
        return _LEAST_SAVING * touched <= estimate_size(self.count * self.height)

    def changed(self, change: Change, *, everywhere: bool) -> SparseRows:
        def spread(values: Array) -> Array:
            return _along_first_axis(apply(GATHER, values, self.index // self.height), self.updates)

        return attrs.evolve(self, updates=change(self.updates, spread))

    def joined(self, other: SparseRows) -> SparseRows:
        index, updates = map(np.concatenate, zip(self._listed(), other._listed()))
        return attrs.evolve(self, index=index, updates=updates)

    def _listed(self) -> tuple[Array, Array]:
        length = dims.product(self.index.dims)
        return reshape(self.index, (length,)), reshape(self.updates, (length, *self.shape[2:]))

    def total(self) -> Array:
        table = _zeros(self.updates.dtype, self.shape[1:])
        return apply(SCATTER, table, self.index % self.height, self.updates, add=True)

    def squared_norms(self) -> Array:
        merged, _ = merged_updates(self.count * self.height, self.index, self.updates)
        return self._sums_by_table(np.square(cast(merged, np.float64)))

    def dots(self, matrix: Array) -> Array:
        index, updates = self._listed()
        return self._sums_by_table(apply(GATHER, matrix, index % self.height) * cast(updates, np.float64))

    def _sums_by_table(self, rows: Array) -> Array:
        """`rows` has one for each update."""
        tables, sums = self._listed()[0] // self.height, np.sum(rows, tuple(range(1, rows.ndim)))
        return apply(SCATTER, _zeros(np.float64, (self.count,)), tables, sums, add=True)


@attrs.frozen
class Shifted:
    """Each matrix of `own`, plus its entry of `scales` times a matrix that all share."""

    own: Products | SparseRows
    shared: Array
    scales: Array

    def changed(self, change: Change, *, everywhere: bool) -> Shifted:
        scales = change(self.scales, lambda values: values)
        return Shifted(self.own.changed(change, everywhere=everywhere), self.shared, scales)

    def total(self) -> Array:
        # If all are masked, or there are none, a NaN in the shared matrix must not show.
        return self.own.total() + np.where(np.any(self.scales != 0), self.shared * np.sum(self.scales), 0)

    def squared_norms(self) -> Array | None:
        """`|A + sB|² = |A|² + 2s A·B + s² |B|²`. The terms may cancel, so they need a wider dtype."""
        if self.scales.dtype == np.float64 or (own := self.own.squared_norms()) is None:
            return None
        shared, scales = cast(self.shared, np.float64), cast(self.scales, np.float64)
        added = scales * (2 * self.own.dots(shared) + scales * np.sum(np.square(shared)))
        return np.maximum(own + np.where(scales == 0, 0, added), 0)
