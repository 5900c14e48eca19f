"""Batch, instance, group, layer and RMS normalization."""

from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule, Updates, cast, scale_and_shift


def _standardized(x: Array, axes: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    """`x` without its mean and its variance over `axes`, and those two."""
    mean = np.mean(x, axes, keepdims=True)
    centred = x - mean
    variance = np.mean(centred * centred, axes, keepdims=True)
    return centred * ft.ops.rsqrt(variance + eps), mean, variance


def _running_norm(over_batch: bool) -> Rule:
    """Batch norm, or with the statistics of each example instance norm. Both work with the channels last."""

    def rule(
        x: Array,
        weight: Array | None,
        bias: Array | None,
        running_mean: Array,
        running_var: Array,
        use_input: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Updates:
        x, written = np.moveaxis(x, 1, -1), {}
        if use_input:
            output, mean, variance = _standardized(x, tuple(range(0 if over_batch else 1, x.ndim - 1)), eps)
        else:
            output = (x - running_mean) * ft.ops.rsqrt(running_var + eps)
        if use_input and running_mean is not None:
            count = cast((x if over_batch else x[0]).size // x.shape[-1], x.dtype)
            unbiased = variance * (count / np.maximum(count - 1, 1))
            for position, old, new in ((3, running_mean, mean), (4, running_var, unbiased)):
                new = np.ravel(new) if over_batch else np.mean(new, tuple(range(x.ndim - 1)))
                # One value has no unbiased variance, so it moves nothing.
                written[position] = np.where(count > 1, (1 - momentum) * old + momentum * new, old)
        return Updates(np.moveaxis(scale_and_shift(output, weight, bias), -1, 1), written)

    return rule


def _group_norm(x: Array, groups: int, weight: Array, bias: Array, eps: float, cudnn_enabled: bool) -> Array:
    x = np.moveaxis(x, 1, -1)
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    output, _, _ = _standardized(grouped, (*range(1, x.ndim - 1), x.ndim), eps)
    return np.moveaxis(scale_and_shift(output.reshape(x.shape), weight, bias), -1, 1)


def _last_axes(x: Array, shape: list[Any]) -> tuple[int, ...]:
    return tuple(range(x.ndim - len(shape), x.ndim))


def _layer_norm(x: Array, shape: list[Any], weight: Array, bias: Array, eps: float, cudnn: bool) -> Array:
    return scale_and_shift(_standardized(x, _last_axes(x, shape), eps)[0], weight, bias)


def _rms_norm(x: Array, shape: list[Any], weight: Array, eps: float | None) -> Array:
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    return scale_and_shift(
        x * ft.ops.rsqrt(np.mean(x * x, _last_axes(x, shape), keepdims=True) + eps), weight, None
    )


def _weight_norm(direction: Array, length: Array, dim: int) -> Array:
    axes = tuple(axis for axis in range(direction.ndim) if axis != dim)
    return direction * (length * ft.ops.rsqrt(np.sum(direction * direction, axes, keepdims=True)))


RULES: dict[str, Rule] = {
    "_weight_norm": _weight_norm,
    "batch_norm": _running_norm(over_batch=True),
    "group_norm": _group_norm,
    "instance_norm": _running_norm(over_batch=False),
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}
