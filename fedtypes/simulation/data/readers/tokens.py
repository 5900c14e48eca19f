"""Characters as tokens."""

from collections.abc import Sequence

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.data.common import data_error


def tokenize(texts: Sequence[str] | np.ndarray, vocabulary: str | None, source: str) -> np.ndarray:
    """A row of int32 for each text, padded with 0.

    A token is the character's code point, or with a `vocabulary` its position there, counted from 1.
    """
    points = np.array(texts, str)[:, None].view(np.int32)
    if vocabulary is None:
        return points
    if not isinstance(vocabulary, str) or not vocabulary or len(set(vocabulary)) < len(vocabulary):
        raise FedtypesValueError(
            f"`vocabulary` must be a text that has each character once, found {vocabulary!r}"
        )
    known = [0, *map(ord, vocabulary)]
    table = np.full(max(*known, points.max(initial=0)) + 1, -1, np.int32)
    table[known] = np.arange(len(known))
    tokens: np.ndarray = table[points]
    if (unknown := np.unique(points[tokens < 0])).size:
        raise data_error(f"{source} has characters that the vocabulary lacks: {''.join(map(chr, unknown))!r}")
    return tokens
