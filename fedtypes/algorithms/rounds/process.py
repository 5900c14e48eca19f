"""`LearningProcess`, the shape that every training algorithm has."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import fedtypes as ft
from fedtypes.algorithms.placement import member_type
from fedtypes.algorithms.privacy.dp_sgd import ExampleMechanism
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism
from fedtypes.core.checks import check_instance
from fedtypes.core.errors import Code, FedtypesTypeError


class LearningProcessOutput(NamedTuple):
    """What a round returns."""

    state: Any
    metrics: Any


class StatefulLearningProcessOutput(NamedTuple):
    """What a round returns if its clients keep a state: theirs come last, in the cohort's order."""

    state: Any
    metrics: Any
    client_states: Any


def is_at(placement: Any, type_: Any) -> bool:
    """Whether `type_` is at `placement`, or is a struct of values that all are."""
    return all(getattr(leaf, "placement", None) is placement for leaf in ft.tree_leaves(type_))


def field_names(type_: Any) -> list[str | None]:
    """The names in a struct type. Any other type has none."""
    return [name for name, _ in type_.items()] if isinstance(type_, ft.StructType) else []


def require(condition: bool, rule: str, found: Any) -> None:
    """Raises unless a process keeps a rule of its template."""
    if not condition:
        raise FedtypesTypeError(f"{rule}, found {found}", Code.TEMPLATE)


def check_client_states(initialize_client: Any, states_type: Any) -> None:
    """`initialize_client` must give what each client holds of `states_type`."""
    check_instance("initialize_client", initialize_client, ft.Computation)
    signature = initialize_client.type_signature
    require(signature.parameter is None, "`initialize_client` must take no argument", signature)
    states_type.check_assignable_from(ft.type_at_clients(signature.result))


class LearningProcess(ft.IterativeProcess):
    """An iterative process that trains a model.

    Attributes:
        initialize: `( -> S@SERVER)`.
        next: From the state and the clients' data to a `LearningProcessOutput`. With stateful clients it
            also takes and returns `client_states`, last.
        get_model_weights: `(S -> W)`.
        set_model_weights: `(<S,W> -> S)`.
        initialize_client: `( -> C)`, the state of a new client, or None if clients keep no state.
        mechanism: What `privacy_spent` needs to know, or None without differential privacy.
        has_personal_weights: Whether clients have models of their own, which `personal_weights_fn` gives
            from the placed arguments of `next`. It is traced when it is first needed.
    """

    def __init__(
        self,
        initialize_fn: ft.Computation,
        next_fn: ft.Computation,
        get_model_weights: ft.Computation,
        set_model_weights: ft.Computation,
        *,
        initialize_client: ft.Computation | None = None,
        mechanism: PrivacyMechanism | None = None,
        personal_weights_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        _check_round(self.state_type, next_fn.type_signature, initialize_client)
        check_accessors(member_type(self.state_type), get_model_weights, set_model_weights)
        self.get_model_weights, self.set_model_weights = get_model_weights, set_model_weights
        # Or None. Users know which from their algorithm, so checkers are not to demand a test.
        self.initialize_client: ft.Computation | Any = initialize_client
        self.mechanism = mechanism
        self._personal_weights_fn = personal_weights_fn
        self.has_personal_weights = personal_weights_fn is not None
        self._example_mechanism: ExampleMechanism | None = None

    def get_personal_weights(self, state: Any, client_data: Any, *client_states: Any) -> Any:
        """Each client's own `ModelWeights`, from the arguments of `next`, also inside a computation."""
        return self._personalization(state, client_data, *client_states)

    @functools.cached_property
    def _personalization(self) -> ft.Computation:
        if self._personal_weights_fn is None:
            raise FedtypesTypeError(
                "this process has no personal models", hint="all its clients use `get_model_weights(state)`"
            )
        parameter = self.next.type_signature.parameter
        computation: ft.Computation = ft.federated_computation(self._personal_weights_fn, parameter)
        computation._shared_arguments = self.next._shared_arguments
        return computation


def with_next(
    process: LearningProcess, next_fn: ft.Computation, personal_weights_fn: Callable[..., Any] | None = None
) -> LearningProcess:
    """The same process around another `next`, which must release no more than its own does."""
    other = type(process)(
        process.initialize,
        next_fn,
        process.get_model_weights,
        process.set_model_weights,
        initialize_client=process.initialize_client,
        mechanism=process.mechanism,
        personal_weights_fn=personal_weights_fn or process._personal_weights_fn,
    )
    other._example_mechanism = process._example_mechanism
    return other


def _check_round(state_type: Any, signature: Any, initialize_client: ft.Computation | None) -> None:
    is_one_value = isinstance(state_type, ft.FederatedType)
    require(is_one_value and is_at(ft.SERVER, state_type), "the state must be at SERVER", state_type)
    output = LearningProcessOutput if initialize_client is None else StatefulLearningProcessOutput
    parameter, result = signature.parameter, signature.result
    takes = "the state and the clients' data" + ("" if initialize_client is None else ", then their states")
    require(len(field_names(parameter)) == len(output._fields), f"`next` must take {takes}", parameter)
    require(is_at(ft.CLIENTS, parameter[1]), "the clients' data must be at CLIENTS", parameter[1])
    require(field_names(result) == list(output._fields), f"`next` must return a {output.__name__}", result)
    require(is_at(ft.SERVER, result.metrics), "the metrics must be at SERVER", result.metrics)
    if initialize_client is not None:
        check_client_states(initialize_client, parameter[2])
        parameter[2].check_assignable_from(result.client_states)


def check_accessors(state: Any, get_weights: Any, set_weights: Any) -> None:
    """The two computations must read and replace the weights in the unplaced `state`."""
    check_instance("get_model_weights", get_weights, ft.Computation)
    check_instance("set_model_weights", set_weights, ft.Computation)
    getter, setter = get_weights.type_signature, set_weights.type_signature
    fits = getter.parameter is not None and getter.parameter.is_assignable_from(state)
    require(fits, "`get_model_weights` must take the state, unplaced", getter)
    fits = setter.parameter is not None and setter.parameter.is_assignable_from((state, getter.result))
    require(fits, "`set_model_weights` must take the state and the weights, unplaced", setter)
    require(state.is_assignable_from(setter.result), "`set_model_weights` must return the state", setter)
