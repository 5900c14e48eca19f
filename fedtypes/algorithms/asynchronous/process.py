"""`AsynchronousProcess`, the shape of an algorithm whose server takes uploads as they come."""

from collections.abc import Callable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.algorithms.placement import at_server
from fedtypes.algorithms.rounds.process import LearningProcessOutput, check_accessors, field_names, require
from fedtypes.core.checks import check_integer, check_number
from fedtypes.core.errors import FedtypesValueError, user_frames
from fedtypes.core.templates.processes import require_computation
from fedtypes.core.types.classes import contains
from fedtypes.core.types.relations import check_assignable

_KEY, _STALENESS = ft.TensorType(np.uint64), ft.TensorType(np.int32)


class AsynchronousProcess:
    """A server and its clients, as five local computations that are checked against one another.

    The parts are unplaced, since each runs at one party: all that crosses the network is the message `M`
    and the upload `U`. A round is the time from one `step` to the next, and a version is the number of steps
    so far. An upload's staleness is the server's version minus the one that its client started from.

    Args:
        initialize: `( -> S)`, the server's first state.
        send: `(S -> M)`, what a client starts from. It runs once for each version, on the state that
            `initialize` or `step` gave.
        work: `(<M,D,uint64> -> U)`, a client's work on its data, with a random key of its own.
        receive: `(<S,U,int32> -> S)`, how the server takes in an upload with its staleness.
        step: `(S -> <S,metrics>)`, which ends a round.
        buffer_size: A round ends after this many uploads, and a client that is done is replaced at once.
        quorum: In place of `buffer_size`: each round starts a cohort, and ends when this share has replied.
        max_staleness: An upload that is staler is discarded, and counts for nothing.
        get_model_weights: `(S -> W)`, if the process trains a model.
        set_model_weights: `(<S,W> -> S)`, likewise.
        seed: Of the clients' keys.

    Attributes:
        exchange: The parts in their places: a round in which no upload is stale. It tells the traffic and
            the flows of the process.
    """

    def __init__(
        self,
        initialize: ft.Computation,
        send: ft.Computation,
        work: ft.Computation,
        receive: ft.Computation,
        step: ft.Computation,
        *,
        buffer_size: int | None = None,
        quorum: float | None = None,
        max_staleness: int | None = None,
        get_model_weights: ft.Computation | None = None,
        set_model_weights: ft.Computation | None = None,
        seed: int = 0,
    ) -> None:
        with user_frames:
            _check_timing(buffer_size, quorum, max_staleness)
            check_integer("seed", seed)
            self.state_type = _check_parts(initialize, send, work, receive, step)
            if get_model_weights is not None or set_model_weights is not None:
                check_accessors(self.state_type, get_model_weights, set_model_weights)
            self.initialize, self.send, self.work = initialize, send, work
            self.receive, self.step = receive, step
            self.get_model_weights, self.set_model_weights = get_model_weights, set_model_weights
            self.buffer_size, self.quorum = buffer_size, quorum
            self.max_staleness, self.seed = max_staleness, seed
            self.exchange = self._place_parts(ft.federated_broadcast)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.exchange.type_signature}>"

    def _place_parts(self, broadcast: Callable[[Any], Any]) -> ft.Computation:
        def receive_fresh(state: Any, upload: Any) -> Any:
            return self.receive(state, upload, np.int32(0))

        def exchange(state: Any, client_data: Any, keys: Any) -> Any:
            message = broadcast(ft.federated_map(self.send, state))
            uploads = ft.federated_collect(ft.federated_map(self.work, (message, client_data, keys)))
            state, metrics = ft.federated_map(self.step, ft.sequence_reduce(uploads, state, receive_fresh))
            return LearningProcessOutput(at_server(state), at_server(metrics))

        takes: Any = self.work.type_signature.parameter
        types = ft.type_at_server(self.state_type), ft.type_at_clients(takes[1]), ft.type_at_clients(_KEY)
        placed: ft.Computation = ft.federated_computation(exchange, *types)
        return placed


def _check_timing(buffer_size: int | None, quorum: float | None, max_staleness: int | None) -> None:
    if (buffer_size is None) == (quorum is None):
        raise FedtypesValueError("give either `buffer_size` or `quorum`, to say when a round ends")
    if buffer_size is not None:
        check_integer("buffer_size", buffer_size, 1)
    if quorum is not None:
        check_number("quorum", quorum, "(0, 1]")
    if max_staleness is not None:
        check_integer("max_staleness", max_staleness, 0)


def _check_parts(initialize: Any, send: Any, work: Any, receive: Any, step: Any) -> ft.Type:
    """The type of the state, if each part takes what the others give."""
    first, sends, works, receives, steps = (
        _local_signature("initialize", initialize),
        _local_signature("send", send, "the state"),
        _local_signature("work", work, "the message", "the client's data", "a key"),
        _local_signature("receive", receive, "the state", "an upload", "its staleness"),
        _local_signature("step", step, "the state"),
    )
    state: ft.Type = receives.parameter[0]
    require(len(field_names(steps.result)) == 2, "`step` must return the state and metrics", steps.result)
    for expected, found, rule in (
        (state, first.result, "`receive` does not take the state that `initialize` returns"),
        (sends.parameter, state, "`send` does not take the state that `receive` takes"),
        (works.parameter[0], sends.result, "`work` does not take the message that `send` returns"),
        (works.parameter[2], _KEY, "`work` must take a key last"),
        (receives.parameter[1], works.result, "`receive` does not take the upload that `work` returns"),
        (receives.parameter[2], _STALENESS, "`receive` must take the staleness last"),
        (state, receives.result, "`receive` does not return the state that it takes"),
        (steps.parameter, state, "`step` does not take the state that `receive` takes"),
        (state, steps.result[0], "`step` does not return the state that `receive` takes"),
    ):
        check_assignable(expected, found, rule)
    for what, type_ in (("a message", sends.result), ("an upload", works.result)):
        require(not contains(type_, ft.SequenceType), f"{what} must hold only tensors", type_)
    return state


def _local_signature(name: str, part: Any, *parameters: str) -> Any:
    require_computation(name, part)
    signature = part.type_signature
    takes = signature.parameter
    count = 0 if takes is None else len(field_names(takes)) if len(parameters) > 1 else 1
    require(count == len(parameters), f"`{name}` must take {', '.join(parameters) or 'nothing'}", signature)
    is_placed = any(
        contains(type_, ft.FederatedType) for type_ in (takes or signature.result, signature.result)
    )
    require(not is_placed, f"`{name}` runs at one party, so it must be unplaced", signature)
    return signature
