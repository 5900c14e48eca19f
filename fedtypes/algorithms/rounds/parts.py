"""The templates of the parts that `compose_learning_process` joins, and the plain distributor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import fedtypes as ft
from fedtypes.algorithms import structs
from fedtypes.algorithms.placement import initializer, measured, member_type
from fedtypes.algorithms.privacy.dp_sgd import ExampleMechanism
from fedtypes.algorithms.rounds.process import check_client_states, field_names, is_at, require


class ClientResult(NamedTuple):
    """What client work leaves at each client.

    Attributes:
        update: What the aggregator gets. For a gradient method, the direction in which the loss rises.
        update_weight: Its weight. 0 says that the client has nothing to add.
        non_trainable_update: How far the non-trainable weights fell, with `()` for each that stays as it is.
        client_state: The client's next state, if it keeps one.
    """

    update: Any
    update_weight: Any
    non_trainable_update: Any = ()
    client_state: Any = ()


class _Part(ft.MeasuredProcess):
    """A measured process whose state and measurements are at the server."""

    def _check_placements(self, arguments: dict[str, Any], result: Any) -> None:
        signature: Any = self.next.type_signature
        has_all = len(field_names(signature.parameter)) > len(arguments)
        require(has_all, f"`next` must take the state, {' and '.join(arguments)}", signature.parameter)
        found = [*list(signature.parameter)[1 : 1 + len(arguments)], *signature.result]
        wanted = {**arguments, "the state": ft.SERVER, "the result": result, "the measurements": ft.SERVER}
        for (name, placement), type_ in zip(wanted.items(), found):
            require(
                is_at(placement, type_), f"{name} of a {type(self).__name__} must be at {placement}", type_
            )


class DistributionProcess(_Part):
    """`next(state, value@SERVER)` brings the model to the clients."""

    def __init__(self, initialize_fn: ft.Computation, next_fn: ft.Computation) -> None:
        super().__init__(initialize_fn, next_fn)
        self._check_placements({"the value": ft.SERVER}, ft.CLIENTS)


class ClientWorkProcess(_Part):
    """`next(state, weights@CLIENTS, data@CLIENTS)` gives a `ClientResult` at each client.

    Its measurements are the round's `train` metrics. `next` may also have the parameters `round_num`
    and `server_weights`, both at SERVER.

    Args:
        initialize_client: `( -> C)`, if clients keep a state. `next` then takes `client_states`.
        learns_from_clients: Whether the state at the server comes to depend on the clients' data, which
            would void differential privacy. By default any state is taken to.
    """

    # Only `build_client_work` sets these four, from its rule and its options.
    _example_mechanism: ExampleMechanism | None = None
    _sees_cohort = False
    """Whether a client's result depends on other clients of its round, which voids differential privacy."""
    _server_step: ft.Computation | None = None
    """From its state, the aggregated update and the weights, to its state and the finalizer's update."""
    _personalize: Callable[..., Any] | None = None
    """Each client's own weights, from the placed state, weights, data, `round_num` and `client_states`."""

    def __init__(
        self,
        initialize_fn: ft.Computation,
        next_fn: ft.Computation,
        *,
        initialize_client: ft.Computation | None = None,
        learns_from_clients: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        self._check_placements({"the weights": ft.CLIENTS, "the data": ft.CLIENTS}, ft.CLIENTS)
        signature: Any = next_fn.type_signature
        result = member_type(signature.result.result)
        require(
            field_names(result) == list(ClientResult._fields), "the result must be a ClientResult", result
        )
        takes_states = "client_states" in field_names(signature.parameter)
        rule = "`next` must take `client_states` if, and only if, there is an `initialize_client`"
        require(takes_states == (initialize_client is not None), rule, signature.parameter)
        if takes_states:
            check_client_states(initialize_client, signature.parameter.client_states)
        self.initialize_client = initialize_client
        has_state = not structs.is_empty(self.state_type)
        self.learns_from_clients = has_state if learns_from_clients is None else learns_from_clients


class FinalizerProcess(_Part):
    """`next(state, weights@SERVER, update@SERVER)` gives the new weights.

    `next` may also have the parameters `round_num` and `train_metrics`.
    """

    def __init__(self, initialize_fn: ft.Computation, next_fn: ft.Computation) -> None:
        super().__init__(initialize_fn, next_fn)
        self._check_placements({"the weights": ft.SERVER, "the update": ft.SERVER}, ft.SERVER)


def build_broadcast_process(value_type: Any) -> DistributionProcess:
    """The distributor that sends the value as it is."""
    return stateless_distributor(ft.federated_broadcast, value_type)


def stateless_distributor(send: Callable[[Any], Any], value_type: Any) -> DistributionProcess:
    """The distributor in which `send` brings a value from the server to the clients."""

    def distribute(state: Any, value: Any) -> Any:
        return measured(state, send(value))

    initialize = initializer(tuple)
    types = initialize.type_signature.result, ft.type_at_server(value_type)
    return DistributionProcess(initialize, ft.federated_computation(distribute, *types))
