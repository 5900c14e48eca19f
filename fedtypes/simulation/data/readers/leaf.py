"""Reads the JSON files of the LEAF benchmark, such as FEMNIST and Shakespeare."""

import collections
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.dtypes import narrowed
from fedtypes.simulation.data.readers.charsets import read_utf8
from fedtypes.simulation.data.readers.examples import Examples, check_alike, joined
from fedtypes.simulation.data.readers.files import PathLike, files_in, reading
from fedtypes.simulation.data.readers.tokens import tokenize


def read_leaf(
    path: PathLike, vocabulary: str | None, encoding: str | None, label_dtype: str | None
) -> tuple[Examples, list[str], list[int]]:
    """The examples in a file or a folder of files, user after user, with the users' names and sizes."""
    with reading(path) as root:
        files = list(files_in(root, ["json"])) if root.is_dir() else [root]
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
                place = f"{file}, user {user!r}"
                parts.append({name: _as_array(fields[name], f"{place}, field {name!r}") for name in "xy"})
                check_alike(parts[-1], parts[0], place)
    x, y = joined(parts, path).values()
    if x.dtype.kind == y.dtype.kind == "U" and x.ndim == y.ndim == 1:
        x, y = (tokenize(texts, vocabulary, str(path)) for texts in (x, y))
        y = y[:, 0] if y.shape[1] == 1 else y
    return {"x": narrowed(x), "y": _labels(narrowed(y), label_dtype, path)}, users, sizes


def _labels(y: np.ndarray, dtype: str | None, path: PathLike) -> np.ndarray:
    """LEAF's own generators write classes as 0.0, 1.0 and so on, which could be ratings just as well."""
    if dtype is None:
        return y
    if dtype not in ("int32", "float32"):
        raise FedtypesValueError(f'`label_dtype` must be "int32" or "float32", found {dtype!r}')
    if y.dtype.kind == "U" or (dtype == "int32" and np.any((y % 1 != 0) | (np.abs(y) >= 2**31))):
        raise data_error(f"{path}, field 'y': {dtype} does not hold all of its labels")
    return y.astype(dtype)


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
