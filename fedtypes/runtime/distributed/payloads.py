"""Graphs, values and errors, packed for another process. A payload is named by its content."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import marshal
import pickle
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
from dask.hashing import hash_buffer

from fedtypes.core.data.streams import Table
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.graph.dims import Symbol
from fedtypes.core.graph.evaluator import COHORT_SIZE
from fedtypes.core.graph.nodes import Var
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.shared import share_memory
from fedtypes.runtime.planner.stages import POSITION

_LEAST_APART = 2**15  # In bytes. A larger array is not copied into the pickle, but travels beside it.


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is Dataset:  # With its pipeline, since it may be endless or reshuffle on each repeat.
            return Dataset, (value._element_type, value._source, value._endless)
        if kind is Table:
            used = value.converted(lambda columns: columns)
            return Table, (used.columns, used.rows, used.batches)
        if kind is np.memmap:
            return np.asarray, (np.asarray(value),)
        if kind is Var:  # Without its scope, which only tracing needs.
            return Var, (value.type,)
        if kind is Symbol and value not in (COHORT_SIZE, POSITION):  # The receiver numbers its own from 0.
            return Symbol, (f"{value.name}'",)
        if kind is CodeType:  # Cloudpickle would drop the file's name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value, 2),)  # Later versions vary with reference counts.
        return super().reducer_override(value)


class Payload:
    """A pickle. Its `value` is unpacked once, and then lives as long as the payload."""

    def __init__(self, *frames: np.ndarray) -> None:
        self.frames = frames

    @staticmethod
    def of(value: Any, what: str) -> Payload:
        """It shares the memory of the value's large arrays. `what` names the value in an error."""
        file, apart = io.BytesIO(), []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes < _LEAST_APART):
                apart.append(buffer.raw())
            return is_small

        hint = "open files, connections and locks inside the function that uses them"
        with _failing_as(f"{what} cannot be sent between the cluster's processes", hint):
            _Pickler(file, protocol=5, buffer_callback=stays_inside).dump(value)
        return Payload(*(np.frombuffer(frame, np.uint8) for frame in (file.getbuffer(), *apart)))

    @functools.cached_property
    def value(self) -> Any:
        hint = "install the same packages on the workers, and send your own modules by `client.upload_file`"
        with _failing_as("a worker cannot load what it was sent", hint):
            return pickle.loads(self.frames[0].data, buffers=[frame.data for frame in self.frames[1:]])

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(b"".join(hash_buffer(frame.data) for frame in self.frames)).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.frames

    def __sizeof__(self) -> int:
        """Dask plans its transfers and its memory by this."""
        return sum(frame.nbytes for frame in self.frames)


class SharedPayload(Payload):
    """A shared array, which its receiver shares too. So a device there uploads it once."""

    @functools.cached_property
    def value(self) -> Any:
        array = super().value
        return share_memory(array, array.ctypes.data, array.shape, array.dtype)


@contextlib.contextmanager
def portable_errors() -> Iterator[None]:
    """Dask sends a bare `Exception` for an error with a cause that has no pickle. That cause becomes text."""
    try:
        yield
    except FedtypesError as error:
        if (cause := error.__cause__ or error.__context__) is not None:
            try:
                Payload.of(_chain(cause), "an error")
            except FedtypesError:
                error.__cause__ = Exception("".join(traceback.format_exception(cause)))
                error.__context__ = None
        raise


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and all that led to it."""
    chain = [error]
    for link in chain:
        chain += {x for x in (link.__cause__, link.__context__) if x is not None and x not in chain}
    return chain


@contextlib.contextmanager
def _failing_as(problem: str, hint: str) -> Iterator[None]:
    try:
        yield
    except FedtypesError:
        raise
    except Exception as error:  # Pickles run the user's code.
        message = f"{problem}: {type(error).__name__}: {error}"
        raise FedtypesValueError(message, Code.EXECUTOR, hint=hint) from error
