"""Shorthands for placed values and the processes made of them."""

from collections.abc import Callable
from typing import Any

import fedtypes as ft
from fedtypes.core.language.placed import unzip


def at_server(tree: Any) -> Any:
    """One value at the server, from a struct of values that are either there already or unplaced."""

    def is_placed(leaf: Any) -> bool:
        return isinstance(ft.type_from_tensors(leaf), ft.FederatedType)

    if is_placed(tree):
        return tree
    if not any(map(is_placed, ft.tree_leaves(tree))):
        return ft.federated_value(tree, ft.SERVER)
    return ft.federated_zip(
        ft.tree_map(lambda leaf: leaf if is_placed(leaf) else ft.federated_value(leaf, ft.SERVER), tree)
    )


def member_type(type_: Any) -> Any:
    """What one party holds of a placed type, or of a struct of them."""
    return ft.to_type(ft.tree_map(lambda leaf: leaf.member, type_))


def named_fields(value: Any) -> dict[Any, Any]:
    """The fields of a placed struct by name, each of them placed."""
    return {name: value[index] for index, (name, _) in enumerate(value.type_signature.member.items())}


def unzipped(value: Any) -> Any:
    """A placed struct as a struct of the same shape, in which each leaf is placed."""
    fields = unzip(value)
    return value if fields is value else ft.tree_map(unzipped, fields)


def initializer(first_state: Callable[[], Any]) -> Any:
    """The computation `( -> S@SERVER)` that starts a process in `first_state()`."""

    def initialize() -> Any:
        return at_server(first_state())

    return ft.federated_computation(initialize)


def measured(state: Any, result: Any, measurements: Any = ()) -> Any:
    """What a measured process returns, with its state and measurements gathered at the server."""
    return ft.MeasuredProcessOutput(at_server(state), result, at_server(measurements))


def next_key(key: Any) -> Any:
    """From a key at the server, the key to keep for later and one to use now."""
    return ft.federated_map(lambda key: tuple(ft.ops.random.split(key)), key)


def first_key(seed: int, purpose: str) -> Any:
    """The first key of a process. Those with different purposes are independent, though they share a seed."""
    return ft.ops.random.fold_in(ft.ops.random.key(seed), int.from_bytes(purpose.encode()[:8]))
