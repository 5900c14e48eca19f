"""Frozen weights: non-trainable ones that training never changes, such as the backbone under adapters.

They keep their place in `ModelWeights`, so a program can read and replace them. A round only passes them on:
no client uploads them, each downloads them once, and large ones are shared arrays, which are never copied.
"""

from collections.abc import Iterator
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.algorithms import structs
from fedtypes.core.federated.intrinsics import broadcast_partly_once
from fedtypes.core.types.leaves import count_leaves
from fedtypes.learning import Model, ModelWeights, weights_type_from_model


@attrs.frozen
class FrozenWeights:
    """Which of a model's weights are frozen in a process: one flag for each leaf of its `ModelWeights`."""

    _model: Model
    _flags: tuple[bool, ...]

    @staticmethod
    def of(model: Model, upload_type: Any = None) -> "FrozenWeights":
        """Those of the model, less any that a rule changes, which are in its non-trainable upload."""
        flags = model._frozen
        if upload_type is not None:
            others = ft.tree_map(
                lambda flag, sent: flag and structs.is_empty(sent), flags.non_trainable, upload_type
            )
            flags = ModelWeights(flags.trainable, others)
        return FrozenWeights(model, tuple(ft.tree_leaves(flags)))

    def broadcast(self, value: Any) -> Any:
        """`federated_broadcast`, in which traffic counts the frozen weights as a download made once."""
        once = [initial is not None for initial in self._initial_values(value.type_signature)]
        return broadcast_partly_once(value, once)

    def share_in(self, *computations: ft.Computation) -> None:
        """Makes calls turn the frozen weights that a program gives them into shared arrays.

        They are then copied once, and not in each round.
        """
        for computation in computations:
            initial = enumerate(self._initial_values(computation.type_signature.parameter))
            computation._shared_arguments = {i: value for i, value in initial if value is not None}

    def _initial_values(self, type_: Any) -> Iterator[Any]:
        """For each leaf of the type, its first value if it is a frozen weight, and otherwise None."""
        if isinstance(type_, ft.FederatedType) and type_.all_equal:
            yield from self._initial_values(type_.member)
        elif not isinstance(type_, ft.StructType):
            yield from [None] * count_leaves(type_)
        elif type_.python_container is ModelWeights and type_ == weights_type_from_model(self._model):
            initial = ft.tree_leaves(self._model.initial_weights)
            yield from (value if flag else None for value, flag in zip(initial, self._flags))
        else:
            for field in type_:
                yield from self._initial_values(field)
