"""Layers inside layers: which weights are whose, and what a holder owes to its parts.

A part's weights lie under its name in those of its holder. A path joins such names, as in `norm/gamma`.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import fedtypes as ft
from fedtypes.core.containers import fields_of
from fedtypes.core.errors import FedtypesTypeError, in_layer
from fedtypes.core.spans import current_layer
from fedtypes.core.tensor.array import Array
from fedtypes.learning.features import record_features
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, attributes_of
from fedtypes.learning.layers.normalization import BatchNormalization


def by_path(weights: Any, prefix: str = "") -> dict[str, Array]:
    """The arrays of nested weights, or updates, under their paths."""
    fields = fields_of(weights)
    if fields is None:
        return {prefix: weights}
    names = (
        f"{prefix}/{name or index}" if prefix else name or str(index)
        for index, (name, _) in enumerate(fields)
    )
    return {path: x for name, (_, item) in zip(names, fields) for path, x in by_path(item, name).items()}


def frozen(original: Any) -> Any:
    """A copy of a layer, or of a list or dict of them, in which no layer is trainable."""
    copies: dict[int, Layer] = {}  # A layer that is held twice stays one.

    def freeze(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(freeze, value))
        if type(value) is dict:
            return {name: freeze(item) for name, item in value.items()}
        if isinstance(value, Layer) and id(value) not in copies:
            copies[id(value)] = copy.copy(value)
            for name, item in (freeze(attributes_of(value)) | {"trainable": False}).items():
                object.__setattr__(copies[id(value)], name, item)
        return copies.get(id(value), value)

    return freeze(original)


def is_trainable(layer: Layer, path: str) -> bool:
    """Whether gradients change the weight at `path`."""
    if not layer.trainable or path in layer.statistics:
        return False
    for name, part in layer._named_parts().items():
        if path.startswith(f"{name}/"):
            return is_trainable(part, path.removeprefix(f"{name}/"))
    return not _is_nested_average(path)


def _is_nested_average(path: str) -> bool:
    """These are statistics even if the holder does not tell whose they are."""
    return path.endswith(tuple(f"/{name}" for name in BatchNormalization.statistics))


def _layers_in(layer: Layer) -> Iterator[Layer]:
    yield layer
    for part in layer._named_parts().values():
        yield from _layers_in(part)


def initialize_part(layer: Layer, key: Array, input_type: Any) -> Any:
    """The weights of a layer. It is refused if its own parts could not train as they should."""
    weights: Any = layer.initialize(key, input_type)
    if not isinstance(weights, Mapping):
        raise FedtypesTypeError(f"`initialize` must give a dict of weights, found {type(weights).__name__}")
    paths, parts = by_path(weights), layer._named_parts()
    if type(layer).apply is Layer.apply and (
        any(inner._depends_on_mode() for part in parts.values() for inner in _layers_in(part))
        or (layer.trainable and any(map(_is_nested_average, paths)))
    ):
        raise FedtypesTypeError(
            "it holds a layer that trains in another way than it infers, and `call` is not told which to do",
            hint="subclass `layers.Composite`, or define `apply` and pass `training` and `key` on",
        )
    for name, part in parts.items():
        has_frozen = layer.trainable and not all(inner.trainable for inner in _layers_in(part))
        if has_frozen and paths and name not in weights and not any(p.startswith(f"{name}/") for p in paths):
            raise FedtypesTypeError(
                f"`{name}` is frozen, and its weights are not known", hint=f"give them under the key {name!r}"
            )
    return weights


def apply_part(
    name: str,
    layer: Layer,
    weights: Weights,
    x: Array,
    *,
    training: bool,
    key: Array,
    index: int,
    mask: Array,
) -> LayerOutput:
    """Applies the layer with a key of its own, that of the `index`th call."""
    layer = layer if layer.trainable else frozen(layer)
    key = None if key is None else ft.ops.random.fold_in(key, index)
    with in_layer(name):
        record_features(current_layer.get() or name, x)
        return LayerOutput(*layer.apply(weights, x, training=training, key=key, mask=mask))


def output_type(layer: Layer, weights: Weights, input_type: Any) -> ft.Type:
    """The type of what the layer gives, found by tracing it."""
    key = ft.ops.random.key(0)
    traced = ft.numpy_computation(
        lambda w, x: layer.apply(w, x, key=key)[0], ft.type_from_tensors(weights), input_type
    )
    result: ft.Type = traced.type_signature.result
    return result
