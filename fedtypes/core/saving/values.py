"""Arrays, constant datasets and unknown sizes in a file."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedtypes.core.data import streams
from fedtypes.core.graph import dims
from fedtypes.core.graph.dims import Atom, Call, Dim, Symbol
from fedtypes.core.graph.nodes import Shaped, Var
from fedtypes.core.saving.validation import (
    MAX_FILE_BYTES,
    MAX_NODES,
    MAX_SIZE_FACTORS,
    MAX_SIZE_TERMS,
    check_limit,
    count,
    expect,
    integer,
    invalid,
    item,
)
from fedtypes.core.types.classes import DTYPES, STRING, to_dtype


def write_dtype(dtype: Any) -> str:
    dtype = to_dtype(dtype)
    return "str" if dtype == STRING else dtype.name


def read_dtype(saved: Any) -> np.dtype[Any]:
    if expect(saved, str) not in DTYPES:
        raise invalid(f"{saved[:40]!r} is not a dtype")
    return DTYPES[saved]


class Arrays:
    """The bytes of a file's arrays, little-endian and in C order. Strings are UTF-32, as in NumPy."""

    def __init__(self, content: bytes | memoryview = b"") -> None:
        self._content = content
        self._chunks: dict[bytes, int] = {}  # Each distinct content is stored once.
        self._length = 0
        self._read: dict[tuple[Any, ...], np.ndarray] = {}
        self._bytes_read = 0

    def content(self) -> bytes:
        """All that was written."""
        return b"".join(self._chunks)

    def write(self, array: np.ndarray) -> dict[str, Any]:
        chunk = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
        if chunk not in self._chunks:
            self._chunks[chunk] = self._length
            self._length += len(chunk)
        saved = {"dtype": write_dtype(array.dtype), "shape": list(array.shape), "offset": self._chunks[chunk]}
        return saved | {"width": array.dtype.itemsize // 4} if array.dtype.kind == "U" else saved

    def read(self, saved: Any) -> np.ndarray:
        dtype = read_dtype(saved["dtype"])
        if dtype == STRING:
            dtype = np.dtype((np.str_, integer(saved["width"], 1)))
        key = dtype, tuple(map(count, expect(saved["shape"], list))), count(saved["offset"])
        if key not in self._read:
            self._read[key] = self._copy(*key)
        return self._read[key]

    def _copy(self, dtype: np.dtype[Any], shape: tuple[int, ...], offset: int) -> np.ndarray:
        length = math.prod(shape) * dtype.itemsize
        self._bytes_read += length
        check_limit(self._bytes_read, MAX_FILE_BYTES, "bytes")
        if offset + length > len(self._content):
            raise invalid("an array lies outside the file")
        chunk = self._content[offset : offset + length]
        if dtype.kind in "bU" and length:  # Not all of their bit patterns are values.
            unit, largest = ("u1", 1) if dtype.kind == "b" else ("<u4", 0x10FFFF)
            if np.frombuffer(chunk, unit).max() > largest:
                raise invalid(f"an array holds what is no {write_dtype(dtype)}")
        array = np.frombuffer(chunk, dtype.newbyteorder("<")).astype(dtype).reshape(shape)
        array.flags.writeable = False
        return array

    def write_stream(self, stream: streams.Stream) -> list[Any]:
        """The elements, with each run of equal shapes stacked."""
        if stream.endless or stream.is_long or stream.varies:
            raise invalid(
                "it holds a constant dataset that is very long, shuffled or endless: "
                "call `range`, `shuffle` and `repeat` inside the computation"
            )
        groups = itertools.groupby(stream, lambda element: [leaf.shape for leaf in element])
        runs = (list(run) for _, run in groups)
        return [{"length": len(run), "columns": [self.write(np.stack(c)) for c in zip(*run)]} for run in runs]

    def read_stream(self, saved: Any) -> streams.Finite:
        tables = []
        for run in expect(saved, list):
            length, columns = count(run["length"]), list(map(self.read, expect(run["columns"], list)))
            if any(column.shape[:1] != (length,) for column in columns):
                raise invalid("the columns of a dataset differ in length")
            tables.append(streams.Table(columns, range(length)))
        if len(tables) == 1:
            return tables[0]
        check_limit(sum(map(len, tables)), MAX_NODES, "elements in a dataset of several shapes")
        return streams.Listed([element for table in tables for element in table])


class Sizes:
    """The unknown sizes that one graph may use, which a file names by position.

    They are those of the graphs around it, and then its own in the order in which they first appear.
    """

    def __init__(self, outer: "Sizes | None" = None) -> None:
        self._symbols: list[Symbol] = [] if outer is None else list(outer._symbols)
        self._positions: dict[Symbol, int] = {} if outer is None else dict(outer._positions)

    def add(self, variables: Iterable[Var]) -> None:
        """Takes in the sizes that these parameters or results introduce."""
        for var in variables:
            for size in var.type.shape if isinstance(var.type, Shaped) else ():
                if (symbol := dims.as_symbol(size)) and symbol not in self._positions:
                    self._positions[symbol] = len(self._symbols)
                    self._symbols.append(symbol)

    def write(self, size: Dim) -> Any:
        """A number, or a list of terms: each a coefficient and then its factors.

        A factor is a symbol's position, or a call: a function's name and two sizes. Calls within calls may be
        shared, so such a size is a table of `calls` and its `terms`, where `[i]` stands for call `i`.
        """
        calls = dims.calls(size)
        if not calls or calls[-1].depth == 1:
            return self._write_terms(size, {})
        rows: dict[Call, int] = {}
        table: list[Any] = []
        for _, level in itertools.groupby(calls, key=lambda call: call.depth):
            written = [(self._write_atom(call, rows), call) for call in level]
            for row, call in sorted(written, key=lambda pair: str(pair[0])):
                rows[call] = len(table)
                table.append(row)
        return {"calls": table, "terms": self._write_terms(size, rows)}

    def _write_terms(self, size: Dim, rows: dict[Call, int]) -> Any:
        if not isinstance(size, dims.Poly):
            return int(size)
        # In an order that does not depend on the symbols' names, which differ from process to process.
        terms = [
            [scale, *sorted((self._write_atom(atom, rows) for atom in atoms), key=str)]
            for atoms, scale in size.terms
        ]
        return sorted(terms, key=str)

    def _write_atom(self, atom: Atom, rows: dict[Call, int]) -> Any:
        if isinstance(atom, Call):
            if atom in rows:
                return [rows[atom]]
            return [atom.function, self._write_terms(atom.left, rows), self._write_terms(atom.right, rows)]
        if atom not in self._positions:
            raise invalid("it uses an unknown size of the computation around it")
        return self._positions[atom]

    def read(self, saved: Any) -> Dim:
        table: list[Dim] = []
        if isinstance(saved, dict):
            check_limit(len(expect(saved["calls"], list)), MAX_SIZE_FACTORS, "factors in a shape")
            for row in saved["calls"]:
                table.append(self._read_factor(row, table))
            saved = saved["terms"]
        return self._read_terms(saved, table)

    def _read_terms(self, saved: Any, table: list[Dim]) -> Dim:
        if not isinstance(saved, list):
            return integer(saved)
        check_limit(len(saved), MAX_SIZE_TERMS, "terms in a shape")
        total: Dim = 0
        for scale, *atoms in saved:
            check_limit(len(atoms), MAX_SIZE_TERMS, "factors in a term")
            factors = tuple(self._read_factor(atom, table) for atom in atoms)
            check_limit(math.prod(len(dims.terms(f)) for f in factors), MAX_SIZE_TERMS, "terms in a shape")
            total += integer(scale) * dims.product(factors)
        return total

    def _read_factor(self, saved: Any, table: list[Dim]) -> Dim:
        if not isinstance(saved, list):
            return dims.of(item(self._symbols, saved))
        if len(saved) == 1:
            return item(table, saved[0])
        function, left, right = saved
        if expect(function, str) not in dims.FUNCTIONS:
            raise invalid(f"{function[:40]!r} is no function of sizes")
        # Simplified as type rules simplify it today, so that it equals the sizes that they infer.
        return dims.FUNCTIONS[function](self._read_terms(left, table), self._read_terms(right, table))
