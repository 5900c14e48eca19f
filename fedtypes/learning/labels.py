"""Lines labels and masks up with predictions, without ever broadcasting one against the other."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.core.containers import describe
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.graph.dims import Shape
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.core.tensor.primitives.effects import check
from fedtypes.core.tensor.primitives.layout import ensure_shape, surely_differ


def as_array(x: Any) -> Array:
    """An array from a list. A traced array stays the same object, which may remember its logits."""
    return x if isinstance(x, TracedArray) else ft.ops.asarray(x)


def with_shape(x: Array, shape: Shape, message: str, hint: str | None = None) -> Array:
    """`x`, which must have `shape`. Unknown sizes are compared when the data arrives."""
    found = dims_of(x)
    if len(found) != len(shape) or any(map(surely_differ, found, shape)):
        raise shape_error(message, found, shape, hint=hint)
    return ensure_shape(x, shape)


def _aligned(y_true: Array, shape: Shape, message: str, hint: str | None = None) -> Array:
    y_true = ft.ops.asarray(y_true)
    found = dims_of(y_true)
    if len(found) == len(shape) + 1 and found[-1] == 1:
        y_true = y_true[..., 0]
    elif len(found) == len(shape) - 1 and shape[-1] == 1:
        y_true = y_true[..., None]
    return with_shape(y_true, shape, message, hint)


def _shape_of_predictions(y_pred: Any) -> Shape:
    if isinstance(y_pred, list | tuple | Mapping) and any(
        hasattr(p, "shape") for p in ft.tree_leaves(y_pred)
    ):
        raise FedtypesTypeError(
            f"this loss or metric takes one array of predictions, found {describe(y_pred)}",
            hint="for a model with several outputs, give a function of the labels and all of them",
        )
    return dims_of(y_pred)


def class_labels(y_true: Array, y_pred: Array, mask: Array | None = None) -> Array:
    """One label for each row of scores in `y_pred`. Where `mask` is False it is 0, whatever was given."""
    if len(_shape_of_predictions(y_pred)) < 2:
        raise shape_error("predictions need a batch axis and a last axis of classes", dims_of(y_pred))
    hint = "one-hot labels go with `CategoricalCrossentropy` and `CategoricalAccuracy`"
    is_one_hot = dims_of(y_true)[1:] == dims_of(y_pred)[1:]
    message = "the labels must have the shape of the predictions less their last axis"
    aligned = _aligned(y_true, dims_of(y_pred)[:-1], message, hint if is_one_hot else None)
    return (
        aligned
        if mask is None
        else np.where(expand_mask(mask, aligned), aligned, np.zeros((), aligned.dtype))
    )


def picker(y_true: Array, y_pred: Array, mask: Array | None = None) -> Callable[[Array], Array]:
    """A function that takes each label's entry from an array like `y_pred`. A label out of range raises."""
    # A select and a sum fuse with their neighbours, which a gather and its scatter do not.
    is_label = ft.ops.one_hot(class_labels(y_true, y_pred, mask), y_pred.shape[-1], bool)
    return lambda scores: np.sum(np.where(is_label, scores, 0), axis=-1)


def targets(y_true: Array, y_pred: Array) -> Array:
    """One target for each element of `y_pred`, of its dtype."""
    aligned = _aligned(
        y_true, _shape_of_predictions(y_pred), "the labels must have the shape of the predictions"
    )
    return aligned.astype(np.result_type(y_pred.dtype, np.float16))


def binary_targets(y_true: Array, y_pred: Array) -> Array:
    """As `targets`, for labels that must lie in [0, 1]."""
    y = targets(y_true, y_pred)
    check(~((y < 0) | (y > 1)), "a binary label is out of range: it must lie in [0, 1]", Code.INDEX)
    return y


def expand_mask(mask: Array, values: Array) -> Array:
    """A boolean for each element of `values`, from a mask over its first axes."""
    return _expand(ft.ops.asarray(mask, bool), values, "the mask")


def expand_weights(sample_weight: Array, values: Array) -> Array:
    """A weight for each element of `values`, from weights over its first axes."""
    return _expand(ft.ops.asarray(sample_weight), values, "the sample weights")


def _expand(first: Array, values: Array, what: str) -> Array:
    hint = "a loss or metric must give a value for each step, and not their mean"
    first = with_shape(
        first, dims_of(values)[: first.ndim], f"{what} must cover the first axes of the values", hint
    )
    return np.broadcast_to(first[(..., *[None] * (values.ndim - first.ndim))], values.shape)


def both(mask: Array | None, other: Array | None) -> Array | None:
    """What two masks both keep. Each covers the first axes of the same values."""
    if mask is None or other is None:
        return other if mask is None else mask
    short, long = sorted((ft.ops.asarray(mask, bool), ft.ops.asarray(other, bool)), key=lambda m: m.ndim)
    return long & expand_mask(short, long)


class MeanSums(NamedTuple):
    """A mean before its division, so that batches and clients can be added."""

    total: Any
    size: Any

    @staticmethod
    def of(values: Array, mask: Array | None = None, sample_weight: Array | None = None) -> "MeanSums":
        """The sum and the number of the values that `mask` keeps, or their weighted sum and their weight."""
        values = ft.ops.asarray(values)
        if sample_weight is not None:
            floats = values.dtype if values.dtype.kind == "f" else np.float32
            weights = expand_weights(sample_weight, values).astype(np.result_type(floats, np.float32))
            kept = both(mask, weights != 0)  # A weight of 0 also hides a value that is not finite.
            return MeanSums(
                *(MeanSums.of(x, kept).total for x in (values.astype(weights.dtype) * weights, weights))
            )
        # Counts are integers, since float32 stops counting at 2**24.
        dtype = np.result_type(values.dtype, np.float32) if values.dtype.kind == "f" else np.int64
        values = values.astype(dtype)
        if mask is None:
            return MeanSums(np.sum(values), ft.ops.asarray(values.size, np.int64)[()])
        kept = expand_mask(mask, values)
        return MeanSums(np.sum(np.where(kept, values, 0)), np.sum(kept.astype(np.int64)))


def ratio(total: Array, size: Array) -> Array:
    """The mean that `MeanSums` stand for. It is 0 if nothing was counted."""
    total = ft.ops.asarray(total)
    dtype = total.dtype if total.dtype.kind == "f" else np.float32
    return total.astype(dtype) / np.where(size == 0, 1, size).astype(dtype)[()]


def count_rows(struct: Any) -> Array:
    """The number of examples in a batch, or in a part of one, as an int64."""
    return ft.ops.asarray(ft.ops.asarray(ft.tree_leaves(struct)[0]).shape[0], np.int64)[()]


def batch_sums(
    values: Array, y_true: Any, mask: Array | None, sample_weight: Array | None = None
) -> MeanSums:
    """The sums of what a loss or metric gave. A scalar is taken as the batch's mean, and weighs its rows."""
    values = ft.ops.asarray(values)
    if values.ndim or mask is not None or sample_weight is not None:
        return MeanSums.of(values, mask, sample_weight)
    mean, rows = values.astype(np.result_type(values.dtype, np.float32)), count_rows(y_true)
    return MeanSums(np.where(rows > 0, mean * rows.astype(mean.dtype), 0)[()], rows)
