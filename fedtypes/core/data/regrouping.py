"""The steps of a pipeline that join datasets, or that take elements apart or pad them."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fedtypes.core.data.streams import Element, Finite, Lazy, Listed, Stream, Table, concatenate
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.types import TensorType
from fedtypes.core.types.relations import shape_fits


def _side_by_side(parts: Sequence[Finite]) -> Finite:
    """Elements that hold the leaves of those of all `parts`, which have one length."""
    tables = [part for part in parts if isinstance(part, Table)]
    if len(tables) == len(parts) and all(_is_batched_alike(table, tables[0]) for table in tables[1:]):
        columns = [column for table in tables for column in table.used_rows()]
        return Table(columns, range(len(tables[0].rows)), tables[0].batches)
    return Listed([[leaf for element in elements for leaf in element] for elements in zip(*parts)])


def _is_batched_alike(first: Table, second: Table) -> bool:
    if first.batches is None or second.batches is None:
        return first.batches is second.batches
    return np.array_equal(first.offsets(), second.offsets())


def _with_first_column(column: np.ndarray, piece: Finite) -> Finite:
    return _side_by_side([Table([column], range(len(column))), piece])


def enumerated(source: Stream, start: int) -> Stream:
    """Each element gets its position as a first leaf."""

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        done = 0
        for piece in source.pieces(limit, epoch):
            yield _with_first_column(np.arange(done, done + len(piece), dtype=np.int64) + start, piece)
            done += len(piece)

    return Lazy(make, source)


def with_epochs(source: Stream) -> Stream:
    """Each element gets a first leaf that tells the passes of a later `repeat` apart."""

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        for piece in source.pieces(limit, epoch):
            yield _with_first_column(np.full(len(piece), epoch, np.int64), piece)

    return Lazy(make, source, varies=True)


def _lazy_over(
    make: Callable[[int | None, int], Iterator[Finite]], sources: Sequence[Stream], length: float
) -> Lazy:
    extent = length, max(source.extent[1] for source in sources)
    deepest = max(sources, key=lambda source: source.steps)
    return Lazy(make, deepest, extent, varies=any(source.varies for source in sources))


def zipped(sources: Sequence[Stream]) -> Stream:
    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        readers = [filter(len, source.pieces(limit, epoch)) for source in sources]
        waiting: list[Finite] = [Listed([])] * len(sources)
        while True:
            for i, reader in enumerate(readers):
                waiting[i] = waiting[i] or next(reader, waiting[i])
                if not waiting[i]:
                    return
            count = min(map(len, waiting))
            yield _side_by_side([piece.window(0, count) for piece in waiting])
            waiting = [piece.window(count) for piece in waiting]

    return _lazy_over(make, sources, min(source.extent[0] for source in sources))


def chained(first: Stream, second: Stream) -> Stream:
    """The elements of one stream, and then those of another."""
    # A loop that adds one dataset at a time must not make a pipeline of as many steps.
    parts = (*(first.parts or [first]), *(second.parts or [second]))

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        for part in parts:
            for piece in part.pieces(limit, epoch):
                yield piece
                limit = None if limit is None else limit - len(piece)

    result = _lazy_over(make, parts, first.extent[0] + second.extent[0])
    result.parts = parts
    return result


def flat_mapped(source: Stream, function: Callable[[Element], Stream], endless: bool, varies: bool) -> Stream:
    """`endless` and `varies` describe the streams that `function` gives."""

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        for element in (element for piece in source.pieces(None, epoch) for element in piece):
            inner = function(element)
            if limit is None and not endless:
                inner.check_ends()
            for piece in inner.pieces(limit, epoch):
                yield piece
                limit = None if limit is None else limit - len(piece)

    return Lazy(make, source, (math.inf if endless else source.extent[0], source.extent[1]), varies=varies)


def count_rows(shapes: Sequence[tuple[int, ...]]) -> int:
    """The first size of the leaves of an element that is to be unbatched."""
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        found = " and ".join(str(list(shape)) for shape in shapes)
        raise FedtypesValueError(f"`unbatch` needs arrays of one length: found {found}", Code.SHAPE)
    return shapes[0][0]


def _rows_of(known: Finite) -> Finite:
    if not isinstance(known, Table) or not len(known):
        return concatenate([Table(x, range(count_rows([leaf.shape for leaf in x]))) for x in known])
    if known.batches is not None:
        return Table(known.columns, known.rows)
    count = len(known) * count_rows([column.shape[1:] for column in known.columns])
    return Table([column.reshape(count, *column.shape[2:]) for column in known.used_rows()], range(count))


def unbatched(source: Stream) -> Stream:
    length, width = source.extent
    return Lazy(
        lambda _, epoch: map(_rows_of, source.pieces(None, epoch)), source, (length * max(width, 1), 1)
    )


def padded_batches(
    source: Stream, size: int, drop_remainder: bool, rows: Sequence[TensorType], fills: Element
) -> Stream:
    """Each leaf is padded to its type in `rows`, and an unknown size there to the batch's largest."""

    def padded(group: Sequence[Element]) -> Element:
        return list(map(_padded_stack, zip(*group), rows, fills))

    def make(limit: int | None, epoch: int) -> Iterator[Finite]:
        waiting: list[Element] = []
        for piece in source.pieces(None if limit is None else limit * size, epoch):
            for element in piece:
                waiting.append(element)
                if len(waiting) == size:
                    yield Listed([padded(waiting)])
                    waiting = []
        if waiting and not drop_remainder:
            yield Listed([padded(waiting)])

    length, width = source.extent
    batches = length if source.endless else -(-length // size)
    return Lazy(make, source, (batches, int(width * min(size, length))))


def _padded_stack(leaves: Sequence[np.ndarray], row: TensorType, fill: np.ndarray) -> np.ndarray:
    assert row.shape is not None
    for leaf in leaves:
        if not shape_fits([None] * len(row.shape), leaf.shape) or any(
            size is not None and found > size for size, found in zip(row.shape, leaf.shape)
        ):
            raise FedtypesValueError(
                f"an array of shape {list(leaf.shape)} cannot be padded to {row}", Code.SHAPE
            )
    largest = map(max, zip(*(leaf.shape for leaf in leaves)))
    shape = [found if size is None else size for size, found in zip(row.shape, largest)]
    dtype = np.result_type(fill.dtype, *{leaf.dtype for leaf in leaves})  # Strings differ in width.
    stack = np.full((len(leaves), *shape), fill, dtype)
    for i, leaf in enumerate(leaves):
        stack[i, ...][tuple(slice(size) for size in leaf.shape)] = leaf
    return stack
