"""Replays a sequential or functional Keras model with native layers."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import keras
import numpy as np

import fedtypes as ft
from fedtypes.core.containers import fields_of
from fedtypes.core.tensor.array import Array
from fedtypes.learning import activations, labels, layers
from fedtypes.learning.frameworks.source import NativeForward, Unconvertible
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights, by_name

_RENAMED = {"MaxPooling2D": "MaxPool2D"}
# Settings that play no part once a layer has its weights.
_IRRELEVANT = ("name", "trainable", "dtype", "seed", "unroll", "use_cudnn", "renorm_momentum")
# The values at which settings that fedtypes lacks change nothing. Any other such setting must be unset.
_NEUTRAL = {"data_format": "channels_last", "dilation_rate": (1, 1), "groups": 1}


class _Masked(NamedTuple):
    array: Array
    mask: Array = None


@attrs.define
class _Pass:
    """The state of one forward pass. Each layer takes a new key, and may replace weights."""

    weights: dict[str, Array]
    training: bool
    key: Array

    def next_key(self) -> Array:
        self.key, key = ft.ops.random.split(self.key)
        return key


# From a `_Masked`, or a list of them, to the result of a layer or of a whole model.
_Step = Callable[[_Pass, Any], _Masked]


def convert(model: Any, names: ModelWeights, name_of: Mapping[int, str]) -> NativeForward:
    """The model's forward pass in native operations. `name_of` names each variable by its identity."""
    step = _convert(model, name_of)

    def forward(weights: ModelWeights, x: Any, training: bool, key: Array) -> ForwardOutput:
        state = _Pass(by_name(names, weights), training, key)
        predictions, mask = step(state, _inputs(x, model.compute_dtype))
        non_trainable = tuple(state.weights[name] for name in names.non_trainable)
        return ForwardOutput(predictions, mask, non_trainable)

    return forward


def _inputs(x: Any, float_dtype: str) -> Any:
    fields = fields_of(x)
    if fields is None:
        return _Masked(x.astype(float_dtype) if x.dtype.kind == "f" else x)
    # Keras takes the items of a dict in the order of their keys.
    return [_inputs(item, float_dtype) for _, item in sorted(fields, key=lambda field: field[0] or "")]


def _convert(layer: Any, name_of: Mapping[int, str]) -> _Step:
    name = type(layer).__name__
    if not type(layer).__module__.startswith("keras."):
        raise Unconvertible(f"{name} has a `call` of its own")
    if isinstance(layer, keras.Sequential):
        steps = [_convert(inner, name_of) for inner in layer.layers]
        return lambda state, x: functools.reduce(lambda x, step: step(state, x), steps, x)
    if isinstance(layer, keras.Function):
        return _functional(layer, name_of)
    if name in _WEIGHTLESS:
        return _weightless(layer)
    if _RENAMED.get(name, name) not in layers.__all__:
        raise Unconvertible(f"fedtypes has no counterpart of {name}")
    return _native(layer, getattr(layers, _RENAMED.get(name, name)), name_of)


def _functional(model: Any, name_of: Mapping[int, str]) -> _Step:
    """Follows the tensors back from the output. Masks travel with them, so nodes for masks drop out."""
    if len(model.outputs) != 1:
        raise Unconvertible(f"{model.name} has several outputs")
    known, program = {id(tensor) for tensor in model.inputs}, []
    pending = list(model.outputs)
    while pending:
        tensor = pending[-1]
        if id(tensor) in known:
            pending.pop()
            continue
        layer, node_index, _ = tensor._keras_history
        step, arguments = _convert(layer, name_of), layer._inbound_nodes[node_index].arguments
        if len(arguments.args) != 1 or any(v is not None for k, v in arguments.kwargs.items() if k != "mask"):
            raise Unconvertible(f"{layer.name} is called with more than its inputs")
        missing = [part for part in keras.tree.flatten(arguments.args[0]) if id(part) not in known]
        pending.extend(missing)
        if not missing:
            known.add(id(tensor))
            program.append((tensor, step, arguments.args[0]))

    def run(state: _Pass, x: Any) -> _Masked:
        values: dict[int, _Masked] = dict(zip(map(id, model.inputs), x if isinstance(x, list) else [x]))
        for tensor, step, given in program:
            inputs = (
                [values[id(part)] for part in given] if isinstance(given, list | tuple) else values[id(given)]
            )
            values[id(tensor)] = step(state, inputs)
        return values[id(model.outputs[0])]

    return run


def _settings(layer: Any, known: Any) -> dict[str, Any]:
    """The layer's settings among the `known`. Raises if any other one matters."""
    config = {key: value for key, value in layer.get_config().items() if not key.endswith("_initializer")}
    for key, value in config.items():
        if value and key not in (*known, *_IRRELEVANT) and value != _NEUTRAL.get(key):
            raise Unconvertible(f"fedtypes' {type(layer).__name__} lacks {key}={value!r}")
    if layer.dtype_policy.name not in ("float32", "float64"):
        raise Unconvertible(f"{layer.name} computes in {layer.dtype_policy.name}")
    settings = {key: config[key] for key in known if key in config and key not in ("name", "dtype")}
    for key in ("activation", "recurrent_activation"):
        if key in settings and not (isinstance(settings[key], str) and settings[key] in activations.BY_NAME):
            raise Unconvertible(f"fedtypes has no counterpart of the {key} of {layer.name}")
    return settings


def _native(layer: Any, own_class: Any, name_of: Mapping[int, str]) -> _Step:
    own = own_class(**_settings(layer, attrs.fields_dict(own_class)))
    names = {variable.name: name_of[id(variable)] for variable in layer.weights}

    def step(state: _Pass, x: _Masked) -> _Masked:
        weights = {part: state.weights[name] for part, name in names.items()}
        array = (
            x.array.astype(np.int32)
            if own_class is layers.Embedding and x.array.dtype.kind == "f"
            else x.array
        )
        output, mask, updates = own.apply(
            weights, array, training=state.training, key=state.next_key(), mask=x.mask
        )
        state.weights.update({names[part]: value for part, value in updates.items()})
        # Versions of Keras differ in which layers pass a mask on.
        return _Masked(output, mask if layer.supports_masking else None)

    return step


def _weightless(layer: Any) -> _Step:
    known, function = _WEIGHTLESS[type(layer).__name__]
    settings = _settings(layer, known)
    return lambda state, x: function(x, **settings)


def _merge(combine: Callable[..., Array]) -> Callable[..., _Masked]:
    def merge(inputs: list[_Masked], **settings: Any) -> _Masked:
        if any(x.mask is not None or x.array.ndim != inputs[0].array.ndim for x in inputs):
            raise Unconvertible("fedtypes does not merge masked inputs, or those of different ranks")
        return _Masked(combine([x.array for x in inputs], **settings))

    return merge


def _keeping_mask(function: Callable[..., Array]) -> Callable[..., _Masked]:
    return lambda x, **settings: _Masked(function(x.array, **settings), x.mask)


def _relu(x: Array, max_value: float | None, negative_slope: float) -> Array:
    x = activations.leaky_relu(x, negative_slope) if negative_slope else ft.ops.relu(x)
    return x if max_value is None else np.minimum(x, max_value)


def _rescale(x: Array, scale: Any, offset: Any) -> Array:
    x = x if x.dtype.kind == "f" else x.astype(np.float32)
    return x * ft.ops.asarray(scale, x.dtype) + ft.ops.asarray(offset, x.dtype)


def _mean_over_steps(x: _Masked) -> _Masked:
    is_kept = labels.expand_mask(np.ones((), bool) if x.mask is None else x.mask, x.array)
    total = np.sum(np.where(is_kept, x.array, 0), axis=1)
    return _Masked(ft.ops.divide_no_nan(total, np.sum(is_kept.astype(total.dtype), axis=1)))


# Keras layers that are one expression here: the settings that each takes, and its function.
_WEIGHTLESS: dict[str, tuple[tuple[str, ...], Callable[..., _Masked]]] = {
    "Add": ((), _merge(functools.partial(functools.reduce, operator.add))),
    "Average": ((), _merge(lambda arrays: functools.reduce(operator.add, arrays) / len(arrays))),
    "Concatenate": (("axis",), _merge(np.concatenate)),
    "ELU": (("alpha",), _keeping_mask(activations.elu)),
    "GlobalAveragePooling1D": ((), _mean_over_steps),
    "LeakyReLU": (("negative_slope",), _keeping_mask(activations.leaky_relu)),
    "Multiply": ((), _merge(functools.partial(functools.reduce, operator.mul))),
    "ReLU": (("max_value", "negative_slope"), _keeping_mask(_relu)),
    "Rescaling": (("scale", "offset"), _keeping_mask(_rescale)),
    "Softmax": (("axis",), _keeping_mask(ft.ops.softmax)),
    "Subtract": ((), _merge(functools.partial(functools.reduce, operator.sub))),
}
