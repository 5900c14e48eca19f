"""Validators for the fields of a rule that is an attrs class. Their errors name the field.

`strength: float = attrs.field(validator=checks.number_in("[0, inf)"))`
"""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.checks import integer_in, number_in
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning.optimizers import check_optimizer

__all__ = ["integer_in", "linear_optimizer", "number_in", "optimizer"]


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
