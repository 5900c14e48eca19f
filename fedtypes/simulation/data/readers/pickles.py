"""Reads pickles of plain data and arrays of integers, and runs none of the code that a pickle can name.

NumPy's own constructors trust their arguments, so a pickle gets only stand-ins that keep what they are given.
"""

import io
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import read_bytes


class _Recorded:
    """What a pickle tells of a dtype or an array."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = ()

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _as_bytes(content: Any, encoding: str = "latin1") -> bytes:
    """Python 2's bytes arrive as Latin-1 text, and Python 3 writes bytes so in the old protocols."""
    return content.encode("latin1") if isinstance(content, str) else memoryview(content).tobytes()


def _from_buffer(content: Any, dtype: Any, shape: Any, order: str) -> _Recorded:
    array = _Recorded()
    array.state = (1, shape, dtype, order == "F", content)
    return array


_STAND_INS: Mapping[str, Callable[..., Any]] = {
    "numpy.core.multiarray._reconstruct": _Recorded,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.ndarray": _Recorded,
    "numpy.dtype": _Recorded,
    "_codecs.encode": _as_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := _STAND_INS.get(f"{module.replace('._core', '.core')}.{name}")) is None:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only arrays are allowed")
        # A new function each time, since a pickle can set attributes on what it is given.
        return lambda *arguments: stand_in(*arguments)


def _to_array(recorded: _Recorded) -> np.ndarray:
    _, shape, stored, is_fortran, content = recorded.state
    dtype = np.dtype(stored.state[1] + stored.arguments[0])
    if dtype.kind not in "iu":
        raise ValueError(f"it holds an array of {dtype}")
    return np.frombuffer(_as_bytes(content), dtype).reshape(shape, order="F" if is_fortran else "C")


def read_pickled_dict(path: Path) -> dict[str, Any]:
    """The dict in a pickle of Python 2 or 3, with text for keys."""
    content = read_bytes(path)
    try:
        return {
            key.decode() if isinstance(key, bytes) else key: _to_array(x) if isinstance(x, _Recorded) else x
            for key, x in _Unpickler(io.BytesIO(content), encoding="latin1").load().items()
        }
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise data_error(f"cannot read {path} as a pickled dict of arrays: {error}") from error
