"""The format of a checkpoint.

`NAME.safetensors` has one tensor for each leaf of the state, and a header with the state's type and the
kind of each leaf. The elements of sequences lie beside it in `NAME.partN.safetensors`, a bounded number
of bytes to each, so that they need not fit in memory. The main file comes last, with their checksums.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.containers import tree_leaves, tree_map
from fedtypes.core.data.streams import Element
from fedtypes.core.language.arguments import to_leaves
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.language.sequence_value import to_stream
from fedtypes.core.language.tensors import to_tensor
from fedtypes.core.language.values import type_of
from fedtypes.core.shared import share_like
from fedtypes.core.types import FederatedType, SequenceType, Type, parse_type
from fedtypes.core.types.leaves import leaf_paths, leaf_types, replace_leaves, unflatten
from fedtypes.core.types.relations import check_assignable
from fedtypes.program.sources import FederatedDataSourceIterator
from fedtypes.program.state.migrations import (
    with_added_fields,
    with_widened_floats,
    without_added_fields,
    without_frozen_updates,
)
from fedtypes.program.state.tensor_files import DamagedFileError, read_tensors, write_tensors

_PART_BYTES = 64 << 20
_ARRAY_OVERHEAD = 128  # About what Python needs for an array, however small.
_PYTHON_SCALARS = (bool, int, float, str)


class LazySequence:
    """A sequence in a state that is saved and loaded piece by piece. `elements()` starts a pass over it."""

    def __init__(self, element_type: Type, elements: Callable[[], Iterable[Any]]) -> None:
        self.type_signature, self._elements = SequenceType(element_type), elements

    def __iter__(self) -> Iterator[Any]:
        return iter(self._elements())


def write_checkpoint(path: Path, state: Any) -> None:
    """Saves a struct of tensors, Python scalars, bytes, sequences and data source iterators."""
    state = _without_iterators(state)
    type_ = type_of(state)
    kinds, tensors = [], {}
    parts: list[str] = []
    for name, leaf, leaf_type in zip(_names(type_), tree_leaves(state), leaf_types(type_), strict=True):
        if isinstance(leaf_type, SequenceType):
            first = len(parts)
            for chunk in _chunks(leaf, leaf_type.element):
                parts.append(_write_part(_part_path(path, len(parts)), chunk))
            kind, tensors[name] = "sequence", np.arange(first, len(parts), dtype=np.int64)
        else:
            kind, tensors[name] = _encode(leaf)
        kinds.append(kind)
    write_tensors(path, tensors, type=str(type_), kinds=kinds, parts=parts)


def check_checkpoint(path: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and the header of the main file, if it and all its parts are intact."""
    tensors, header = read_tensors(path)
    if "parts" not in header:
        raise DamagedFileError(f"{path} is damaged, or is no checkpoint: it lacks the header of one")
    for number, checksum in enumerate(header["parts"]):
        if read_tensors(_part_path(path, number))[1].get("sha256") != checksum:
            raise DamagedFileError(f"{_part_path(path, number)} belongs to another checkpoint")
    return tensors, header


def read_checkpoint(path: Path, structure: Any) -> Any:
    """The state, in the containers of `structure`, which is a type or a value like the one that was saved."""
    tensors, header = check_checkpoint(path)
    found = parse_type(header["type"])
    earlier, absent = without_added_fields(structure, found)
    return with_added_fields(_read_state(path, tensors, header["kinds"], found, earlier), structure, absent)


def _read_state(
    path: Path, tensors: dict[str, np.ndarray], kinds: list[str], found: Type, structure: Any
) -> Any:
    is_type = isinstance(structure, Type)
    expected = _unplaced(structure) if is_type else type_of(_without_iterators(structure))
    stored = list(zip(_names(found), kinds))
    found, kept = without_frozen_updates(found, expected, [tensors[name] for name, _ in stored])
    check_assignable(expected, with_widened_floats(found, expected), f"{path} holds a state of another type")
    models = leaf_types(expected) if is_type else tree_leaves(structure)
    leaves = []
    for (name, kind), model, type_ in zip(itertools.compress(stored, kept), models, leaf_types(expected)):
        if isinstance(type_, SequenceType):
            lazy = _lazy_sequence([_part_path(path, number) for number in tensors[name]], type_.element)
            leaves.append(lazy if isinstance(model, LazySequence) else _dataset(lazy))
        else:
            leaves.append(_like(model, _decode(kind, tensors[name]), type_, name))
    return unflatten(expected, leaves)


def _without_iterators(state: Any) -> Any:
    return tree_map(lambda x: x.to_bytes() if isinstance(x, FederatedDataSourceIterator) else x, state)


def _unplaced(type_: Type) -> Type:
    return replace_leaves(lambda part: part.member if isinstance(part, FederatedType) else part, type_)


def _names(type_: Type) -> list[str]:
    """Paths alone could collide, since a field may be named `a.b`."""
    return [f"{index}:{path}" for index, path in enumerate(leaf_paths(type_))]


def _encode(leaf: Any) -> tuple[str, np.ndarray]:
    if isinstance(leaf, bytes):
        return "bytes", np.frombuffer(leaf, np.uint8)
    if type(leaf) in _PYTHON_SCALARS:
        return "python", _to_json(leaf)
    array = to_tensor(leaf, type_of(leaf), "")
    if array.dtype.kind == "U":
        return "text", _to_json({"shape": array.shape, "items": array.ravel().tolist()})
    return "tensor", array


def _to_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def _decode(kind: str, tensor: np.ndarray) -> Any:
    if kind in ("tensor", "bytes"):
        return tensor if kind == "tensor" else tensor.tobytes()
    value = json.loads(tensor.tobytes())
    return np.array(value["items"], str).reshape(value["shape"]) if kind == "text" else value


def _like(model: Any, value: Any, type_: Any, name: str) -> Any:
    """A leaf comes back as the kind of Python object that stands in its place in the structure."""
    if isinstance(model, FederatedDataSourceIterator):
        return model.from_bytes(value)
    if isinstance(value, bytes):
        return value
    if type(model) in _PYTHON_SCALARS:
        return value.item() if isinstance(value, np.ndarray) else value
    array = share_like(to_tensor(value, type_, name), model)
    return array if array.ndim else array[()]


def _part_path(path: Path, number: int) -> Path:
    return path.with_suffix(f".part{number}{path.suffix}")


def _chunks(elements: Iterable[Any], element_type: Type) -> Iterator[list[Element]]:
    chunk: list[Element] = []
    size = 0
    for element in elements:
        chunk.append(to_leaves(element, element_type))
        size += sum(leaf.nbytes + _ARRAY_OVERHEAD for leaf in chunk[-1])
        if size >= _PART_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _write_part(path: Path, chunk: Sequence[Element]) -> str:
    """Elements may differ in shape, so each column is stored flat, with the shapes beside it."""
    kinds, tensors = [], {}
    for index, column in enumerate(zip(*chunk)):
        kind, tensors[f"{index}:values"] = _encode(np.concatenate([x.ravel() for x in column]))
        tensors[f"{index}:shapes"] = _to_json([x.shape for x in column])
        kinds.append(kind)
    return write_tensors(path, tensors, kinds=kinds, length=len(chunk))


def _read_part(path: Path) -> Iterator[Element]:
    tensors, header = read_tensors(path)
    columns = []
    for index, kind in enumerate(header["kinds"]):
        values, shapes = (
            _decode(kind, tensors[f"{index}:values"]),
            _decode("python", tensors[f"{index}:shapes"]),
        )
        pieces = np.split(values, np.cumsum([math.prod(shape) for shape in shapes]))
        columns.append([piece.reshape(shape).copy()[()] for piece, shape in zip(pieces, shapes)])
    return ([column[row] for column in columns] for row in range(header["length"]))


def _lazy_sequence(parts: Sequence[Path], element_type: Type) -> LazySequence:
    types: list[Any] = list(leaf_types(element_type))

    def element(leaves: Element) -> Any:
        widened = [x.astype(t.dtype) if x.dtype == np.float16 else x for x, t in zip(leaves, types)]
        return unflatten(element_type, widened)

    return LazySequence(element_type, lambda: (element(x) for part in parts for x in _read_part(part)))


def _dataset(sequence: LazySequence) -> Dataset:
    return Dataset(sequence.type_signature.element, to_stream(sequence, sequence.type_signature, ""))
