"""`Dataset`, the sequence that users hold, outside and inside computations."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NoReturn

import numpy as np
from typing_extensions import TypeVar

from fedtypes.core.containers import describe, tree_leaves, tree_map
from fedtypes.core.data import pipeline, primitives, regrouping_ops
from fedtypes.core.data.streams import ENDLESS_HINT
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.core.graph.builder import Closure, emit, is_tracing, new_scope
from fedtypes.core.graph.evaluator import resolve
from fedtypes.core.graph.nodes import Op, Var, var_type
from fedtypes.core.language import values
from fedtypes.core.language.binding import Parameters, call_with, name_of, signature_error, takes
from fedtypes.core.language.datasets import tf_data
from fedtypes.core.language.datasets.padding import padded_types, padding_scalars
from fedtypes.core.language.datasets.slicing import columns_and_row_type, lists_as_tensors
from fedtypes.core.language.purity import watching
from fedtypes.core.language.sequence_value import SequenceValue
from fedtypes.core.language.tensors import column_order
from fedtypes.core.memo import memoize_by_identity
from fedtypes.core.porting import explain_arguments, explain_attributes
from fedtypes.core.tensor import random
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import dims_of, dtype_error, lift, operand
from fedtypes.core.tensor.promotion import convert, strong
from fedtypes.core.types import SequenceType, StructType, TensorType, Type, to_type
from fedtypes.core.types.leaves import flat_sequence, replace_leaves, tensor_types, unflatten
from fedtypes.core.types.relations import check_assignable

Element_co = TypeVar("Element_co", covariant=True, default=Any)  # For annotations: `Dataset[Batch]`.

# Far above the counters that rules and layers fold into a key, so that `map` may be given the same one.
_MAP_KEYS = 2**61


class Dataset(SequenceValue, Generic[Element_co]):
    """A sequence: a view of arrays, and a pipeline over them. Methods give new datasets."""

    __slots__ = ()

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """The rows of an array, or of a struct of arrays of one length. The arrays are not copied.

        A list of same-shaped arrays is stacked if only that fits the other arrays. Otherwise it is a struct.
        """
        columns, element_type = columns_and_row_type(tensors)
        if not is_tracing():  # Here and in `batch`, a shortcut for lazy cohorts, which make millions.
            return Dataset(element_type, primitives.SLICES.reference(*columns))
        return _apply(primitives.SLICES, element_type, *columns)

    @staticmethod
    def range(start: Array, stop: Array = None, step: Array = 1) -> Dataset:
        """The `int64` numbers of Python's `range`."""
        bounds = (0, start, step) if stop is None else (start, stop, step)
        return _apply(primitives.RANGE, TensorType(np.int64), *map(_as_count, bounds))

    @staticmethod
    def zip(*args: Any, datasets: Any = None) -> Dataset:
        """Structs of the datasets' elements, until the shortest ends. Give several, or a struct of them."""
        if (datasets is None) == (not args):
            raise signature_error("`zip` takes either a struct of datasets, or several datasets")
        tree = datasets if not args else args[0] if len(args) == 1 else args
        sources = [_check_dataset(leaf, "what `zip` joins") for leaf in tree_leaves(tree)]
        if not sources:
            raise signature_error("`zip` needs at least one dataset")
        if isinstance(tree, Dataset):
            hint = "`zip` is static, so `a.zip(b)` leaves out `a`: write `Dataset.zip(a, b)`"
            warn("`zip` got one dataset, and gives it unchanged", Code.DOUBTFUL_DATA, hint=hint)
        element_type = to_type(tree_map(lambda source: source._element_type, tree))
        endless = all(source._endless for source in sources)
        return _apply(regrouping_ops.ZIP, element_type, *sources, endless=endless)

    def batch(self, batch_size: Array, drop_remainder: bool = False) -> Dataset:
        """Stacks elements. The last batch may be short, unless it is dropped."""
        size = _as_count(batch_size, 1)
        rows = int(size) if drop_remainder and not isinstance(size, TracedArray) else None
        element_type = _batch_type(self._element_type, rows)
        if not is_tracing():
            batches = pipeline.batch(self._stream, int(size), bool(drop_remainder))
            return Dataset(element_type, batches, self._endless)
        params = {"drop_remainder": bool(drop_remainder), "rows": rows}
        return self._then(primitives.BATCH, element_type, size, **params)

    def padded_batch(
        self,
        batch_size: Array,
        padded_shapes: Any = None,
        padding_values: Any = None,
        drop_remainder: bool = False,
    ) -> Dataset:
        """As `batch`, for elements of different sizes, which are padded at the end of each axis.

        Args:
            padded_shapes: A struct like an element, with a list of sizes for each leaf. Where that has None
                or -1, and by default, each batch has the size of its largest element. A larger one raises.
            padding_values: One scalar, or such a struct of them. By default, zeros and empty strings.
        """
        size = _as_count(batch_size, 1)
        rows = int(size) if drop_remainder and not isinstance(size, TracedArray) else None
        leaves = padded_types(self._element_type, padded_shapes)
        fills = padding_scalars(self._element_type, padding_values)
        if leaves == tensor_types(self._element_type) and all(None not in (x.shape or ()) for x in leaves):
            return self.batch(batch_size, drop_remainder)
        element_type = _batch_type(_with_leaves(self._element_type, leaves), rows)
        params = {"drop_remainder": bool(drop_remainder), "rows": rows, "type": flat_sequence(leaves)}
        return self._then(regrouping_ops.PADDED_BATCH, element_type, size, *fills, **params)

    def unbatch(self) -> Dataset:
        """The rows of each element, in turn."""
        rows = regrouping_ops.UNBATCH.infer(var_type(self.type_signature))
        element_type = _with_leaves(self._element_type, rows.element)
        return self._then(regrouping_ops.UNBATCH, element_type)

    def enumerate(self, start: Array = 0) -> Dataset:
        """Pairs of an `int64` position, counted from `start`, and an element."""
        element_type = StructType([TensorType(np.int64), self._element_type], tuple)
        return self._then(regrouping_ops.ENUMERATE, element_type, _as_count(start))

    def concatenate(self, dataset: Dataset) -> Dataset:
        """These elements and then those of `dataset`. A size in which the two differ becomes unknown."""
        own, other = self._element_type, _check_dataset(dataset, "what `concatenate` adds")._element_type
        if (order := column_order(own, other)) is None:
            raise FedtypesTypeError(f"datasets of {own} and of {other} cannot be concatenated")
        if order != sorted(order):
            other = _with_leaves(own, [tensor_types(other)[i] for i in order])
            dataset = dataset._then(primitives.REORDER, other, order=tuple(order))
        leaves = map(regrouping_ops.common_type, tensor_types(own), tensor_types(other))
        endless = self._endless or dataset._endless
        return _apply(regrouping_ops.CONCATENATE, _with_leaves(own, leaves), self, dataset, endless=endless)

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
        return self._then(primitives.SKIP, self._element_type, _as_count(count, 0))

    def shuffle(self, *args: Array, buffer_size: Array = None, seed: Array = None) -> Dataset:
        """The elements in an order that a seed or a key fixes. A later `repeat` reshuffles each time.

        `shuffle(seed)` mixes them all. In `shuffle(buffer_size, seed)` each moves fewer places than that.
        """
        given = [value for value in (buffer_size, *args, seed) if value is not None]
        if len(given) not in (1, 2) or (seed is None and not args):
            raise signature_error("`shuffle` needs a seed or a key", "write `shuffle(seed=0)`")
        buffer = [_as_count(size, 1) for size in given[:-1]]
        return _apply(primitives.SHUFFLE, self._element_type, self, random.key(given[-1]), *buffer)

    def map(self, map_func: Callable[..., Any], *, key: Array = None) -> Dataset:
        """`map_func` of each element. It is traced, and a list of numbers in its result is a tensor.

        With a seed or a `key`, it is `map_func(element, key)`, with a key of its own for each element in each
        pass of a later `repeat`. Give it one that differs by client and round, as a task's key does.
        """
        if key is None:
            return self._mapped(map_func, call_with)
        base, numbered = random.fold_in(random.key(key), _MAP_KEYS), self.enumerate()
        element_type = StructType([TensorType(np.int64), *numbered._element_type])

        def call(function: Callable[..., Any], counted: Any) -> Any:
            epoch, position, element = counted
            return _call_with_key(function, element, random.fold_in(random.fold_in(base, epoch), position))

        return numbered._then(regrouping_ops.EPOCHS, element_type)._mapped(map_func, call)

    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        """The elements of the datasets that `map_func` gives for each element, in turn. It is traced."""
        with new_scope() as scope, watching(map_func, scope):
            result = call_with(map_func, values.declare(scope, self._element_type))
            inner = _check_dataset(result, "the result of the function of `flat_map`")
            body = scope.finish([inner._variable])
        params = {"body": body.graph, "cycles": inner._endless}
        endless = self._endless or inner._endless
        operands = self, *body.captured
        return _apply(regrouping_ops.FLAT_MAP, inner._element_type, *operands, endless=endless, **params)

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate` is true. It is traced."""
        result_type, body = self._traced(predicate, call_with)
        check_assignable(TensorType(bool), result_type, "a filter must give one boolean")
        return self._then(primitives.FILTER, self._element_type, *body.captured, body=body.graph)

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

    def _then(self, op: Op, element_type: Type, *operands: Any, **params: Any) -> Dataset:
        """This dataset with one more step, whose result is endless if this dataset is."""
        return _apply(op, element_type, self, *operands, endless=self._endless, **params)

    def _mapped(self, function: Callable[..., Any], call: Callable[..., Any]) -> Dataset:
        result_type, body = self._traced(function, call)
        element_type = SequenceType(result_type).element
        return self._then(primitives.MAP, element_type, *body.captured, body=body.graph)

    def _traced(self, function: Callable[..., Any], call: Callable[..., Any]) -> tuple[Type, Closure]:
        """The type and the graph of `call(function, element)`."""
        with new_scope() as scope, watching(function, scope):
            result = call(function, values.declare(scope, self._element_type))
            if not hasattr(function, "type_signature"):
                result = lists_as_tensors(result)
            result_type, outputs = values.flatten_result(result, function)
            return result_type, scope.finish(outputs)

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
explain_arguments(Dataset, [name for name in vars(Dataset) if not name.startswith("_")], tf_data.ARGUMENTS)
explain_attributes(Dataset, tf_data.ATTRIBUTES)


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


@memoize_by_identity
def _batch_type(element_type: Type, rows: int | None) -> Type:
    return replace_leaves(lambda column: primitives.batched(column, rows), element_type)


def _with_leaves(element_type: Type, leaves: Iterable[Type]) -> Type:
    remaining = iter(leaves)
    return replace_leaves(lambda _: next(remaining), element_type)


def _check_dataset(value: Any, what: str) -> Dataset:
    if not isinstance(value, Dataset):
        hint = "make one with `Dataset.from_tensor_slices`"
        raise FedtypesTypeError(f"{what} must be a dataset, found {describe(value)}", hint=hint)
    return value


def _call_with_key(function: Callable[..., Any], element: Any, key: Array) -> Any:
    if not callable(function):
        raise signature_error(f"expected a function, found {function!r}")
    if takes(function, 2):
        return function(element, key)
    fields = Parameters.of(function).spread(element)
    if not fields or not takes(function, len(fields) + 1):
        hint = "write `map(lambda element, key: ..., key=key)`"
        raise signature_error(f"`{name_of(function)}` must take an element and then a key", hint)
    return function(*fields, key)
