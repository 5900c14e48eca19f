"""What TensorBoard draws."""

from typing import NamedTuple

import numpy as np


class Histogram(NamedTuple):
    """Counts between edges, of which there is one more."""

    edges: np.ndarray
    counts: np.ndarray

    @staticmethod
    def of_counts(counts: np.ndarray, first: int = 0) -> "Histogram":
        """One bar for each integer from `first` on."""
        return Histogram(first - 0.5 + np.arange(len(counts) + 1), counts)

    @staticmethod
    def of_values(values: np.ndarray, bars: int = 30) -> "Histogram":
        """The finite ones of `values`. Integers of a small range get a bar each."""
        finite = values[np.isfinite(values)].astype(np.float64)
        if finite.size and np.ptp(finite) < bars and (finite % 1 == 0).all():
            return Histogram.of_counts(np.bincount((finite - finite.min()).astype(int)), int(finite.min()))
        low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
        edges = np.linspace(low, high, bars + 1)
        return Histogram(edges, np.histogram(finite, edges)[0])


class Point(NamedTuple):
    """One point of one chart."""

    tag: str
    step: int
    value: float | Histogram
