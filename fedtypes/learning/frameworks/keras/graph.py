"""Replays a sequential or functional Keras model with native layers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

import fedtypes as ft
from fedtypes.core.containers import fields_of
from fedtypes.core.tensor.array import Array
from fedtypes.learning.features import record_features
from fedtypes.learning.frameworks.keras.layers import Masked, Pass, Step, convert_layer
from fedtypes.learning.frameworks.source import NativeForward, Unconvertible
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights, by_name


def convert(
    model: Any, names: ModelWeights, name_of: Mapping[int, str], is_random: Callable[[], bool]
) -> NativeForward:
    """The model's forward pass in native operations.

    Args:
        name_of: The name of each variable, by its identity.
        is_random: Whether dropout acts in training.
    """
    step = _convert(model, name_of)
    penalties = {name_of[id(v)]: _penalty(v) for v in model.trainable_weights if v.regularizer is not None}

    def forward(weights: ModelWeights, x: Any, training: bool, key: Array) -> ForwardOutput:
        named = by_name(names, weights)
        state = Pass(dict(named), training, key, is_random())
        outputs = predictions_of(step(state, in_keras_containers(x, Masked)))
        predictions = keras.tree.map_structure(lambda output: output.array, outputs)
        mask = only_mask([output.mask for output in keras.tree.flatten(outputs)])
        zero = np.zeros((), keras.tree.flatten(predictions)[0].dtype)
        penalty = sum((penalty(named[name]) for name, penalty in penalties.items()), zero)
        non_trainable = tuple(state.weights[name] for name in names.non_trainable)
        return ForwardOutput(in_keras_containers(predictions), mask, non_trainable, penalty)

    return forward


def in_keras_containers(value: Any, change: Callable[[Any], Any] = lambda leaf: leaf) -> Any:
    """A struct as lists and dicts. Keys are sorted, since Keras and its backends do not keep their order."""
    fields = fields_of(value)
    if fields is None:
        return change(value)
    if fields and all(name for name, _ in fields):
        return {name: in_keras_containers(item, change) for name, item in sorted(dict(fields).items())}
    return [in_keras_containers(item, change) for _, item in fields]


def predictions_of(outputs: Any) -> Any:
    """What the loss is given: the output called `logits` if there is one, and otherwise all."""
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


def only_mask(masks: list[Array]) -> Array:
    """The mask of the predictions, from that of each output."""
    if len(masks) > 1 and any(mask is not None for mask in masks):
        hint = "return one output, or a dict in which the one that counts is called `logits`"
        raise Unconvertible("a model with several outputs cannot mask them", hint=hint)
    return masks[0]


def _penalty(variable: Any) -> Callable[[Array], Array]:
    regularizer = variable.regularizer
    if type(regularizer) not in (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2):
        raise Unconvertible(f"fedtypes has no counterpart of the regularizer of {variable.path}")
    terms = [(float(getattr(regularizer, name, 0)), f) for name, f in (("l1", np.abs), ("l2", np.square))]
    return lambda weight: sum(factor * np.sum(function(weight)) for factor, function in terms if factor)


def _convert(layer: Any, name_of: Mapping[int, str]) -> Step:
    if not type(layer).__module__.startswith("keras.") or "call" in _own_functions(layer):
        raise Unconvertible(f"{type(layer).__name__} has a `call` of its own")
    if getattr(layer, "activity_regularizer", None) is not None:
        raise Unconvertible(f"{layer.name} has an activity regularizer")
    if isinstance(layer, keras.Sequential) and layer._functional is None:
        steps = [_convert(inner, name_of) for inner in layer.layers]
        return lambda state, x: functools.reduce(lambda x, step: step(state, x), steps, x)
    if isinstance(layer, keras.Sequential | keras.Function):
        return _functional(getattr(layer, "_functional", layer), name_of)
    return _noting_input(layer, convert_layer(layer, name_of), name_of)


def _noting_input(layer: Any, step: Step, name_of: Mapping[int, str]) -> Step:
    """`step`, with its input as the features of the layer, under the path that its weights start with."""
    paths = [name_of[id(variable)] for variable in getattr(layer, "weights", ())]
    holder, found, _ = f"/{paths[0]}".rpartition(f"/{layer.name}/") if paths else ("", "", "")
    name = f"{holder}/{layer.name}"[1:] if found else layer.name

    def run(state: Pass, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Masked):
            record_features(name, args[0].array)
        return step(state, *args, **kwargs)

    return run


def _own_functions(layer: Any) -> list[str]:
    """The methods that the user has replaced on this one object."""
    modules = {name: getattr(value, "__module__", None) or "" for name, value in vars(layer).items()}
    return [name for name, module in modules.items() if not module.startswith("keras.")]


def _functional(model: Any, name_of: Mapping[int, str]) -> Step:
    """Follows the tensors back from the outputs. Masks travel with them, so nodes for masks drop out."""
    known, program = {id(tensor) for tensor in model.inputs}, []
    pending = list(model.outputs)
    while pending:
        tensor = pending[-1]
        if id(tensor) in known:
            pending.pop()
            continue
        layer, node_index, _ = tensor._keras_history
        step, (args, kwargs) = _convert(layer, name_of), _arguments(layer, node_index)
        missing = [part for part in _tensors((args, kwargs)) if id(part) not in known]
        pending.extend(missing)
        if not missing:
            known.add(id(tensor))
            program.append((tensor, step, (args, kwargs)))

    def run(state: Pass, x: Any) -> Any:
        values = dict(zip(map(id, model.inputs), map(_as_declared, _in_order(x, model), model.inputs)))

        def looked_up(struct: Any) -> Any:
            return keras.tree.map_structure(lambda part: values.get(id(part), part), struct)

        for tensor, step, arguments in program:
            args, kwargs = looked_up(arguments)
            values[id(tensor)] = step(state, *args, **kwargs)
        outputs = looked_up(model._outputs_struct)
        return outputs[0] if isinstance(outputs, list | tuple) and len(outputs) == 1 else outputs

    return run


def _tensors(struct: Any) -> list[Any]:
    return [part for part in keras.tree.flatten(struct) if isinstance(part, keras.KerasTensor)]


def _arguments(layer: Any, node_index: int) -> tuple[Any, dict[str, Any]]:
    """Those of one call of a layer, without the masks that Keras filled in from its inputs."""
    arguments = layer._inbound_nodes[node_index].arguments
    args, kwargs = arguments.args, {k: v for k, v in arguments.kwargs.items() if v is not None}
    attached = {id(getattr(tensor, "_keras_mask", None)) for tensor in _tensors((args, kwargs))}
    for name in [name for name in kwargs if name == "mask" or name.endswith("_mask")]:
        if all(id(mask) in attached or mask is None for mask in keras.tree.flatten(kwargs[name])):
            del kwargs[name]
    if isinstance(layer, keras.layers.MultiHeadAttention):
        is_plain = kwargs.keys() <= {"query", "value", "key", "use_causal_mask"} and len(args) <= 3
    else:
        is_plain = not isinstance(layer, keras.Layer) or (len(args) == 1 and not kwargs)
    if not is_plain:
        raise Unconvertible(f"{layer.name} is called with more than its inputs")
    return args, kwargs


def _in_order(x: Any, model: Any) -> list[Masked]:
    """The inputs in the order of the model's. A dict gives them by key, or by the names of the inputs."""
    if isinstance(x, dict):
        declared = model._inputs_struct
        keys = sorted(declared) if isinstance(declared, Mapping) else [each.name for each in model.inputs]
        x = [x[key] for key in keys] if x.keys() >= set(keys) else x
    return list(keras.tree.flatten(x))


def _as_declared(x: Masked, declared: Any) -> Masked:
    """An input in the dtype of its `keras.Input`, which may also add or drop a last axis of size 1."""
    array, rank = ft.ops.asarray(x.array, declared.dtype), len(declared.shape)
    if array.ndim == rank + 1 and array.dims[-1] == 1:
        array = array[..., 0]
    elif array.ndim == rank - 1 and declared.shape[-1] == 1:
        array = array[..., None]
    return Masked(array, x.mask)
