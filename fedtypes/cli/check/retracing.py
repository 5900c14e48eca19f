"""Finds the impurity that tracing does not notice, by tracing a function again and comparing constants."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.graph.nodes import Node
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.purity import RANDOM_HINT
from fedtypes.core.language.recovery import Origin, Poisoned, recording
from fedtypes.core.spans import Span
from fedtypes.core.tensor.operands import CONSTANT

_MESSAGE = (
    "this constant differs each time it is traced: randomness, a clock or a counter has been frozen into it"
)


def impurities(origins: Mapping[Computation, Origin]) -> Iterator[FedtypesError]:
    """One error for each computation whose constants change from one trace to the next."""
    for computation, origin in origins.items():
        constants = _constants(computation)
        if origin.trace_again and constants and (origin.is_users or _ran_users_code(computation, constants)):
            second = _traced_again(origin.trace_again)
            # The first trace may differ honestly, if a variable that it read was assigned since.
            third = _traced_again(origin.trace_again) if second and _difference(constants, second) else None
            if second and third and (span := _difference(second, third)):
                yield FedtypesValueError(_MESSAGE, Code.IMPURE, hint=RANDOM_HINT, span=span)


def _constants(computation: Computation) -> list[Node]:
    return [node for node in computation._graph.walk() if node.op is CONSTANT]


def _ran_users_code(computation: Computation, constants: Iterable[Node]) -> bool:
    """Whether a function of the library's has called one of the user's, such as a loss or a layer."""
    caller = computation._span and computation._span._code
    codes = {node.span._code for node in constants if node.span}
    return any(code and code is not caller and code.co_name != "<module>" for code in codes)


def _traced_again(trace: Callable[[], Any]) -> list[Node] | None:
    """None if that fails, as it does for a function that read the traced values of one around it."""
    with (
        contextlib.redirect_stdout(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        contextlib.suppress(Exception, Poisoned),
        recording(),
    ):
        return _constants(trace())
    return None


def _difference(first: list[Node], second: list[Node]) -> Span | None:
    for a, b in zip(first, second):
        if (
            a.params["value"] is not b.params["value"]
            and a.params["value"].tobytes() != b.params["value"].tobytes()
        ):
            return a.span
    return first[0].span if len(first) != len(second) else None
