"""Reads tables whose columns have types: Parquet files and data frames."""

from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike, reading
from fedtypes.simulation.data.tables.cells import Cells, pa
from fedtypes.simulation.data.tables.values import Places


def read_parquet(path: PathLike) -> Cells:
    """The cells of a Parquet file, or of a folder of them."""
    with reading(path) as file:
        file.stat()  # PyArrow's own error for a missing file gives no reason.
        try:
            table = require("pyarrow.parquet", "data").read_table(
                file.resolve(), partitioning=_partitioning(file)
            )
        except pa.ArrowException as error:
            raise data_error(f"cannot read {path} as Parquet: {error}") from error
    return _cells(table, str(path))


def _partitioning(root: Path) -> Any:
    """Folders named `key=value` hold columns. They are text: PyArrow would read the id `007` as 7."""
    folders = (path.name for path in sorted(root.rglob("*=*")) if path.is_dir()) if root.is_dir() else ()
    keys = {name.split("=")[0]: pa.string() for name in folders}
    return require("pyarrow.dataset", "data").partitioning(pa.schema(keys), flavor="hive") if keys else None


def read_frame(frame: Any) -> Cells:
    """The cells of a pandas, Polars or Arrow table, or of a dict of columns."""
    try:
        table = pa.table(frame)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise FedtypesTypeError(f"cannot read this {type(frame).__name__} as a table: {error}") from error
    return _cells(table, "the data frame")


def _cells(table: Any, source: str) -> Cells:
    # pandas stores an index that has no name as a column, once it is no longer a range.
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns = [table.column(i) for i in kept]
    columns = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in columns]
    return Cells([table.field(i).name for i in kept], columns, Places(source, np.arange(table.num_rows)))
