"""Joins the files of a folder into one table. Columns are matched by name, in any order."""

import collections
import itertools
from collections.abc import Sequence

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.tables.cells import Arrow, Cells, pa
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.values import Places


def join(parts: Sequence[Cells], source: str) -> Cells:
    """The rows of all parts in turn. A column that a part lacks is missing in its rows."""
    keys = _keys(parts)
    names: dict[tuple[str, int], str] = {}
    for part, own in zip(parts, keys):
        names |= {key: name for key, name in zip(own, part.names) if key not in names}
    by_key = [dict(zip(own, part.columns)) for part, own in zip(parts, keys)]
    columns, lacking = [], {}
    for key, name in names.items():
        pieces = [own[key] if key in own else _nulls(part) for part, own in zip(parts, by_key)]
        columns.append(concatenated(pieces, name, source))
        if absent := [part for part, own in zip(parts, by_key) if key not in own and len(part.places.rows)]:
            lacking[len(columns) - 1] = absent[0].places.source
    runs = itertools.groupby(parts, lambda part: part.delimiter)
    sections = tuple((mark, sum(len(part.places.rows) for part in run)) for mark, run in runs)
    places = Places.of_files(source, [part.places for part in parts])
    return Cells(list(names.values()), columns, places, parts[0].delimiter, sections, lacking)


def concatenated(pieces: Sequence[Arrow], name: str, source: str) -> Arrow:
    """One column, of a type that holds every piece exactly. If there is no other, that is text."""
    if len({piece.type for piece in pieces}) == 1:
        return pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks], pieces[0].type)
    tables = [pa.table({"values": piece}) for piece in pieces]
    try:
        return pa.concat_tables(tables, promote_options="permissive").column(0)
    except pa.ArrowException as error:
        try:
            return pa.concat_tables(x.cast(pa.schema({"values": pa.string()})) for x in tables).column(0)
        except pa.ArrowException:
            raise data_error(f"{source}, column {name!r}: the files differ in its type: {error}") from error


def _nulls(part: Cells) -> Arrow:
    return pa.chunked_array([pa.nulls(len(part.places.rows))])


def _keys(parts: Sequence[Cells]) -> list[list[tuple[str, int]]]:
    """What identifies each part's columns. Spelling matters only where it tells those of one part apart."""
    counts = [collections.Counter(map(plain, part.names)) for part in parts]
    shared = {key for count in counts for key, times in count.items() if times > 1}
    keys = []
    for part in parts:
        names = [name if plain(name) in shared else plain(name) for name in part.names]
        keys.append(
            [(name, names[:i].count(name) if plain(name) in shared else 0) for i, name in enumerate(names)]
        )
    return keys
