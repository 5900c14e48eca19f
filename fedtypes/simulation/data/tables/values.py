"""A table's values: read and checked, and not yet filled, scaled or numbered."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.data.common import data_error

_ROWS_PER_FILE = 2**40


@attrs.frozen(eq=False)
class Places:
    """Where rows come from, for messages.

    Attributes:
        rows: Each row's number in `source`. In a folder, the number also tells the row's file.
        files: Those of `source`, if it is a folder.
    """

    source: str
    rows: np.ndarray
    files: tuple[str, ...] = ()

    @staticmethod
    def of_files(folder: str, files: Sequence[Places]) -> Places:
        """The rows of one file after another."""
        rows = [file.rows.astype(np.int64) + i * _ROWS_PER_FILE for i, file in enumerate(files)]
        return Places(folder, np.concatenate(rows), tuple(file.source for file in files))

    def file_numbers(self) -> np.ndarray:
        """For each row, the position of its file."""
        return np.asarray(self.rows // _ROWS_PER_FILE)

    def take(self, rows: np.ndarray | slice) -> Places:
        return Places(self.source, self.rows[rows], self.files)

    def describe(self, row: int, column: str) -> str:
        file, number = divmod(int(self.rows[row]), _ROWS_PER_FILE)
        return f"{self.files[file] if self.files else self.source}, row {number}, column {column!r}"

    def first(self, faulty: np.ndarray) -> int:
        """Of the rows with a `faulty` value, the one that comes first in the source."""
        rows = np.nonzero(faulty)[0]
        return int(rows[self.rows[rows].argmin()])

    def error(self, row: int, column: str, problem: str, hint: str | None = None) -> FedtypesValueError:
        return data_error(f"{self.describe(row, column)}: {problem}", hint)


@attrs.frozen(eq=False)
class Values:
    """One column: numbers, or positions in `texts`. `data` means nothing where it is `missing`."""

    data: np.ndarray
    missing: np.ndarray
    texts: list[str] | None = None

    def take(self, rows: np.ndarray) -> Values:
        data = self.data.take(rows, axis=0)
        return Values(
            data, self.missing[rows] if self.missing.any() else np.zeros(data.shape, bool), self.texts
        )

    def present(self) -> np.ndarray:
        return self.data[~self.missing] if self.missing.any() else self.data

    def incomplete_rows(self) -> np.ndarray:
        return np.asarray(self.missing.any(axis=tuple(range(1, self.missing.ndim))))
