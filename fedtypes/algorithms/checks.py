"""Checks of an algorithm's arguments, which raise the library's errors.

Most are attrs validators: `strength: float = attrs.field(validator=checks.number_in("[0, inf)"))`.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import check_instance, integer_in, number_in
from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.learning import Model
from fedtypes.learning.optimizers import check_optimizer

__all__ = ["head_of", "integer_in", "linear_optimizer", "number_in", "optimizer", "require"]


def require(condition: bool, message: str, hint: str | None = None) -> None:
    """Raises an error that is also a ValueError, unless `condition` holds."""
    if not condition:
        raise FedtypesValueError(message, hint=hint)


def head_of(model: Model, head: Iterable[str] | None) -> tuple[str, ...]:
    """The names of the weights that `head` picks, by default the last layer's. A body must remain."""
    check_instance("model", model, Model)
    if head is None and not getattr(model, "converted", True):
        message = f"the head is taken to be {model.last_layer!r}, the layer that the model declares last"
        hint = "a model that is not converted hides the order of its layers, so give `head`"
        warn(message, Code.DOUBTFUL_DATA, hint=hint)
    names = model.match_weights(model.last_layer if head is None else head)
    trainable = ft.tree_leaves(model.weight_names.trainable)
    require(
        0 < len(set(trainable) & set(names)) < len(trainable),
        f"the head must be some of the trainable weights, and not all: found {list(names)}",
        f"choose `head` from {trainable}",
    )
    return names


def optimizer(_: Any, field: Any, value: Any) -> None:
    """The field holds an optimizer."""
    check_optimizer(field.name, value)


def linear_optimizer(_: Any, field: Any, value: Any) -> None:
    """The field holds an optimizer whose step is linear in the gradient: SGD, with or without momentum."""
    check_optimizer(field.name, value)
    state, slopes = value.initialize(ft.TensorType(np.float32)), np.array([1, 2, 2**20], np.float32)
    moves = np.array([value.next(state, np.float32(0), slope)[1] for slope in slopes])
    if not np.allclose(moves, moves[0] * slopes, atol=0):
        raise FedtypesValueError(
            f"this algorithm reads gradients off the weights, so the steps of `{field.name}` must be linear "
            "in them",
            hint="use `build_sgdm` without `clip_norm` on the clients; the server may use any optimizer",
        )
