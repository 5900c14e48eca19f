"""Reads the JSON files of the LEAF benchmark, such as FEMNIST and Shakespeare."""

import collections
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.dtypes import narrowed
from fedtypes.simulation.data.readers.charsets import read_utf8
from fedtypes.simulation.data.readers.files import PathLike, reading
from fedtypes.simulation.data.readers.tokens import tokenize

Examples = dict[str, np.ndarray]


def read_leaf(
    path: PathLike, vocabulary: str | None, encoding: str | None = None
) -> tuple[Examples, list[str], list[int]]:
    """The examples in a file or a folder of files, user after user, with the users' names and sizes."""
    with reading(path) as root:
        files = sorted([*root.glob("*.json"), *root.glob("*.json.gz")]) if root.is_dir() else [root]
    if not files:
        raise data_error(f"{path} has no JSON files", "give LEAF's `train` or `test` folder")
    users: list[str] = []
    sizes: list[int] = []
    parts: list[Examples] = []
    for file in files:
        for user, fields in _read_users(file, encoding).items():
            users.append(user)
            sizes.append(len(fields["y"]))
            if fields["y"]:
                parts.append(_as_arrays(fields, f"{file}, user {user!r}", parts[0] if parts else None))
    if not parts:
        raise data_error(f"{path} has no examples")
    x, y = (np.concatenate([part[name] for part in parts]) for name in "xy")
    if x.dtype.kind == y.dtype.kind == "U" and x.ndim == y.ndim == 1:
        x, y = (tokenize(texts, vocabulary, str(path)) for texts in (x, y))
        y = y[:, 0] if y.shape[1] == 1 else y
    return {"x": narrowed(x), "y": narrowed(y)}, users, sizes


def _read_users(file: Path, encoding: str | None) -> dict[str, dict[str, list[Any]]]:
    content = read_utf8(file, encoding)
    try:
        document = json.loads(content, object_pairs_hook=functools.partial(_unique_keys, file))
    except json.JSONDecodeError as error:
        raise data_error(
            f"{file}, row {error.lineno}, column {error.colno}: not JSON: {error.msg}"
        ) from error
    match document:
        case {"users": list(listed), "user_data": dict(users)}:
            names = [str(name) for name in listed]
        case _:
            raise data_error(f"{file} is not in LEAF's format, which has `users` and `user_data`")
    if odd := sorted(users.keys() ^ set(names)):
        raise data_error(f"{file}, user {odd[0]!r}: it is in only one of `users` and `user_data`")
    counts = document.get("num_samples")
    promised = dict(zip(names, counts)) if isinstance(counts, list) else {}
    for user, fields in users.items():
        match fields:
            case {"x": list(x), "y": list(y)} if len(x) == len(y):
                if promised.get(user, len(y)) != len(y):
                    raise data_error(
                        f"{file}, user {user!r}: `num_samples` is {promised[user]!r}, not {len(y)}"
                    )
            case _:
                raise data_error(f"{file}, user {user!r}: expected the lists `x` and `y`, of one length")
    return users


def _unique_keys(file: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object. Python's own reader would keep the last of two equal keys, and lose a user."""
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise data_error(f"{file} has the key {key!r} twice in one object")
    return dict(pairs)


def _as_arrays(fields: dict[str, list[Any]], place: str, first: Examples | None) -> Examples:
    """One user's examples, which must be like those of the `first`."""
    arrays = {name: _as_array(fields[name], f"{place}, field {name!r}") for name in "xy"}
    for name, array in arrays.items():
        if first is not None and _kind(array) != _kind(first[name]):
            raise data_error(f"{place}, field {name!r}: expected {_kind(first[name])}, found {_kind(array)}")
    return arrays


def _kind(array: np.ndarray) -> str:
    return f"{'text' if array.dtype.kind == 'U' else 'numbers'} of shape {list(array.shape[1:])}"


def _as_array(items: list[Any], place: str) -> np.ndarray:
    try:
        array = np.array(items)
    except ValueError:
        raise data_error(f"{place}: the examples differ in shape") from None
    if array.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            array = narrowed(array)
        faulty = ~np.isfinite(array)
    else:
        # NumPy would turn the numbers beside a text into text.
        values = np.array(items, object)
        expected = str if isinstance(values.flat[0], str) else int | float
        faulty = np.reshape([not isinstance(value, expected) for value in values.flat], values.shape)
    if faulty.any() or array.dtype == object:
        row = np.unravel_index(faulty.argmax(), faulty.shape)[0]
        raise data_error(f"{place}, row {row}: a value is missing, not finite, or unlike the others")
    return array
