"""Batches that take each example independently, as the accountant of DP-SGD assumes."""

from typing import Any

import numpy as np

from fedtypes.core.data.streams import Table
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.core.language.datasets.dataset import Dataset


def poisson_plan(examples: int, batch_size: int, epochs: int) -> tuple[float, int]:
    """The probability that a batch takes an example, and the number of batches."""
    if not examples:
        return 0.0, 0
    return min(1.0, batch_size / examples), epochs * max(1, round(examples / batch_size))


def poisson_batches(dataset: Dataset, batch_size: int, epochs: int, seed: int) -> Dataset:
    """A view of the dataset's rows in such batches, of which some may be empty."""
    rows = dataset._stream.finite()
    probability, count = poisson_plan(len(rows), batch_size, epochs)
    if not count:
        return dataset.batch(batch_size)
    if not isinstance(rows, Table) or rows.batches is not None:
        raise FedtypesValueError("Poisson batches are made of single examples of one shape", Code.SHAPE)
    # Of all pairs of a batch and an example, so many are taken, and any set of that size is as likely.
    generator, pairs = np.random.default_rng(seed), count * len(rows)
    taken = np.sort(generator.choice(pairs, generator.binomial(pairs, probability), replace=False))
    offsets = np.searchsorted(taken, np.arange(count + 1) * len(rows))
    picked: Any = rows.select(taken % len(rows))
    return Dataset(dataset.batch(batch_size).element_type, Table(rows.columns, picked.rows, offsets))
