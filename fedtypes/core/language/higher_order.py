"""Computations that take computations. A graph holds no functions, so these are traced at each call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from fedtypes.core.containers import Struct, describe
from fedtypes.core.errors import user_frames
from fedtypes.core.language.binding import Parameters, Tracer, call_with, name_of, pack_argument
from fedtypes.core.language.recovery import current_record
from fedtypes.core.language.tensors import parts_of, wrong_value
from fedtypes.core.language.values import call_opaque
from fedtypes.core.tensor.primitives.effects import Opaque
from fedtypes.core.types import FunctionType, StructType, Type
from fedtypes.core.types.leaves import as_struct, map_type
from fedtypes.core.types.relations import check_assignable


class HigherOrder:
    """A computation with a parameter of a function type. It is checked once, for any such function."""

    def __init__(
        self,
        tracer: Tracer,
        function: Callable[..., Any],
        parameter: Type,
        unpack: bool,
        returns: Type | None,
    ) -> None:
        self.__name__, self.__doc__ = name_of(function), getattr(function, "__doc__", None)
        self._tracer, self._function, self._parameter, self._unpack = tracer, function, parameter, unpack
        self._parameters = Parameters.of(function)
        parts = parts_of(as_struct(parameter), parameter)
        self._data_type = StructType([(path, t) for _, t, path in parts if not isinstance(t, FunctionType)])
        stand_ins = [
            self._typed(_stand_in(t), t, path) for _, t, path in parts if isinstance(t, FunctionType)
        ]
        self._generic = self._applied(stand_ins, returns)  # What it does with any such functions.
        self.type_signature = FunctionType(parameter, self._generic.type_signature.result)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with user_frames:
            keywords = () if self._unpack else self._parameters.names[:1]
            argument = pack_argument(self.__name__, self._parameter, keywords, args, kwargs)
            parts = parts_of(argument, self._parameter)
            functions = [self._typed(x, t, path) for x, t, path in parts if isinstance(t, FunctionType)]
            data = Struct((path, x) for x, t, path in parts if not isinstance(t, FunctionType))
            if record := current_record():  # This call is checked as it is, with the functions that it has.
                record.steps.add(self._generic)
            return self._applied(functions, self.type_signature.result)(data)

    def _typed(self, given: Any, expected: FunctionType, path: str) -> Any:
        """`given` as a computation of exactly the declared type."""
        if not callable(given):
            raise wrong_value(path, expected, describe(given))
        if isinstance(found := getattr(given, "type_signature", None), Type):
            check_assignable(expected, found, f"`{self.__name__}` cannot take this function")

        def call(*argument: Any) -> Any:
            return call_with(given, *argument) if argument else given()

        call.__name__ = path or name_of(given)
        return self._tracer(call, expected.parameter, False, expected.result)

    def _applied(self, functions: Sequence[Any], returns: Type | None) -> Any:
        """The computation of the other arguments that results from these functions."""

        def body(data: Struct) -> Any:
            given, values = iter(functions), iter(data)
            argument = map_type(
                lambda t: next(given if isinstance(t, FunctionType) else values), self._parameter
            )
            return self._function(*(self._parameters.spread(argument) if self._unpack else [argument]))

        body.__name__ = self.__name__
        return self._tracer(body, self._data_type, False, returns)

    def __repr__(self) -> str:
        return f"<computation {self.__name__}: {self.type_signature}>"


def _stand_in(type_: FunctionType) -> Callable[..., Any]:
    """A function of which only the type is known."""

    def run(*leaves: Any) -> NoReturn:
        raise AssertionError("a stand-in is traced and never run")

    return functools.partial(call_opaque, Opaque("parameter", "python", type_.parameter, type_.result, run))
