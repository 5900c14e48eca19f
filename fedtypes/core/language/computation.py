"""Computations: Python functions that have been traced to a typed graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fedtypes.core.containers import fields_of
from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError
from fedtypes.core.federated.placed import unzip
from fedtypes.core.graph.builder import Closure, check_local, check_visible, is_tracing, new_scope
from fedtypes.core.graph.evaluator import COHORT_SIZE
from fedtypes.core.graph.replay import inline
from fedtypes.core.language.binding import Parameters, pack, signature_error
from fedtypes.core.language.executor import current_executor
from fedtypes.core.language.values import check_returned, declare, flatten, from_vars, to_vars, type_of
from fedtypes.core.spans import Span, definition_span
from fedtypes.core.types import FederatedType, FunctionType, StructType, Type, to_type
from fedtypes.core.types.classes import contains, identity


class Computation:
    """A typed function. Calling it runs it, or inside another computation becomes a part of that one."""

    def __init__(
        self,
        name: str,
        type_signature: FunctionType,
        closure: Closure,
        keywords: Sequence[str] = (),
        span: Span | None = None,
    ) -> None:
        self.__name__ = name
        self.type_signature = type_signature
        self._graph, self._captured = closure.graph, closure.captured
        self._keywords = tuple(keywords)  # The Python parameter, if the whole argument binds to one.
        self._span = span

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        argument = self._pack(args, kwargs)
        if not is_tracing():
            check_visible(self._captured)
            return current_executor().invoke(self, argument)
        parameter, message = (
            self.type_signature.parameter,
            f"the argument of `{self.__name__}` has the wrong type",
        )
        inputs = [] if parameter is None else to_vars(argument, parameter, message)
        check_visible(self._captured)
        return from_vars(self.type_signature.result, inline(self._graph, [*inputs, *self._captured]))

    def _pack(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        parameter = self.type_signature.parameter
        if parameter is None:
            pack(self.__name__, (), args, kwargs)
            return None
        if len(args) == 1 and not kwargs:
            return args[0]
        if isinstance(parameter, StructType) and (args or tuple(kwargs) != self._keywords or not kwargs):
            return pack(self.__name__, parameter._names, args, kwargs)
        return pack(self.__name__, self._keywords or [None], args, kwargs)[0]

    def __repr__(self) -> str:
        return f"<computation {self.__name__}: {self.type_signature}>"


Tracer = Callable[[Callable[..., Any], Type | None, bool, Type | None], Computation]


def name_of(function: Any) -> str:
    return str(getattr(getattr(function, "func", function), "__name__", "computation"))


def trace(
    function: Callable[..., Any], parameter: Type | None, unpack: bool, returns: Type | None, *, local: bool
) -> Computation:
    """Runs `function` on a traced argument. With `unpack` it gets the argument's fields."""
    name, parameters, span = name_of(function), Parameters.of(function), definition_span(function)
    if parameter is not None and contains(parameter, FunctionType):
        raise signature_error(
            f"`{name}` cannot take a function", "pass it to a Python function around this one"
        )
    if local and any(type_ is not None and contains(type_, FederatedType) for type_ in (parameter, returns)):
        hint = "declare the types of the members, or make it a `federated_computation`"
        raise FedtypesTypeError(
            f"the local computation `{name}` has a placed type", Code.PLACEMENT, hint=hint
        )
    with new_scope() as scope:
        args = [] if parameter is None else [declare(scope, parameter)]
        result = function(*(parameters.spread(args[0]) if unpack else args))
        try:
            check_returned(result, function)
            if returns is None:
                returns, outputs = flatten(result)
            else:
                outputs = to_vars(result, returns, f"`{name}` does not return the declared type")
            closure = scope.finish(outputs)
        except FedtypesError as error:
            error.span = span or error.span
            raise
    if local:
        check_local(closure.graph)
    computation = Computation(
        name, FunctionType(parameter, returns), closure, parameters.names[: not unpack], span
    )
    computation.__doc__ = getattr(function, "__doc__", None)
    return computation


class Polymorphic:
    """A computation without declared types. It is traced once for each type of argument."""

    def __init__(self, function: Callable[..., Any], tracer: Tracer, returns: Type | None) -> None:
        self.__name__, self.__doc__ = name_of(function), getattr(function, "__doc__", None)
        self._function, self._tracer, self._returns = function, tracer, returns
        self._parameters = Parameters.of(function)
        self._traced: dict[Any, Computation] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args = tuple(pack(self.__name__, self._parameters.names[: len(args) + len(kwargs)], args, kwargs))
        elif len(args) == 1 and not self._parameters.accepts(1) and fields_of(unzip(args[0])):
            args = tuple(self._parameters.spread(unzip(args[0])))
        return self._for_types([type_of(arg) for arg in args])(*args)

    def _for_types(self, types: Sequence[Type]) -> Computation:
        key = tuple(map(identity, types))
        if (known := self._traced.get(key)) is not None:
            return known
        traced = _trace_with(self._tracer, self._function, types, self._returns)
        # What captures outer values is valid only while their function is being traced.
        if not traced._captured and traced._graph.free_symbols <= {COHORT_SIZE}:
            self._traced[key] = traced
        return traced

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"


def _trace_with(tracer: Tracer, function: Any, types: Sequence[Type], returns: Type | None) -> Computation:
    parameters = Parameters.of(function)
    if not types and parameters.accepts(0):
        return tracer(function, None, False, returns)
    return tracer(function, *parameters.parameter_type(name_of(function), types), returns)


def define(tracer: Tracer, args: Sequence[Any], returns: Any) -> Any:
    """What each of the decorators does, whether it is given types, a function, or both."""
    has_function = bool(args) and callable(args[0]) and not isinstance(args[0], type)
    types = [to_type(spec) for spec in args[has_function:]]
    result = None if returns is None else to_type(returns)

    def decorate(function: Callable[..., Any]) -> Any:
        if not callable(function):
            raise signature_error(f"expected a function to trace, found {function!r}")
        parameters = Parameters.of(function)
        if not types and (parameters.required or parameters.variadic):
            return Polymorphic(function, tracer, result)
        return _trace_with(tracer, function, types, result)

    return decorate(args[0]) if has_function else decorate


def federated_computation(*args: Any, returns: Any = None) -> Any:
    """Traces a function of placed values, given a type for each parameter or one struct for all.

    Use it as a decorator, or call it with the function first. Without types the result is polymorphic,
    unless the function takes nothing. `returns` declares the result's type, which is then checked.
    """
    return define(functools.partial(trace, local=False), args, returns)


def numpy_computation(*args: Any, returns: Any = None) -> Any:
    """Traces a NumPy function of unplaced values. It is called as `federated_computation` is."""
    return define(functools.partial(trace, local=True), args, returns)
