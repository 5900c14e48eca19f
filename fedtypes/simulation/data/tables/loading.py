"""Chooses a table's columns, reads their values, and groups the rows by client."""

import collections

import attrs
import numpy as np

from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.ids import group_by_id
from fedtypes.simulation.data.tables import numerals
from fedtypes.simulation.data.tables.cells import Arrow, Cells, as_mask, pa, pc
from fedtypes.simulation.data.tables.encoding import RawTable
from fedtypes.simulation.data.tables.joining import concatenated
from fedtypes.simulation.data.tables.names import plain
from fedtypes.simulation.data.tables.options import Options
from fedtypes.simulation.data.tables.texts import as_text, read_keys, read_texts
from fedtypes.simulation.data.tables.values import Places, Values


def load(
    cells: Cells, client_column: str | None, options: Options, decimal: str | None = None
) -> tuple[tuple[str, ...], np.ndarray, RawTable]:
    """The clients' ids and sizes, and their rows in turn."""
    if decimal not in (None, ".", ","):
        raise FedtypesValueError(f'`decimal` must be "." or ",", found {decimal!r}')
    if not isinstance(client_column, str | None):
        raise FedtypesTypeError(f"`client_column` must be the name of a column, found {client_column!r}")
    places = cells.places
    client = None if client_column is None else cells.find(client_column)
    columns, options = _choose_columns(cells, client, options)
    if not len(places.rows):
        raise data_error(f"{places.source} has no rows")
    values = _read_columns(cells, columns, options, decimal)
    options = _with_text_label(options, values)
    owners = _read_owners(cells, client, options)
    client_name = client_column or ""
    table = RawTable(values, places, options)
    if options.missing == "drop":
        complete = _complete_rows({client_name: owners, **values}, places)
        owners, table = owners.take(complete), table.take(complete)
    elif owners.missing.any():
        hint = (
            f'give `missing="drop"`; if a word such as NA is an id, give `dtypes={{{client_name!r}: "str"}}`'
        )
        raise places.error(places.first(owners.missing), client_name, "the client id is missing", hint)
    ids, rows, sizes = group_by_id(owners.texts or [], owners.data)
    return tuple(i for i, size in zip(ids, sizes) if size), sizes[sizes > 0], table.take(rows)


def _read_owners(cells: Cells, client: int | None, options: Options) -> Values:
    """Each row's client: by the column at `client`, or else by its file."""
    if client is not None:
        name = cells.names[client]
        return read_keys(cells.columns[client], name, cells.places, marks=plain(name) not in options.verbatim)
    count = len(cells.places.rows)
    if not cells.clients:
        return Values(np.zeros(count, np.int32), np.zeros(count, bool), ["0"])
    files = cells.places.file_numbers()
    for i in np.flatnonzero(np.bincount(files, minlength=len(cells.clients)) == 0)[:1]:
        warn(f"{cells.places.files[i]} has no rows, and such a file makes no client", Code.DOUBTFUL_DATA)
    return Values(files, np.zeros(count, bool), list(cells.clients))


def _choose_columns(cells: Cells, client: int | None, options: Options) -> tuple[dict[str, Arrow], Options]:
    """The columns in use by the names that they will have, and the options in those names."""
    positions = {name: cells.find(name) for name in options.names}
    names = {position: name for name, position in reversed(positions.items())}
    label = [] if options.label is None else [positions[options.label]]
    if listed := options.columns or options.features:
        chosen = [positions[name] for name in listed]
    else:
        chosen = [i for i in range(len(cells.names)) if i != client and i not in label]
    if not chosen:
        raise data_error(f"{cells.places.source} has no columns but the client's and the label's")
    # A text file's header may be in any letter case, so its names are made plain where that merges none.
    spellings = collections.Counter(map(plain, cells.names))
    for i in set(chosen) - names.keys():
        name = cells.names[i]
        if not name:
            problem = f"{cells.places.source}: column {i + 1} has values and no name"
            raise data_error(problem, "name it, or list the others in `columns` or `features`")
        if spellings[plain(name)] > 1:
            cells.find(name)
        names[i] = plain(name) if cells.delimiter and spellings[plain(name)] == 1 else name
    if len({*chosen, *label}) < len(chosen) + len(label):
        raise data_error(f"{cells.places.source}: one column is chosen twice, in different spellings")
    _check_every_file_has(cells, [*chosen, *label, *([] if client is None else [client])], options)
    options = attrs.evolve(
        options,
        dtypes={names[positions[name]]: dtype for name, dtype in options.dtypes.items()},
        categorical={names[positions[name]]: items for name, items in options.categorical.items()},
        scaling={names[positions[name]]: how for name, how in options.scaling.items()},
    )
    return {names[i]: cells.columns[i] for i in [*chosen, *label]}, options


def _check_every_file_has(cells: Cells, positions: list[int], options: Options) -> None:
    """A column that a whole file lacks is more likely misspelt there than missing."""
    for i in sorted(cells.lacking.keys() & set(positions)):
        problem = f"{cells.lacking[i]} has no column {cells.names[i]!r}, which other files have"
        hint = "give all files the same columns, or list the common ones in `columns` or `features`"
        if options.missing == "error" and options.schema is None:
            raise data_error(problem, f"{hint}, or give `missing`")
        warn(f"{problem}, so its values count as missing", Code.DOUBTFUL_DATA, hint=hint)


def _read_columns(
    cells: Cells, columns: dict[str, Arrow], options: Options, decimal: str | None
) -> dict[str, Values]:
    numbers: dict[str, Arrow] = {}
    unparsed: dict[str, Arrow] = {}
    for name, column in columns.items():
        if options.is_text(name):
            if options.is_feature(name) and name not in options.categorical:
                raise FedtypesTypeError(f"the feature {name!r} is text", hint="list it in `categorical`")
            continue
        must_be_numbers = options.is_feature(name) or name in options.dtypes or name in options.scaling
        if _holds_numbers(column.type) and not (options.is_whole(name) and pa.types.is_decimal(column.type)):
            numbers[name] = column
        elif must_be_numbers or cells.delimiter:
            text = numerals.without_missing(as_text(column, name, cells.places))
            if (booleans := numerals.parse_booleans(text)) is not None:
                numbers[name] = booleans
            elif must_be_numbers or numerals.is_mostly_numbers(text):
                unparsed[name] = text
    numbers |= _parse_columns(cells, unparsed, options, decimal)
    return {
        name: _read_numbers(numbers[name], name, cells.places)
        if name in numbers
        else _read_categories(column, name, cells.places, options)
        for name, column in columns.items()
    }


def _read_categories(column: Arrow, name: str, places: Places, options: Options) -> Values:
    if name != options.label or (name not in options.categorical and plain(name) in options.verbatim):
        return read_texts(column, name, places)
    known = frozenset(options.categorical.get(name) or ())
    return read_keys(column, name, places, marks=plain(name) not in options.verbatim, known=known)


def _parse_columns(
    cells: Cells, columns: dict[str, Arrow], options: Options, decimal: str | None
) -> dict[str, Arrow]:
    """Files with another delimiter may have another decimal mark too, so each section has its own."""
    pieces: dict[str, list[Arrow]] = {name: [] for name in columns}
    start = 0
    for delimiter, count in cells.sections or [(cells.delimiter, len(cells.places.rows))]:
        rows = slice(start, start := start + count)
        texts, places = {name: text[rows] for name, text in columns.items() if count}, cells.places.take(rows)
        mark = decimal or numerals.find_decimal(texts, delimiter, places)
        for name, text in texts.items():
            pieces[name].append(_parse(text, name, places, mark, options.is_whole(name)))
    joined = {name: concatenated(pieces[name], name, cells.places.source) for name in columns}
    return {
        name: x if _holds_numbers(x.type) else numerals.parse_numbers(x, ".", options.is_whole(name))
        for name, x in joined.items()
    }


def _parse(text: Arrow, name: str, places: Places, decimal: str, is_whole: bool) -> Arrow:
    numbers = numerals.parse_numbers(text, decimal, is_whole)
    if numbers.null_count > text.null_count:
        row = places.first(as_mask(pc.and_(numbers.is_null(), text.is_valid())))
        marks = [mark for mark in ".," if numerals.is_number(text[row : row + 1], mark)]
        if decimal in marks:
            raise places.error(row, name, f"{text[row].as_py()!r} is not an integer of 64 bits")
        hint = (
            f"the decimal mark is taken to be {decimal!r}: use one throughout, or give `decimal`"
            if marks
            else "correct it, or list the column in `categorical`, or give it the dtype `str`"
        )
        raise places.error(row, name, f"{text[row].as_py()!r} is not a number", hint)
    return numbers


def _is_list(type_: Arrow) -> bool:
    return bool(
        pa.types.is_list(type_) or pa.types.is_large_list(type_) or pa.types.is_fixed_size_list(type_)
    )


def _holds_numbers(type_: Arrow) -> bool:
    if _is_list(type_):
        return _holds_numbers(type_.value_type)
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return any(is_kind(type_) for is_kind in kinds)


def _read_numbers(column: Arrow, name: str, places: Places) -> Values:
    """A column of lists, which must have one length, gives a matrix."""
    shape = [len(column)]
    while _is_list(column.type):
        lengths = pc.fill_null(pc.list_value_length(column), -1).to_numpy().reshape(shape)
        if (uneven := lengths != max(lengths.flat[0], 1)).any():
            raise places.error(places.first(uneven), name, "the list is empty, or not as long as the first")
        shape.append(lengths.flat[0])
        column = pc.list_flatten(column)
    if pa.types.is_decimal(column.type) or pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
    missing = as_mask(column.is_null(nan_is_null=True))
    data = column.fill_null(pa.scalar(0).cast(column.type)).to_numpy(zero_copy_only=False)
    values = Values(data.reshape(shape), missing.reshape(shape))
    if (infinite := np.isinf(values.data)).any():
        raise places.error(places.first(infinite), name, "the number is infinite")
    return values


def _with_text_label(options: Options, values: dict[str, Values]) -> Options:
    """A label that is text is categorical, unless it is declared to be `str`."""
    label = options.label
    if label is None or label in options.dtypes or values[label].texts is None:
        return options
    return attrs.evolve(options, categorical={label: None, **options.categorical})


def _complete_rows(columns: dict[str, Values], places: Places) -> np.ndarray:
    gaps = np.array([values.incomplete_rows() for values in columns.values()])
    incomplete = np.asarray(gaps.any(axis=0))
    if incomplete.any():
        row = places.first(incomplete)
        place = places.describe(row, list(columns)[gaps[:, row].argmax()])
        if incomplete.all():
            raise data_error(f"{place}: the value is missing, and no row is complete")
        warn(
            f"{place}: the value is missing; dropped {incomplete.sum()} of {len(incomplete)} rows for that",
            Code.DOUBTFUL_DATA,
        )
    return np.flatnonzero(~incomplete)
