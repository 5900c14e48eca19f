"""The weights of a model, and their names."""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.containers import fields_of, tree_leaves, tree_like
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.learning.batches import as_type


@attrs.frozen
class ModelWeights:
    """Two structs of arrays: those that gradients change, and the others, such as running statistics."""

    trainable: Any
    non_trainable: Any = ()

    def __iter__(self) -> Iterator[Any]:
        return iter((self.trainable, self.non_trainable))


def names_from_paths(weights: ModelWeights) -> ModelWeights:
    """Names each weight by the way to it, as in `encoder/kernel` or `trainable/0`.

    The group comes first only if the names would be unclear without it.
    """
    paths = _paths(weights)
    short = [path[1:] for path in paths]
    is_clear = len(set(short)) == len(short) and all(path and not path[0].isdigit() for path in short)
    names: ModelWeights = tree_like(weights, map("/".join, short if is_clear else paths))
    return names


def by_name(names: Any, weights: Any) -> dict[str, Any]:
    """The leaves of `weights` under the corresponding leaves of `names`."""
    return dict(zip(tree_leaves(names), tree_leaves(weights), strict=True))


def conform(weights: Any, like: Any) -> Any:
    """`weights` in the containers, order and dtypes of `like`. Any other difference raises."""
    return as_type(weights, ft.type_from_tensors(like), "the weights do not have the model's type")


def matching(known: Sequence[str], patterns: Iterable[str], what: str) -> tuple[str, ...]:
    """The `known` names that some pattern fits. Each pattern must fit one."""
    if isinstance(patterns, Iterable):
        patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    if not isinstance(patterns, list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise FedtypesTypeError(f"{what} must be a list of names, found {patterns!r}")
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in known):
            raise FedtypesValueError(f"no weight is called {pattern!r}", hint=f"the model has {known}")
    return tuple(name for name in known if any(_matches(name, pattern) for pattern in patterns))


def last_layer(layers: Sequence[str], names: Sequence[str]) -> str:
    """The last of `layers` that holds a weight of these `names`, or else the holder of the last name."""
    for layer in reversed(layers):
        if any(_lies_in(name, layer) for name in names):
            return layer
    # A number, as in `trainable/0`, names no part of a layer.
    return re.sub(r"[/.](?!\d+$)[^/.]*$", "", names[-1]) if names else ""


def _lies_in(name: str, layer: str) -> bool:
    return name == layer or name.startswith((f"{layer}/", f"{layer}."))


def _matches(name: str, pattern: str) -> bool:
    return _lies_in(name, pattern) or fnmatch.fnmatchcase(name, pattern)


def _paths(tree: Any) -> list[tuple[str, ...]]:
    fields = fields_of(tree)
    if fields is None:
        return [()]
    return [(name or str(i), *path) for i, (name, item) in enumerate(fields) for path in _paths(item)]
