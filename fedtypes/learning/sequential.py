"""A model from a list of layers."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import fedtypes as ft
from fedtypes.core.errors import FedtypesError, FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.layers import Layer
from fedtypes.learning.losses import Loss
from fedtypes.learning.metrics import Metric
from fedtypes.learning.model import ForwardOutput, LossFunction, Model
from fedtypes.learning.weights import ModelWeights, by_name


def from_layers(
    layers: Sequence[Layer],
    input_type: Any,
    loss: Loss | LossFunction,
    metrics: Sequence[Metric] = (),
    *,
    seed: int = 0,
) -> Model:
    """A model that passes `x` through the layers in turn.

    Its weights are tuples in layer order, drawn from `seed`, with names such as `dense_1/kernel`.
    """
    layout, named = BatchLayout.of(input_type), _name_layers(layers)
    initial = _initialize(named, layout.x_type, ft.ops.random.key(seed))
    values = {f"{name}/{part}": value for name in named for part, value in initial[name].items()}
    trainable = tuple(
        f"{name}/{part}"
        for name, layer in named.items()
        for part in initial[name]
        if layer.trainable and part not in layer.statistics
    )
    names = ModelWeights(trainable, tuple(name for name in values if name not in trainable))

    def forward(weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        current, x, mask = by_name(names, weights), layout.inputs(batch), None
        for index, (name, layer) in enumerate(named.items()):
            own = {part: current[f"{name}/{part}"] for part in initial[name]}
            x, mask, updates = layer.apply(
                own, x, training=training, key=ft.ops.random.fold_in(key, index), mask=mask
            )
            current.update({f"{name}/{part}": value for part, value in updates.items()})
        return ForwardOutput(x, mask, tuple(current[name] for name in names.non_trainable))

    return Model(
        ft.tree_map(values.__getitem__, names), input_type, forward, loss, metrics, weight_names=names
    )


def _name_layers(layers: Sequence[Layer]) -> dict[str, Layer]:
    """Each layer under its own name, or under its class's with a number from the second on."""
    if not isinstance(layers, Sequence) or not all(isinstance(layer, Layer) for layer in layers):
        raise FedtypesTypeError(f"expected a list of layers, found {layers!r}")
    given = {layer.name for layer in layers}
    named: dict[str, Layer] = {}
    for layer in layers:
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(layer).__name__).lower()
        candidates = (f"{stem}_{n}" if n else stem for n in itertools.count())
        name = layer.name or next(name for name in candidates if name not in named and name not in given)
        if name in named:
            raise FedtypesValueError(f"two layers are called {name!r}")
        named[name] = layer
    return named


def _initialize(layers: dict[str, Layer], type_: ft.Type, key: Array) -> dict[str, dict[str, Array]]:
    """The weights of each layer. Tracing one layer gives the type of the next one's input."""
    weights = {}
    for index, (name, layer) in enumerate(layers.items()):
        try:
            weights[name] = layer.initialize(ft.ops.random.fold_in(key, index), type_)
            type_ = _output_type(layer, weights[name], type_, key)
        except FedtypesError as error:
            error.message = f"layer {index} ({name}): {error.message}"
            raise
    return weights


def _output_type(layer: Layer, weights: dict[str, Array], input_type: ft.Type, key: Array) -> ft.Type:
    traced = ft.numpy_computation(
        lambda w, x: layer(w, x, key=key), ft.type_from_tensors(weights), input_type
    )
    result: ft.Type = traced.type_signature.result
    return result
