"""Preprocessing inside the round: each client turns what it is given into the dataset that it trains on."""

from typing import Any

import fedtypes as ft
from fedtypes.algorithms import LearningProcess
from fedtypes.algorithms.rounds.process import with_next
from fedtypes.core.checks import check_instance
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import FedtypesTypeError


def compose_dataset_computation_with_computation(
    dataset_computation: ft.Computation, computation_body: ft.Computation
) -> ft.Computation:
    """`computation_body` with `{T}@CLIENTS` in place of its `{B*}@CLIENTS`, given a computation `(T -> B*)`.

    The parameters keep their names. Exactly one of them, or one of their fields, must take `{B*}@CLIENTS`.
    """
    check_instance("dataset_computation", dataset_computation, ft.Computation)
    check_instance("computation_body", computation_body, ft.Computation)
    signature, parameter = dataset_computation.type_signature, computation_body.type_signature.parameter
    if signature.parameter is None or not isinstance(signature.result, ft.SequenceType):
        raise FedtypesTypeError(f"`dataset_computation` must turn a value into a sequence, found {signature}")
    leaves: list[Any] = [] if parameter is None else ft.tree_leaves(parameter)
    position = _position_of(ft.type_at_clients(signature.result), leaves)
    leaves[position] = ft.type_at_clients(signature.parameter)

    def preprocessed(argument: Any) -> Any:
        values = ft.tree_leaves(argument)
        values[position] = ft.federated_map(dataset_computation, values[position])
        return computation_body(tree_like(argument, values))

    composed: ft.Computation = ft.federated_computation(
        preprocessed, ft.to_type(tree_like(parameter, leaves))
    )
    return composed


def _position_of(produced: ft.Type, leaves: list[Any]) -> int:
    positions = [i for i, leaf in enumerate(leaves) if leaf.is_assignable_from(produced)]
    if len(positions) == 1:
        return positions[0]
    if positions:
        raise FedtypesTypeError(
            f"{len(positions)} parameters take {produced}, so it is unclear which is meant"
        )
    datasets = [leaf for leaf in leaves if isinstance(getattr(leaf, "member", None), ft.SequenceType)]
    raise FedtypesTypeError(
        f"the dataset computation gives {produced}, which no parameter takes",
        details=[f"expected: {leaf}" for leaf in datasets],
    )


def compose_dataset_computation_with_iterative_process(
    dataset_computation: ft.Computation, process: ft.IterativeProcess
) -> ft.IterativeProcess:
    """`process` with its `next` so composed. A learning process stays one."""
    check_instance("process", process, ft.IterativeProcess)
    next_fn = compose_dataset_computation_with_computation(dataset_computation, process.next)
    if not isinstance(process, LearningProcess):
        return ft.IterativeProcess(process.initialize, next_fn)

    def personal_weights(state: Any, client_data: Any, client_states: Any = None) -> Any:
        composed = compose_dataset_computation_with_computation(dataset_computation, process._personalization)
        return composed(state, client_data, *([] if client_states is None else [client_states]))

    composed = with_next(process, next_fn, personal_weights if process.has_personal_weights else None)
    if (mechanism := process._example_mechanism) is not None:
        composed._example_mechanism = mechanism.with_flaw(
            "a dataset computation may repeat or regroup batches"
        )
    return composed


def compose_dataset_computation_with_learning_process(
    dataset_computation: ft.Computation, process: LearningProcess
) -> LearningProcess:
    """`process` with its `next` so composed."""
    check_instance("process", process, LearningProcess)
    composed = compose_dataset_computation_with_iterative_process(dataset_computation, process)
    assert isinstance(composed, LearningProcess)
    return composed
