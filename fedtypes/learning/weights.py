"""The weights of a model, and their names."""

from collections.abc import Iterator
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.containers import fields_of, tree_leaves, tree_like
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


def _paths(tree: Any) -> list[tuple[str, ...]]:
    fields = fields_of(tree)
    if fields is None:
        return [()]
    return [(name or str(i), *path) for i, (name, item) in enumerate(fields) for path in _paths(item)]
