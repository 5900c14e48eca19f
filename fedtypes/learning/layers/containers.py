"""Layers that pass their input through a list of layers."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError, error_prefix
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of, shape_error
from fedtypes.core.tensor.primitives.layout import surely_differ
from fedtypes.learning import activations
from fedtypes.learning.layers import base, nesting
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class


def _to_layers(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, Sequence) or not all(isinstance(layer, Layer) for layer in layers):
        raise FedtypesTypeError(f"expected a list of layers, found {layers!r}")
    return tuple(layers)


def _named(layers: Sequence[Layer], prefix: str = "") -> dict[str, Layer]:
    """Each layer under its own name, or under its class's with a number from the second on."""
    given = {layer.name for layer in layers}
    named: dict[str, Layer] = {}
    for layer in layers:
        stem = layer._default_name()
        candidates = (f"{stem}_{n}" if n else stem for n in itertools.count())
        name = layer.name or next(name for name in candidates if name not in named and name not in given)
        if name in named:
            raise FedtypesValueError(f"two layers are called {name!r}")
        named[name] = layer
    return {prefix + name: layer for name, layer in named.items()}


def initialize_in_turn(
    layers: Mapping[str, Layer], key: Array, type_: Any
) -> tuple[dict[str, Any], dict[str, ft.Type]]:
    """The weights of each layer and the type of its output, which is the next one's input."""
    weights, types = {}, {}
    for index, (name, layer) in enumerate(layers.items()):
        with error_prefix(f"layer {index} ({name})"):
            weights[name] = nesting.initialize_part(layer, ft.ops.random.fold_in(key, index), type_)
            types[name] = type_ = nesting.output_type(layer, weights[name], type_)
    return weights, types


def _apply_in_turn(
    layers: Mapping[str, Layer], weights: Weights, x: Array, training: bool, key: Array, mask: Array
) -> LayerOutput:
    updates = {}
    for index, (name, layer) in enumerate(layers.items()):
        x, mask, updates[name] = nesting.apply_part(
            name, layer, weights[name], x, training=training, key=key, index=index, mask=mask
        )
    return LayerOutput(x, mask, {name: own for name, own in updates.items() if own})


@layer_class
class Sequential(Layer):
    """Applies `layers` in turn. Their weights lie under their names, as in `sequential/dense_1/kernel`."""

    layers: tuple[Layer, ...] = attrs.field(converter=_to_layers)

    def _named_parts(self) -> dict[str, Layer]:
        return _named(self.layers if self.trainable else nesting.frozen(self.layers))

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        return initialize_in_turn(self._named_parts(), key, input_type)[0]

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        return _apply_in_turn(self._named_parts(), weights, x, training, key, mask)


@layer_class
class Residual(Layer):
    """`activation(layers(x) + shortcut(x))`, each a list of layers. An empty `shortcut` is `x` itself.

    Its weights have names such as `residual/conv2d/kernel` and `residual/shortcut/conv2d/kernel`.
    """

    layers: tuple[Layer, ...] = attrs.field(converter=_to_layers)
    shortcut: tuple[Layer, ...] = attrs.field(default=(), converter=_to_layers)
    activation: Any = attrs.field(default=None, validator=base.is_activation)

    def _branches(self) -> tuple[dict[str, Layer], dict[str, Layer]]:
        layers, shortcut = (
            (self.layers, self.shortcut) if self.trainable else nesting.frozen((self.layers, self.shortcut))
        )
        return _named(layers), _named(shortcut, "shortcut/")

    def _named_parts(self) -> dict[str, Layer]:
        main, shortcut = self._branches()
        return main | shortcut

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        main, shortcut = (
            initialize_in_turn(branch, own_key, input_type)[0]
            for branch, own_key in zip(self._branches(), ft.ops.random.split(key))
        )
        return main | shortcut

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        keys = (None, None) if key is None else ft.ops.random.split(key)
        main, shortcut = (
            _apply_in_turn(branch, weights, x, training, own_key, mask)
            for branch, own_key in zip(self._branches(), keys)
        )
        shapes = dims_of(main.output), dims_of(shortcut.output)
        if len(shapes[0]) != len(shapes[1]) or any(map(surely_differ, *shapes)):
            hint = "give a `shortcut` that brings the input to the shape of the output"
            raise shape_error("the branches of a Residual must end in one shape", *shapes, hint=hint)
        output = activations.get(self.activation)(main.output + shortcut.output)
        mask = shortcut.mask if main.mask is None else main.mask
        return LayerOutput(output, mask, {**main.updates, **shortcut.updates})
