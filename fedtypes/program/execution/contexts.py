"""Contexts in which calling a computation gives references at once, and the work happens later."""

import asyncio
import functools
from collections.abc import Coroutine
from typing import Any

from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.context import current_executor
from fedtypes.core.language.executor import Executor
from fedtypes.core.types import SERVER, FederatedType, FunctionType, StructType, Type, to_type
from fedtypes.core.types.leaves import map_type
from fedtypes.program.execution.calls import Call


def contains_only_server_placed_data(type_signature: Any) -> bool:
    """Whether a type is made of nothing but structs, tensors, sequences and values at SERVER."""
    type_ = to_type(type_signature)
    if isinstance(type_, StructType):
        return all(map(contains_only_server_placed_data, type_))
    if isinstance(type_, FederatedType):
        return type_.placement is SERVER
    return not isinstance(type_, FunctionType)


class AsyncExecutionContext(Executor):
    """Makes an executor's calls awaitable. They run on other threads, so the event loop stays free."""

    def __init__(self, executor: Executor) -> None:
        if not isinstance(executor, Executor) or isinstance(
            executor, AsyncExecutionContext | FederatedContext
        ):
            raise FedtypesTypeError(
                f"expected an executor, found {describe(executor)}", hint="give it `ft.LocalExecutor()`"
            )
        self.executor = executor

    def invoke(self, comp: Computation, arg: Any = None) -> Coroutine[Any, Any, Any]:
        """A coroutine that gives the result of `comp`."""

        async def result() -> Any:
            return await asyncio.get_running_loop().run_in_executor(None, self.executor.invoke, comp, arg)

        return result()


class FederatedContext(Executor):
    """Runs the computations of a federated program, which sees only what is at the server."""


class NativeFederatedContext(FederatedContext):
    """A federated context whose calls give references. Work starts when the first of them is awaited."""

    def __init__(self, context: AsyncExecutionContext) -> None:
        if not isinstance(context, AsyncExecutionContext):
            raise FedtypesTypeError(
                f"expected an AsyncExecutionContext, found {describe(context)}",
                hint="write `NativeFederatedContext(AsyncExecutionContext(executor))`",
            )
        self._executor = context.executor

    def invoke(self, comp: Computation, arg: Any = None) -> Any:
        """The containers of the result of `comp`, filled with references. `arg` may hold references too."""
        if not isinstance(comp, Computation):
            raise FedtypesTypeError(f"expected a computation with types, found {describe(comp)}")
        result = comp.type_signature.result
        if not contains_only_server_placed_data(result):
            raise FedtypesValueError(
                f"a program sees only what is at the server, and `{comp.__name__}` returns {result}",
                Code.PLACEMENT,
                hint="aggregate the clients' values, with `federated_mean` for example",
            )
        call = Call(functools.partial(self._executor.invoke, comp), arg)

        def references(part: Type) -> Any:
            return (
                map_type(references, part.member) if isinstance(part, FederatedType) else call.reference(part)
            )

        return map_type(references, result)


def check_in_federated_context() -> None:
    """Raises unless the innermost executor is a `FederatedContext`."""
    if not isinstance(current_executor(), FederatedContext):
        raise FedtypesValueError(
            "this must run in a federated context",
            Code.EXECUTOR,
            hint="put it under `with NativeFederatedContext(AsyncExecutionContext(executor)):`",
        )
