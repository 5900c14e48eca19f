"""`Dataset`, the sequence that users hold, outside and inside computations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NoReturn

import numpy as np
from typing_extensions import TypeVar

from fedtypes.core.containers import build, container_of, fields_of, tree_map
from fedtypes.core.data import pipeline, primitives
from fedtypes.core.data.streams import ENDLESS_HINT
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.graph.builder import emit, is_tracing, new_scope
from fedtypes.core.graph.evaluator import resolve
from fedtypes.core.graph.nodes import Op, Var
from fedtypes.core.language import values
from fedtypes.core.language.binding import call_with, signature_error, takes
from fedtypes.core.language.purity import watching
from fedtypes.core.language.sequence_value import SequenceValue
from fedtypes.core.language.tensors import cast_array
from fedtypes.core.memo import memoize_by_identity
from fedtypes.core.tensor import random
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.creation import asarray
from fedtypes.core.tensor.operands import dims_of, dtype_error, lift, operand, shape_error, to_numpy
from fedtypes.core.tensor.promotion import convert, strong
from fedtypes.core.types import SequenceType, StructType, TensorType, Type
from fedtypes.core.types.classes import DTYPES, to_dtype
from fedtypes.core.types.leaves import replace_leaves, unflatten
from fedtypes.core.types.relations import check_assignable

Element_co = TypeVar("Element_co", covariant=True, default=Any)  # For annotations: `Dataset[Batch]`.

_PLAIN_DTYPES = frozenset(DTYPES.values())


class Dataset(SequenceValue, Generic[Element_co]):
    """A sequence: a view of arrays, and a pipeline over them. Methods give new datasets."""

    __slots__ = ()

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """The rows of an array, or of a struct of arrays of one length. The arrays are not copied."""
        columns: list[Array] = []
        element_type = _row_type(_outline(tensors, columns))
        if not columns:
            raise shape_error("a dataset needs at least one array")
        if not is_tracing():  # Here and in `batch`, a shortcut for lazy cohorts, which make millions.
            return Dataset(element_type, primitives.SLICES.reference(*columns))
        return _apply(primitives.SLICES, element_type, *columns)

    @staticmethod
    def range(start: Array, stop: Array = None, step: Array = 1) -> Dataset:
        """The `int64` numbers of Python's `range`."""
        bounds = (0, start, step) if stop is None else (start, stop, step)
        return _apply(primitives.RANGE, TensorType(np.int64), *map(_as_count, bounds))

    def batch(self, batch_size: Array, drop_remainder: bool = False) -> Dataset:
        """Stacks elements. The last batch may be short, unless it is dropped."""
        size = _as_count(batch_size, 1)
        rows = int(size) if drop_remainder and not isinstance(size, TracedArray) else None
        element_type = _batch_type(self._element_type, rows)
        if not is_tracing():
            batches = pipeline.batch(self._stream, int(size), bool(drop_remainder))
            return Dataset(element_type, batches, self._endless)
        params = {"drop_remainder": bool(drop_remainder), "rows": rows}
        return _apply(primitives.BATCH, element_type, self, size, endless=self._endless, **params)

    def repeat(self, count: Array = None) -> Dataset:
        """The elements `count` times, or for ever."""
        if count is None:
            return _apply(primitives.REPEAT, self._element_type, self, endless=True)
        count = _as_count(count, 0)
        endless = self._endless and not isinstance(count, TracedArray) and count > 0
        return _apply(primitives.REPEAT, self._element_type, self, count, endless=endless)

    def take(self, count: Array) -> Dataset:
        """At most the first `count` elements."""
        return _apply(primitives.TAKE, self._element_type, self, _as_count(count, 0))

    def skip(self, count: Array) -> Dataset:
        """All but the first `count` elements."""
        return _apply(primitives.SKIP, self._element_type, self, _as_count(count, 0), endless=self._endless)

    def shuffle(self, *args: Array, buffer_size: Array = None, seed: Array = None) -> Dataset:
        """The elements in an order that a seed or a key fixes. A later `repeat` reshuffles each time.

        `shuffle(seed)` mixes them all. In `shuffle(buffer_size, seed)` each moves fewer places than that.
        """
        given = [value for value in (buffer_size, *args, seed) if value is not None]
        if len(given) not in (1, 2) or (seed is None and not args):
            raise signature_error("`shuffle` needs a seed or a key", "write `shuffle(seed=0)`")
        buffer = [_as_count(size, 1) for size in given[:-1]]
        return _apply(primitives.SHUFFLE, self._element_type, self, random.key(given[-1]), *buffer)

    def map(self, map_func: Callable[..., Any]) -> Dataset:
        """`map_func` of each element. It is traced, and a list of numbers in its result is a tensor."""
        return self._with_function(primitives.MAP, map_func)

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate` is true. It is traced."""
        return self._with_function(primitives.FILTER, predicate)

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """Folds `reduce_func(state, element)` over the elements. The state keeps its type and shape."""
        if not callable(reduce_func):
            raise signature_error(
                f"expected a function, found {reduce_func!r}", "the initial state comes first"
            )
        if not takes(reduce_func, 2):
            raise signature_error("the step of `reduce` must take two arguments: the state and an element")
        if self._endless:
            raise FedtypesValueError("an endless dataset cannot be reduced", Code.ENDLESS, hint=ENDLESS_HINT)
        if not is_tracing():
            self._stream.check_ends()
            return functools.reduce(reduce_func, self, tree_map(strong, initial_state))
        state = values.LoopState.of(initial_state, reduce_func)
        with new_scope() as scope:
            params, before = state.declare(scope)
            after = reduce_func(before, values.declare(scope, self._element_type))
            body = scope.finish(state.next(after, params))
        initial, step = state.without_unchanged(body)
        inputs = [self._variable, *initial, *step.captured]
        return state.final(body, emit(primitives.REDUCE, inputs, body=step.graph))

    def _with_function(self, op: Op, function: Callable[..., Any]) -> Dataset:
        with new_scope() as scope, watching(function, scope):
            result = call_with(function, values.declare(scope, self._element_type))
            if not hasattr(function, "type_signature"):
                result = _lists_as_tensors(result)
            result_type, outputs = values.flatten_result(result, function)
            body = scope.finish(outputs)
        if op is primitives.FILTER:
            check_assignable(TensorType(bool), result_type, "a filter must give one boolean")
        element_type = SequenceType(result_type).element if op is primitives.MAP else self._element_type
        return _apply(op, element_type, self, *body.captured, endless=self._endless, body=body.graph)

    def __iter__(self) -> Iterator[Any]:
        # Copies, so that a caller who changes an element does not change the dataset.
        return (unflatten(self._element_type, [np.array(x)[()] for x in leaves]) for leaves in self._stream)

    def __len__(self) -> int:
        if self._stream.endless:
            raise FedtypesTypeError("an endless dataset has no length", Code.ENDLESS, hint=ENDLESS_HINT)
        stream = self._stream
        return sum(map(len, stream.pieces())) if stream.is_long else len(stream.finite())

    def __array_function__(self, *args: Any, **kwargs: Any) -> NoReturn:
        hint = "work on its elements with `map` and `reduce`"
        raise FedtypesTypeError(
            f"NumPy takes arrays, and this is a dataset of {self._element_type}", hint=hint
        )

    __array_ufunc__ = __array_function__

    def __repr__(self) -> str:
        return f"Dataset({self.type_signature})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Dataset, (self._element_type, self._stream.finite())


SequenceValue._public_class = Dataset


def _apply(op: Op, element_type: Type, *operands: Any, endless: bool = False, **params: Any) -> Dataset:
    if is_tracing():
        return Dataset(element_type, emit(op, list(map(_variable_of, operands)), **params)[0], endless)
    if "body" in params:
        params["body"] = resolve(params["body"], {})
    inputs = [x._stream if type(x) is Dataset else x for x in operands]
    return Dataset(element_type, op.reference(*inputs, **params), endless)


def _variable_of(value: Any) -> Var:
    if isinstance(value, Dataset):
        return value._variable
    return value if isinstance(value, Var) else lift(value).variable


def _as_count(value: Array, least: int | None = None) -> Array:
    if type(value) is not int:
        if operand(value).dtype.kind not in "iu" or dims_of(value):
            raise dtype_error("a count must be one integer", values.type_of(value))
        if isinstance(value, TracedArray):
            return convert(value, np.int64)
    if least is not None and value < least:
        raise FedtypesValueError(f"the count must be at least {least}, found {value}")
    if -(2**63) <= value < 2**63:
        return np.int64(value)
    raise FedtypesValueError("the count does not fit in int64", Code.OVERFLOW)


def _is_list_of_numbers(value: Any) -> bool:
    def is_number(item: Any) -> bool:
        if type(item) in (list, tuple):
            return all(map(is_number, item))
        return isinstance(item, int | float | str | bytes | np.generic) or getattr(item, "ndim", None) == 0

    return isinstance(value, list) and is_number(value)


def _lists_as_tensors(element: Any) -> Any:
    """In a dataset's elements, a list of numbers is a tensor and not a struct."""
    if _is_list_of_numbers(element):
        return asarray(element)
    fields = fields_of(element)
    if fields is None:
        return element
    return build(
        container_of(element), [name for name, _ in fields], [_lists_as_tensors(x) for _, x in fields]
    )


def _outline(tensors: Any, columns: list[Array]) -> tuple[Any, ...]:
    """A hashable description of one row. The arrays go into `columns`."""
    if type(tensors) is np.ndarray and tensors.dtype in _PLAIN_DTYPES:
        shape = tensors.shape
    elif isinstance(tensors, list) and _is_list_of_numbers(tensors):
        return _outline(asarray(tensors), columns)
    elif (fields := fields_of(tensors)) is not None:
        return container_of(tensors), *[(name, _outline(field, columns)) for name, field in fields]
    elif isinstance(tensors, TracedArray):
        shape = tensors.type_signature.shape
    else:
        array = to_numpy(tensors)
        tensors = cast_array(array, to_dtype(array.dtype), "")
        shape = tensors.shape
    if not shape:
        raise shape_error("a dataset is sliced from arrays that have a first axis, and this one has none")
    columns.append(tensors)
    return tensors.dtype, shape[1:]


# A cohort may make a million datasets, which share their types through these two caches.
@functools.lru_cache(maxsize=256)
def _row_type(outline: tuple[Any, ...]) -> Type:
    if isinstance(outline[0], np.dtype):
        return TensorType(*outline)
    return StructType([(name, _row_type(field)) for name, field in outline[1:]], outline[0])


@memoize_by_identity
def _batch_type(element_type: Type, rows: int | None) -> Type:
    return replace_leaves(lambda column: primitives.batched(column, rows), element_type)
