"""An exported graph as steps in native operations, with PyTorch's rules for views and writes in place."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.errors import FedtypesError, in_layer
from fedtypes.core.tensor.array import Array
from fedtypes.learning.features import record_features
from fedtypes.learning.frameworks.aten.rules.base import Rule, Updates, cast
from fedtypes.learning.frameworks.aten.rules.random import Draws
from fedtypes.learning.frameworks.source import Unconvertible


@attrs.frozen
class Ref:
    """Stands for a value of the program."""

    index: int


@attrs.frozen(eq=False)
class Step:
    """One call of an operator.

    Attributes:
        name: The operator, for messages.
        rule: Its native form, which takes `args` and `kwargs`. A `Ref` may stand anywhere in them.
        result: What the later steps call its result.
        dtype: That of the result, if it is one tensor.
        target: The tensor into which the result is written, if it gets no memory of its own.
        is_view: The result lies in the memory of the first argument.
        is_detached: No gradient flows through the result.
        is_random: The rule takes `draws`.
        layer: The path of the submodule that called it, for errors.
    """

    name: str
    rule: Rule
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Ref
    dtype: np.dtype[Any] | None = None
    target: Ref | None = None
    is_view: bool = False
    is_detached: bool = False
    is_random: bool = False
    layer: str = ""


@attrs.frozen(eq=False)
class Program:
    """A module in one mode. It needs PyTorch no more."""

    inputs: Sequence[Ref]
    weights: Mapping[Ref, str]
    constants: Mapping[Ref, np.ndarray]
    steps: Sequence[Step]
    outputs: Sequence[Any]

    def run(
        self, weights: Mapping[str, Array], inputs: Sequence[Array], key: Array | None
    ) -> tuple[list[Array], dict[str, Array]]:
        """The outputs, and the weights that the module wrote to. Without a key, random draws are fixed."""
        own = {name: _Value(weights[name]) for name in self.weights.values()}
        values = {ref: own[name] for ref, name in self.weights.items()}
        values |= {ref: _Value(ft.ops.asarray(array)) for ref, array in self.constants.items()}
        values |= {ref: _Value(array) for ref, array in zip(self.inputs, inputs, strict=True)}
        draws, from_inputs = Draws(key), set(self.inputs)
        for step in self.steps:
            if read := [ref for ref in _refs(step.args) if ref in from_inputs]:
                from_inputs |= {step.result, step.target or step.result}
                # A submodule's input is what its first operator reads that is no weight and no constant.
                for layer in itertools.accumulate(filter(None, step.layer.split(".")), "{}.{}".format):
                    record_features(layer, values[read[0]].read())
            try:
                with in_layer(step.layer):
                    values[step.result] = _execute(step, values, draws)
            except (TypeError, ValueError, AttributeError, IndexError) as error:
                if isinstance(error, FedtypesError) and not isinstance(error, TypeError):
                    raise  # The data is at fault, and not the conversion.
                raise Unconvertible(f"`{step.name}`: {getattr(error, 'message', error)}") from error
        written = {name: value.read() for name, value in own.items() if value.read() is not weights[name]}
        return _resolve(list(self.outputs), values), written


class _Value:
    """A tensor with memory of its own, or whatever else an operator gives."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def read(self) -> Any:
        return self._content

    def write(self, array: Array) -> None:
        self._content = array

    def owner(self) -> "_Value":
        """The value in whose memory this one lies."""
        return self

    def select(self, array: Array) -> Any:
        """The elements that this value has of its owner, from any array of the owner's shape."""
        return array


class _View(_Value):
    """A function of another tensor that only picks and arranges elements, and follows writes to either."""

    def __init__(self, base: _Value, view: Callable[[Any], Any], is_detached: bool) -> None:
        self._base, self._view, self._is_detached = base, view, is_detached
        self._seen: Any = None
        self.read()

    def read(self) -> Any:
        if (current := self._base.read()) is not self._seen:
            content = self._view(current)
            self._seen, self._content = (
                current,
                ft.ops.stop_gradient(content) if self._is_detached else content,
            )
        return self._content

    def write(self, array: Array) -> None:
        whole = self.owner().read()
        if self.read() is not whole:
            positions = self.select(ft.ops.arange(whole.size, dtype=np.int64).reshape(whole.shape))
            array = ft.ops.index_update(np.ravel(whole), np.ravel(positions), np.ravel(array))
        self.owner().write(array.reshape(whole.shape))

    def owner(self) -> _Value:
        return self._base.owner()

    def select(self, array: Array) -> Any:
        return self._view(self._base.select(array))


def _refs(argument: Any) -> list[Ref]:
    if isinstance(argument, list | tuple):
        return [ref for item in argument for ref in _refs(item)]
    return [argument] if isinstance(argument, Ref) else []


def _resolve(argument: Any, values: Mapping[Ref, _Value]) -> Any:
    if isinstance(argument, list | tuple):
        return [_resolve(item, values) for item in argument]
    return values[argument].read() if isinstance(argument, Ref) else argument


def _execute(step: Step, values: Mapping[Ref, _Value], draws: Draws) -> _Value:
    args = _resolve(step.args, values)
    kwargs = {name: _resolve(value, values) for name, value in step.kwargs.items()}
    if step.is_random:
        kwargs["draws"] = draws
    if step.is_view:
        return _View(values[step.args[0]], lambda x: step.rule(x, *args[1:], **kwargs), step.is_detached)
    result = step.rule(*args, **kwargs)
    if isinstance(result, Updates):
        for position, array in result.written.items():
            values[step.args[position]].write(ft.ops.stop_gradient(array))
        result = result.result
    if step.dtype is not None:
        result = cast(result, step.dtype)
    if step.is_detached:
        result = ft.ops.stop_gradient(result)
    if step.target is None:
        return _Value(result)
    target = values[step.target]
    if result is not target.read():
        target.write(result)
    return target
