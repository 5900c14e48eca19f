"""Reads tables whose columns have types: Parquet files and data frames."""

from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesTypeError
from fedtypes.core.extras import require
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import PathLike, reading
from fedtypes.simulation.data.tables.cells import Arrow, Cells, pa
from fedtypes.simulation.data.tables.joining import join
from fedtypes.simulation.data.tables.values import Places


def read_parquet(path: PathLike) -> Cells:
    """The cells of a Parquet file, or of a folder of them."""
    with reading(path) as file:
        file.stat()  # PyArrow's own error for a missing file gives no reason.
        datasets = require("pyarrow.dataset", "data")
        try:
            found = datasets.dataset(file.resolve(), format="parquet", partitioning=_partitioning(file))
            if not file.is_dir():
                return cells_of(found.to_table(), str(path))
            parts = [_read_fragment(fragment) for fragment in found.get_fragments()]
        except pa.ArrowException as error:
            raise data_error(f"cannot read {path} as Parquet: {error}") from error
    if not parts:
        raise data_error(f"{path} has no Parquet files")
    return join(parts, str(path))


def _read_fragment(fragment: Any) -> Cells:
    """One file with all its own columns, and those that its folders name."""
    table = fragment.to_table()
    keys = require("pyarrow.dataset", "data").get_partition_keys(fragment.partition_expression)
    for name in sorted(keys.keys() - set(table.column_names), key=lambda key: fragment.path.find(f"/{key}=")):
        table = table.append_column(name, pa.repeat(pa.scalar(keys[name], pa.string()), table.num_rows))
    return cells_of(table, fragment.path)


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
    return cells_of(table, "the data frame")


def cells_of(table: Any, source: str) -> Cells:
    """The cells of an Arrow table."""
    # pandas stores an index that has no name as a column, once it is no longer a range.
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns = [_decoded(table.column(i)) for i in kept]
    return Cells([table.field(i).name for i in kept], columns, Places(source, np.arange(table.num_rows)))


def _decoded(column: Arrow) -> Arrow:
    """With the values in place of categories. Polars holds text as views, which PyArrow cannot index."""
    is_encoded = pa.types.is_dictionary(column.type)
    type_ = column.type.value_type if is_encoded else column.type
    if pa.types.is_string_view(type_):
        type_ = pa.large_string()
    if not is_encoded:
        return column.cast(type_) if type_ != column.type else column
    return pa.chunked_array([x.dictionary.cast(type_).take(x.indices) for x in column.chunks], type_)
