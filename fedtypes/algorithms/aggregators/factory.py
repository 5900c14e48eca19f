"""What an aggregation factory is, and what the factories here share."""

import abc
from collections.abc import Callable
from typing import Any

import fedtypes as ft
from fedtypes.algorithms.placement import initializer, measured
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.signatures import signature_of


class UnweightedAggregationFactory(abc.ABC):
    """Makes aggregators of values alone."""

    @abc.abstractmethod
    def create(self, value_type: Any) -> ft.AggregationProcess:
        """A process whose `next(state, value)` aggregates `{value_type}@CLIENTS`."""


class WeightedAggregationFactory(abc.ABC):
    """Makes aggregators of values that each come with a weight."""

    @abc.abstractmethod
    def create(self, value_type: Any, weight_type: Any) -> ft.AggregationProcess:
        """A process whose `next(state, value, weight)` aggregates `{value_type}@CLIENTS`."""


def check_factory(name: str, factory: Any) -> None:
    """Raises unless `factory` can create aggregators."""
    if isinstance(factory, type) or not callable(getattr(factory, "create", None)):
        hint = "call it to make an instance" if isinstance(factory, type) else None
        raise FedtypesTypeError(f"`{name}` must be an aggregation factory, found {factory!r}", hint=hint)


def is_weighted(factory: Any) -> bool:
    """Whether `factory.create` takes the type of a weight."""
    if hasattr(factory, "is_weighted"):  # A wrapper, whose answer is that of the factory inside it.
        return bool(factory.is_weighted)
    return len(signature_of(factory.create).parameters) > 1


def check_unweighted(name: str, factory: Any) -> None:
    """Raises unless `factory` can create aggregators that take no weight."""
    check_factory(name, factory)
    if is_weighted(factory):
        raise FedtypesTypeError(f"`{name}` must be an unweighted factory such as a sum, found {factory!r}")


def to_value_type(spec: Any, kinds: str = "f") -> ft.Type:
    """`spec` as a type, whose leaves must be tensors of known shape and of one of NumPy's dtype `kinds`."""
    value_type = ft.to_type(spec)
    for leaf in ft.tree_leaves(value_type):
        is_tensor = isinstance(leaf, ft.TensorType) and leaf.shape is not None and None not in leaf.shape
        if not is_tensor or leaf.dtype.kind not in kinds:
            wanted = {"f": "floats", "i": "signed integers"}.get(kinds, "numbers")
            message = f"this aggregator needs unplaced {wanted} of known shape, found {leaf}"
            raise FedtypesTypeError(message, Code.DTYPE)
    return value_type


def to_weight_type(spec: Any) -> ft.Type:
    """`spec` as a type, which must be that of one number."""
    found = None if spec is None else ft.to_type(spec)
    if not isinstance(found, ft.TensorType) or found.shape != () or found.dtype.kind not in "iuf":
        raise FedtypesTypeError(f"the weight must be one number for each client, found {found}")
    return found


class Aggregator(ft.AggregationProcess):
    """The process that starts in `first_state()` and steps by tracing `next_fn(state, value[, weight])`."""

    def __init__(
        self,
        first_state: Callable[[], Any],
        next_fn: Callable[..., Any],
        value_type: ft.Type,
        weight_type: Any = None,
        mechanism: PrivacyMechanism | None = None,
    ) -> None:
        initialize = initializer(first_state)
        members = [value_type] if weight_type is None else [value_type, to_weight_type(weight_type)]
        types = initialize.type_signature.result, *map(ft.type_at_clients, members)
        super().__init__(initialize, ft.federated_computation(next_fn, *types))
        self.mechanism = mechanism


def stateless_aggregator(aggregate: ft.Computation) -> ft.AggregationProcess:
    """A computation from a value at the clients, and perhaps a weight, to one at the server, as a process."""
    parameter = aggregate.type_signature.parameter
    takes: list[Any] = list(parameter) if isinstance(parameter, ft.StructType) else [parameter]
    if len(takes) not in (1, 2) or any(getattr(x, "placement", None) is not ft.CLIENTS for x in takes):
        message = f"an aggregator must take a value, and perhaps a weight, at CLIENTS: found {parameter}"
        raise FedtypesTypeError(message, Code.SIGNATURE)

    def next_fn(state: Any, value: Any, weight: Any = None) -> Any:
        return measured(state, aggregate(value) if weight is None else aggregate(value, weight))

    return Aggregator(tuple, next_fn, *(x.member for x in takes))
