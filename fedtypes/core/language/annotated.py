"""Reads a computation's types from its function's annotations, and checks the function against them."""

import functools
import re
import sys
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any

import attrs

from fedtypes.core.containers import Struct
from fedtypes.core.language.binding import Parameters, Tracer, name_of
from fedtypes.core.spans import definition_span, return_span, user_code
from fedtypes.core.types import StructType, Type
from fedtypes.core.types.annotations import FULL_TYPE_HINT, Reader, annotations_of, disagreements, is_full
from fedtypes.core.types.classes import invalid
from fedtypes.core.types.relations import mismatch

_OUR_NAMES = re.compile(r"\b(AtServer|AtClients|ft\.Array)\b")


@attrs.frozen
class Annotations:
    """The types that a function's annotations give, in full or in part."""

    parameters: dict[str, Type]
    result: Type

    @staticmethod
    def of(function: Callable[..., Any], *, has_types: bool) -> "Annotations | None":
        """None unless one of them uses a class of fedtypes: `x: float` alone leaves a function polymorphic.

        A wrapper's annotations do not count. It copies those of the function inside, and like `ft.grad`
        it may take or return something else. Nor do the library's, which are for mypy and pyright alone.
        """
        plain: Any = function.func if isinstance(function, functools.partial) else function
        is_own = user_code(plain) and not hasattr(plain, "__wrapped__")
        if not is_own or not (annotations := annotations_of(plain)):
            return None
        parameters, local_names = Parameters.of(function), _local_names(plain.__code__)
        names = {**plain.__globals__, **local_names}

        def read(reader: Reader) -> Annotations:
            given = [annotations.get(name, Any) for name in (*parameters.names, "return")]
            *types, result = (reader.read(annotation, names) for annotation in given)
            return Annotations(dict(zip(parameters.names, types)), result)

        found = read(reader := Reader(local_names, defines=not has_types))
        is_meant = reader.is_marked or any(map(_OUR_NAMES.search, reader.failures))
        if is_meant and reader.failures and not has_types:
            hint = f"define or import its names above the function, and {FULL_TYPE_HINT}"
            raise invalid(f"cannot evaluate the annotation {reader.failures[0]}", hint)
        if not reader.is_marked:
            return None
        is_polymorphic = not has_types and parameters.names and not found.types
        return read(Reader(local_names, defines=False)) if is_polymorphic else found

    @property
    def types(self) -> list[Type]:
        """A type for each parameter, or none unless all are given in full."""
        types = list(self.parameters.values())
        return types if all(map(is_full, types)) else []

    def checking(self, tracer: Tracer) -> Tracer:
        """A tracer that holds its function to these annotations. A full result serves as `returns=` does."""

        def trace(function: Any, parameter: Type | None, unpack: bool, returns: Type | None) -> Any:
            if parameter is not None:
                self._check_parameters(function, parameter, unpack)
            declared = self.result if returns is None and is_full(self.result) else returns
            traced = tracer(function, parameter, unpack, declared)
            if problems := list(disagreements(self.result, traced.type_signature.result)):
                error = mismatch(f"`{name_of(function)}` does not return the annotated type", problems)
                error.span = return_span(function)
                raise error
            return traced

        return trace

    def _check_parameters(self, function: Any, parameter: Type, unpack: bool) -> None:
        given = [parameter]
        if unpack and isinstance(parameter, StructType):
            given = Parameters.of(function).spread(Struct(parameter.items()))
        problems = [
            problem
            for (name, annotated), found in zip(self.parameters.items(), given)
            for problem in disagreements(annotated, found, name)
        ]
        if problems:
            error = mismatch(f"the parameters of `{name_of(function)}` are not as annotated", problems)
            error.hint, error.span = "make the annotations and the types agree", definition_span(function)
            raise error


def _local_names(code: CodeType) -> dict[str, Any]:
    """The variables of the running functions and class bodies in whose text `code` stands.

    Under `from __future__ import annotations` only these know an alias that a builder makes for its sizes.
    """
    names: dict[str, Any] = {}
    if "." in code.co_qualname:
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name != "<module>" and any(each is code for each in frame.f_code.co_consts):
                names, code = {**frame.f_locals, **names}, frame.f_code
    return names
