"""A model from a list of layers."""

from collections.abc import Mapping, Sequence
from typing import Any

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.core.tensor.array import Array
from fedtypes.learning.batches import BatchLayout
from fedtypes.learning.layers import Conv2D, Dense, Layer, Sequential
from fedtypes.learning.layers.containers import initialize_in_turn
from fedtypes.learning.layers.nesting import by_path, is_trainable
from fedtypes.learning.losses import Loss
from fedtypes.learning.metrics import Metric
from fedtypes.learning.model import ForwardOutput, Model
from fedtypes.learning.scoring import LossFunction
from fedtypes.learning.summary import count_parameters, table
from fedtypes.learning.weights import ModelWeights, by_name


class LayeredModel(Model):
    """A model that knows its layers, and so has a row of its summary for each."""

    rows: Sequence[Sequence[str]]

    def summary(self) -> None:
        """Prints a table of the model's layers, with the totals of their weights."""
        print(table(("Layer", "Class", "Output", "Parameters"), self.rows, self.initial_weights))


def from_layers(
    layers: Sequence[Layer] | Sequential,
    input_type: Any,
    loss: Loss | LossFunction,
    metrics: Sequence[Metric] = (),
    *,
    seed: int = 0,
) -> Model:
    """A model that passes `x` through the layers in turn.

    Its weights are tuples in layer order, drawn from `seed`, with names such as `dense_1/kernel`.
    """
    layout = BatchLayout.of(input_type)
    stack = layers if isinstance(layers, Sequential) else Sequential(layers)
    named = stack._named_parts()
    initial, types = initialize_in_turn(named, ft.ops.random.key(seed), layout.x_type)
    _warn_of_raw_pixels(named, [layout.x_type, *types.values()])
    values = by_path(initial)
    trainable = tuple(
        f"{name}/{path}"
        for name in named
        for path in by_path(initial[name])
        if is_trainable(named[name], path)
    )
    names = ModelWeights(trainable, tuple(name for name in values if name not in trainable))
    paths, structure = list(values), ft.tree_map(lambda _: 0, initial)

    def forward(weights: ModelWeights, batch: Any, *, training: bool, key: Array) -> ForwardOutput:
        current = by_name(names, weights)
        nested = tree_like(structure, map(current.__getitem__, paths))
        predictions, mask, updates = stack.apply(nested, layout.inputs(batch), training=training, key=key)
        updates = by_path(updates)
        if stray := [path for path in updates if path not in names.non_trainable]:
            hint = "name it in the `statistics` of its layer"
            raise FedtypesValueError(f"a layer updates {stray[0]!r}, which is no statistic", hint=hint)
        return ForwardOutput(
            predictions, mask, tuple((current | updates)[name] for name in names.non_trainable)
        )

    model = LayeredModel(
        ft.tree_map(values.__getitem__, names), input_type, forward, loss, metrics, weight_names=names
    )
    model.rows = [
        (name, type(layer).__name__, str(types[name]), f"{count_parameters(initial[name]):,}")
        for name, layer in named.items()
    ]
    return model


def _warn_of_raw_pixels(named: Mapping[str, Layer], input_types: Sequence[ft.Type]) -> None:
    """Pixels from 0 to 255 train badly at the usual rates, and nothing else would say why."""
    if not (_are_bytes(input_types[0]) and len(getattr(input_types[0], "shape", None) or ()) == 4):
        return
    for (name, layer), type_ in zip(named.items(), input_types):
        if _are_bytes(type_) and isinstance(layer, Conv2D | Dense):
            hint = "put `layers.Rescaling(1 / 255)` first, or before a whole model by `with_preprocessing`"
            warn(f"the layer {name} gets images as bytes from 0 to 255", Code.MISFIT, hint=hint)


def _are_bytes(type_: ft.Type) -> bool:
    return isinstance(type_, ft.TensorType) and type_.dtype == "uint8"
