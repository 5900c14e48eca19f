"""The PyTorch modules that `torch.fx` cannot trace, in native operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning import layers
from fedtypes.learning.frameworks.source import Unconvertible
from fedtypes.learning.frameworks.torch_functions import (
    dropout,
    on_channels_last,
    plain,
    require_defaults,
    scale_and_shift,
)
from fedtypes.learning.layers.normalization import moments, standardize

# A module's own weights by name. A rule replaces the buffers that it updates.
Weights = dict[str, Array]


def _batch_norm(module: Any, weights: Weights, key: Array, x: Any) -> Any:
    def normalize(x: Array) -> Array:
        if module.training or not module.track_running_stats:
            mean, variance = map(np.ravel, moments(x, tuple(range(x.ndim - 1))))
        else:
            mean, variance = weights["running_mean"], weights["running_var"]
        if module.training and module.track_running_stats:
            _track(module, weights, mean, variance, ft.ops.asarray(x.size // x.shape[-1], x.dtype))
        return scale_and_shift(
            standardize(x, mean, variance, module.eps), weights.get("weight"), weights.get("bias")
        )

    return on_channels_last(x, normalize)


def _track(module: Any, weights: Weights, mean: Array, variance: Array, count: Array) -> None:
    """Moves the running statistics. One value has no unbiased variance, so it moves nothing."""
    steps = weights["num_batches_tracked"] = weights["num_batches_tracked"] + 1
    rate = 1 / steps.astype(mean.dtype) if module.momentum is None else module.momentum
    for name, value in (("running_mean", mean), ("running_var", variance * count / np.maximum(count - 1, 1))):
        weights[name] = np.where(count > 1, (1 - rate) * weights[name] + rate * value, weights[name])


def _recurrent(module: Any, weights: Weights, key: Array, x: Any, hx: Any = None) -> tuple[Array, Any]:
    require_defaults(proj_size=(module.proj_size, 0))
    x, is_lstm = plain(x), isinstance(module, nn.LSTM)
    x = x if module.batch_first else np.swapaxes(x, 0, 1)
    layer = (layers.LSTM if is_lstm else layers.GRU)(module.hidden_size, use_bias=module.bias)
    last_states: list[tuple[Array, ...]] = []
    for depth in range(module.num_layers):
        if depth and module.dropout:
            x = dropout(ft.ops.random.fold_in(key, depth), x, module.dropout, module.training)
        outputs = []
        for suffix, step in [("", 1), ("_reverse", -1)][: 1 + module.bidirectional]:
            own = _keras_layout(weights, f"l{depth}{suffix}", is_lstm)
            first = (
                None if hx is None else tuple(part[len(last_states)] for part in (hx if is_lstm else [hx]))
            )
            last, output = layer.unroll(own, x[:, ::step], state=first)
            last_states.append(last)
            outputs.append(output[:, ::step])
        x = np.concatenate(outputs, axis=-1) if module.bidirectional else outputs[0]
    stacked = tuple(np.stack(parts) for parts in zip(*last_states))
    return x if module.batch_first else np.swapaxes(x, 0, 1), stacked if is_lstm else stacked[0]


def _keras_layout(weights: Weights, suffix: str, is_lstm: bool) -> Weights:
    def gates(name: str) -> Array:
        if is_lstm:
            return weights[f"{name}_{suffix}"]
        reset, update, candidate = np.split(weights[f"{name}_{suffix}"], 3)
        return np.concatenate([update, reset, candidate])

    own = {"kernel": gates("weight_ih").T, "recurrent_kernel": gates("weight_hh").T}
    if f"bias_ih_{suffix}" in weights:
        biases = gates("bias_ih"), gates("bias_hh")
        own["bias"] = biases[0] + biases[1] if is_lstm else np.stack(biases)
    return own


_RULES: dict[type, Callable[..., Any]] = {
    nn.BatchNorm1d: _batch_norm,
    nn.BatchNorm2d: _batch_norm,
    nn.GRU: _recurrent,
    nn.LSTM: _recurrent,
}


def rule(module: Any) -> Callable[..., Any]:
    """The function of the module, its weights, a key and its arguments that does what the module does."""
    if type(module) not in _RULES:
        raise Unconvertible("fedtypes has no counterpart of this module")
    return _RULES[type(module)]
