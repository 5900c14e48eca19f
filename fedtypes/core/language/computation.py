"""Computations: Python functions that have been traced to a typed graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Concatenate, Generic, NoReturn, overload

from typing_extensions import TypeVar

from fedtypes.core.containers import fields_of
from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError, FieldError, name_client, user_frames
from fedtypes.core.graph.builder import Closure, check_local, check_visible, is_tracing, new_scope
from fedtypes.core.graph.evaluator import COHORT_SIZE
from fedtypes.core.graph.nodes import Graph, Var
from fedtypes.core.graph.replay import inline
from fedtypes.core.language.annotated import Annotations
from fedtypes.core.language.binding import Parameters, Tracer, name_of, pack, pack_argument, signature_error
from fedtypes.core.language.context import current_executor
from fedtypes.core.language.higher_order import HigherOrder
from fedtypes.core.language.placed import unzip
from fedtypes.core.language.purity import watching
from fedtypes.core.language.recovery import POISON, Origin, attempt, current_record, importing_namespace
from fedtypes.core.language.static import NotPlaced, defines_federated, defines_local
from fedtypes.core.language.values import check_returned, declare, flatten, from_vars, to_vars, type_of
from fedtypes.core.spans import Span, definition_span, return_span, user_code
from fedtypes.core.tensor.refusals import unmasked_refusals
from fedtypes.core.types import FederatedType, FunctionType, Type, to_type
from fedtypes.core.types.annotations import is_annotation
from fedtypes.core.types.classes import beyond_limit, contains, identity

MAX_NESTING = 32  # Of loops, branches and mapped functions inside one another.
POLYMORPHIC_HINT = "give its decorator a type for each parameter, or annotate each in full"

# To a checker, a computation has the type of its federated function, or None if it is local.
Function_co = TypeVar("Function_co", covariant=True, default=Any)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
R = TypeVar("R")


class Computation(Generic[Function_co]):
    """A typed function. Calling it runs it, or inside another computation becomes a part of that one.

    mypy and pyright hold its first three placed arguments, and its result, to the function's annotations.
    A call on ordinary values is checked when it runs.
    """

    _repr_svg_: ClassVar[Callable[[Computation], str]]  # What a notebook shows. The package supplies it.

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
        # The leaves of the argument that a call turns into shared arrays, each with the value it likely has.
        self._shared_arguments: dict[int, Any] = {}
        if record := current_record():
            record.origins[self] = Origin(importing_namespace())

    @overload
    def __call__(self, /, *args: NotPlaced, **kwargs: NotPlaced) -> Any: ...
    @overload
    def __call__(
        self: Computation[Callable[[A], R]], a: A | NotPlaced = ..., /, *rest: Any, **kwargs: Any
    ) -> R: ...
    @overload
    def __call__(
        self: Computation[Callable[[A, B], R]],
        a: A | NotPlaced = ...,
        b: B | NotPlaced = ...,
        /,
        *rest: Any,
        **kwargs: Any,
    ) -> R: ...
    @overload
    def __call__(
        self: Computation[Callable[Concatenate[A, B, C, ...], R]],
        a: A | NotPlaced = ...,
        b: B | NotPlaced = ...,
        c: C | NotPlaced = ...,
        /,
        *rest: Any,
        **kwargs: Any,
    ) -> R: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with user_frames:
            parameter = self.type_signature.parameter
            argument = pack_argument(self.__name__, parameter, self._keywords, args, kwargs)
            check_visible(self._captured)
            if record := current_record():
                (record.steps if is_tracing() else record.run).add(self)
            if not is_tracing():
                _check_closed(self._graph)
                try:
                    return current_executor().invoke(self, argument)
                except FedtypesError as error:
                    for cohort in (*args, *kwargs.values()):
                        if error.client is not None and isinstance(cohort, Sequence):
                            name_client(error, getattr(cohort, "client_ids", ()))
                    raise
            message = f"the argument of `{self.__name__}` has the wrong type"
            inputs = [] if parameter is None else to_vars(argument, parameter, message)
            outputs = inline(self._graph, [*inputs, *self._captured])
            return from_vars(self.type_signature.result, outputs, declared=True)

    def __repr__(self) -> str:
        return f"<computation {self.__name__}: {self.type_signature}>"


def _is_closed(graph: Graph) -> bool:
    """Whether it uses no unknown size of a function around it."""
    return graph.free_symbols <= {COHORT_SIZE}


def _check_closed(graph: Graph) -> None:
    if not _is_closed(graph):
        raise FedtypesTypeError(
            "this computation uses an unknown size of the function that it was defined in",
            Code.LEAKED_TRACER,
            hint="define it outside that function, and pass it the array whose size it needs",
        )


def _check_nesting(graph: Graph) -> None:
    level = {graph}
    for _ in range(MAX_NESTING + 1):
        level = {inner for outer in level for node in outer.nodes for inner in node.subgraphs}
    if level:
        raise beyond_limit(f"loops, branches and mapped functions nest at most {MAX_NESTING} deep")


def _check_declared(name: str, parameter: Type | None, returns: Type | None, local: bool) -> None:
    declared = [type_ for type_ in (parameter, returns) if type_ is not None]
    if any(contains(type_, FunctionType) for type_ in declared):
        hint = "let a Python function around this one take or return it"
        raise signature_error(f"`{name}` cannot take or return a function", hint)
    if local and any(contains(type_, FederatedType) for type_ in declared):
        hint = "declare the types of the members, or make it a `federated_computation`"
        raise FedtypesTypeError(
            f"the local computation `{name}` has a placed type", Code.PLACEMENT, hint=hint
        )


def _bind_result(function: Callable[..., Any], result: Any, returns: Type | None) -> tuple[Type, list[Var]]:
    """The type and the variables of what `function` returned. An error points at its `return`."""
    check_returned(result, function)
    try:
        if returns is None:
            returns, outputs = flatten(result)
        else:
            outputs = to_vars(result, returns, f"`{name_of(function)}` does not return the declared type")
        check_visible(outputs)
    except FedtypesError as error:
        error.span = return_span(function)
        raise
    return returns, outputs


def trace(
    function: Callable[..., Any], parameter: Type | None, unpack: bool, returns: Type | None, *, local: bool
) -> Computation:
    """Runs `function` on a traced argument. With `unpack` it gets the argument's fields."""
    name, parameters = name_of(function), Parameters.of(function)
    _check_declared(name, parameter, returns, local)
    with new_scope() as scope, unmasked_refusals(), watching(function, scope):
        scope.is_federated = not local
        args = [] if parameter is None else [declare(scope, parameter)]
        result = function(*(parameters.spread(args[0]) if unpack else args))
        returns, outputs = _bind_result(function, result, returns)
        closure = scope.finish(outputs)
    _check_nesting(closure.graph)
    if local:
        check_local(closure.graph)
    keywords = () if unpack else parameters.names[:1]
    computation = Computation(
        name, FunctionType(parameter, returns), closure, keywords, definition_span(function)
    )
    computation.__doc__ = getattr(function, "__doc__", None)
    if (record := current_record()) and (origin := record.origins.get(computation)):
        origin.trace_again = functools.partial(trace, function, parameter, unpack, returns, local=local)
        origin.is_users = user_code(function) is not None
    return computation


def _trace_any(
    function: Callable[..., Any], parameter: Type | None, unpack: bool, returns: Type | None, *, local: bool
) -> Computation | HigherOrder:
    tracer = functools.partial(trace, local=local)
    try:
        if parameter is not None and contains(parameter, FunctionType):
            return HigherOrder(tracer, function, parameter, unpack, returns)
        return tracer(function, parameter, unpack, returns)
    except RecursionError:
        if is_tracing():
            raise
        error = beyond_limit(f"`{name_of(function)}` nests calls too deeply, or without end")
        error.hint = "tracing cannot see when a recursion stops: write a loop with `ft.ops.while_loop`"
        raise error from None


class Polymorphic:
    """A computation without declared types. It is traced once for each type of argument."""

    def __init__(self, function: Callable[..., Any], tracer: Tracer, returns: Type | None) -> None:
        self.__name__, self.__doc__ = name_of(function), getattr(function, "__doc__", None)
        self._function, self._tracer, self._returns = function, tracer, returns
        self._parameters = Parameters.of(function)
        self._traced: dict[Any, Computation] = {}

    @property
    def type_signature(self) -> NoReturn:
        message = f"`{self.__name__}` is polymorphic, so it has no one signature"
        raise FieldError(message, Code.SIGNATURE, hint=POLYMORPHIC_HINT)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with user_frames:
            if kwargs:
                names = self._parameters.up_to(len(args), kwargs)
                args = tuple(pack(self.__name__, names, args, kwargs))
            elif len(args) == 1 and not self._parameters.accepts(1) and fields_of(unzip(args[0])):
                args = tuple(self._parameters.spread(unzip(args[0])))
            if not self._parameters.accepts(len(args)):
                count = self._parameters.required
                raise signature_error(f"`{self.__name__}` takes {count} arguments, and gets {len(args)}")
            return self._for_types([type_of(arg) for arg in args])(*args)

    def _for_types(self, types: Sequence[Type]) -> Any:
        key = tuple(map(identity, types))
        if (known := self._traced.get(key)) is not None:
            return known
        if record := current_record():
            record.polymorphic.pop(self, None)
        traced = _trace_with(self._tracer, self._function, types, self._returns)
        # What captures outer values is valid only while their function is being traced.
        if isinstance(traced, Computation) and not traced._captured and _is_closed(traced._graph):
            self._traced[key] = traced
        return traced

    def __repr__(self) -> str:
        return f"<polymorphic computation {self.__name__}>"


def _trace_with(tracer: Tracer, function: Any, types: Sequence[Type], returns: Type | None) -> Any:
    if not types:
        return tracer(function, None, False, returns)
    return tracer(function, *Parameters.of(function).parameter_type(name_of(function), types), returns)


def define(tracer: Tracer, args: Sequence[Any], returns: Any, *, is_federated: bool = False) -> Any:
    """What each of the decorators does, whether it is given types, a function, or both."""
    has_function = bool(args) and _is_function(args[0])
    declared = attempt(functools.partial(_declared_types, args[1:] if has_function else args, returns))

    def decorate(function: Callable[..., Any]) -> Any:
        with user_frames:
            if declared is POISON or function is POISON:
                return POISON
            if not callable(function):
                raise signature_error(f"expected a function to trace, found {function!r}")
            types, result = declared
            parameters, checked = Parameters.of(function), tracer
            annotations = attempt(functools.partial(Annotations.of, function, has_types=bool(types)))
            if annotations is POISON:
                return POISON
            if annotations is not None:
                checked = annotations.checking(tracer)
                types = types or ([] if parameters.variadic else annotations.types)
            if not types and (parameters.names or parameters.variadic):
                polymorphic = Polymorphic(function, checked, result)
                if is_federated and (record := current_record()):
                    record.polymorphic[polymorphic] = definition_span(function)
                return polymorphic
            run = functools.partial(_trace_with, checked, function, types, result)
            # Errors in the library's own definitions are always raised, since it may catch them.
            return attempt(run, name_of(function)) if user_code(function) else run()

    return decorate(args[0]) if has_function else decorate


def _is_function(first: Any) -> bool:
    """Whether a decorator's first argument is the function, and not a type such as `np.float32`."""
    return first is not POISON and callable(first) and not is_annotation(first)


def _declared_types(specs: Sequence[Any], returns: Any) -> tuple[list[Type], Type | None]:
    """A lone None declares no parameter, as it does in a `FunctionType`."""
    types = [] if len(specs) == 1 and specs[0] is None else list(map(to_type, specs))
    return types, None if returns is None else to_type(returns)


@defines_federated
def federated_computation(*args: Any, returns: Any = None) -> Any:
    """Traces a function of placed values, given a type for each parameter or one struct for all.

    Use it as a decorator, or call it with the function first. `returns` declares the result's type, which
    is then checked. Annotations that use `ft.AtServer`, `ft.AtClients`, `ft.Array` or `ft.Dataset` are
    checked too, and give the types if they are full. Without types the result is polymorphic, unless
    the function takes nothing.
    """
    with user_frames:
        return define(functools.partial(_trace_any, local=False), args, returns, is_federated=True)


@defines_local
def numpy_computation(*args: Any, returns: Any = None) -> Any:
    """Traces a NumPy function of unplaced values. It is called as `federated_computation` is."""
    with user_frames:
        return define(functools.partial(_trace_any, local=True), args, returns)
