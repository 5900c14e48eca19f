"""The softmax and its logarithm. They are ops so that their gradients have a closed form."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedtypes.core.graph.nodes import Op, Shaped
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import apply, dtype_error
from fedtypes.core.tensor.primitives.elementwise import STOP_GRADIENT
from fedtypes.core.tensor.primitives.reductions import REDUCE, after_mapped_axis

Axes = tuple[int, ...]


def largest(x: Array, axes: Axes) -> Array:
    """What a softmax subtracts so as not to overflow. It cancels out, so it needs no gradient."""
    if isinstance(x, TracedArray):
        return apply(STOP_GRADIENT, apply(REDUCE, x, kind="max", axes=axes))
    return REDUCE.reference(x, kind="max", axes=axes)


def softmax_gradient(g: Array, probabilities: Array, axes: Axes) -> Array:
    """The cotangent of the logits."""
    return probabilities * (g - np.sum(probabilities * g, axes, keepdims=True))


def _softmax(x: Array, *, axes: Axes) -> Array:
    exponentials = np.exp(x - largest(x, axes))
    return exponentials / np.sum(exponentials, axes, keepdims=True)


def _log_softmax(x: Array, *, axes: Axes) -> Array:
    shifted = x - largest(x, axes)
    return shifted - np.log(np.sum(np.exp(shifted), axes, keepdims=True))


def _type(x: Shaped, *, axes: Axes) -> Shaped:
    if x.dtype.kind != "f":
        raise dtype_error("expected floats", x)
    REDUCE.infer(x, kind="max", axes=axes)
    return x


def _define(name: str, meaning: Callable[..., Any], gradient: Callable[..., Any]) -> Op:
    op: Op = Op(
        name,
        _type,
        meaning,
        lambda g, out, x, *, axes: [gradient(g, out, axes)],
        expand=meaning,
        batch=lambda mapped, x, *, axes: apply(op, x, axes=after_mapped_axis(axes)),
    )
    return op


SOFTMAX = _define("softmax", _softmax, softmax_gradient)
LOG_SOFTMAX = _define(
    "log_softmax", _log_softmax, lambda g, out, axes: g - np.exp(out) * np.sum(g, axes, keepdims=True)
)
