"""Reads columns of text: categories, labels and client ids."""

import unicodedata
from collections.abc import Collection, Iterable

import numpy as np

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.marks import missing_among, trimmed
from fedtypes.simulation.data.tables.cells import Arrow, pa, pc
from fedtypes.simulation.data.tables.values import Places, Values


def as_text(column: Arrow, name: str, places: Places) -> Arrow:
    """A column of any type as strings."""
    try:
        if pa.types.is_floating(column.type):
            # pandas keeps whole numbers as floats once one is missing, and Arrow writes large ones as 1e+10.
            column = pc.if_else(pc.is_nan(column), None, column)
            if pc.all(pc.equal(column, pc.floor(column))).as_py():
                column = column.cast(pa.int64())
        return column.cast(pa.string())
    except pa.ArrowException as error:
        raise data_error(
            f"{places.source}, column {name!r}: cannot read {column.type} as text: {error}"
        ) from error


def read_texts(column: Arrow, name: str, places: Places) -> Values:
    """Texts that differ only in how their accents are stored are the same. The empty one is missing."""
    texts, data = _distinct(column, name, places)
    return _numbered(texts, data)


def read_keys(
    column: Arrow, name: str, places: Places, *, marks: bool, known: Collection[str] = ()
) -> Values:
    """Ids or labels, in which blanks make no difference. Those that are `known` stay as they are.

    Args:
        marks: Whether words such as `NA` stand for a missing one.
    """
    texts, data = _distinct(column, name, places)
    texts = [text if text in known else trimmed(text) for text in texts]
    missing = missing_among(texts).difference(known) if marks else set()
    return _numbered(("" if text in missing else text for text in texts), data)


def _distinct(column: Arrow, name: str, places: Places) -> tuple[list[str], np.ndarray]:
    """The different texts, and for each row the position of its own."""
    encoded = as_text(column, name, places).fill_null("").dictionary_encode().combine_chunks()
    texts = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    return texts, encoded.indices.to_numpy()


def _numbered(texts: Iterable[str], data: np.ndarray) -> Values:
    positions = {"": 0}
    numbers = np.array([positions.setdefault(text, len(positions)) for text in texts], np.int32)[data]
    return Values(numbers, numbers == 0, list(positions))
