"""A layer of one's own that is made of other layers."""

from collections.abc import Callable
from typing import Any

import attrs

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.errors import FedtypesTypeError, error_prefix
from fedtypes.core.tensor.array import Array
from fedtypes.learning.layers import base, nesting
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights


class Composite(Layer):
    """A layer whose attributes hold other layers, alone or in lists and dicts. A subclass defines `compose`.

    Each part gets its weights, under the name of its attribute, and the mode, a key and the mask. Its
    statistics are kept, and it stays frozen if it is. A part that runs twice shares its weights.
    """

    def compose(self, run: Callable[[Layer, Array], Array], x: Array) -> Array:
        """The output. `run(layer, x)` applies one of the parts."""
        raise FedtypesTypeError(f"{type(self).__name__} does not define `compose`")

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        # Weights cannot be drawn while tracing, so tracing stops at each new part, and then starts over.
        weights: dict[str, Any] = {}
        while True:
            try:
                nesting.output_type(self, weights, input_type)
            except _Uninitialized as missing:
                name, type_ = missing.name, missing.input_type
            else:
                return {name: {} for name in self._named_parts()} | weights
            with error_prefix(name):
                own_key = ft.ops.random.fold_in(key, len(weights))
                weights[name] = nesting.initialize_part(self._named_parts()[name], own_key, type_)

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        run = _Pass(self, weights, training, key, [LayerOutput(x, mask)])
        output = self.compose(run, x)
        return LayerOutput(output, run.mask_of(output), run.updates)


class _Uninitialized(FedtypesTypeError):
    """A part has no weights yet, and its input is of this type."""

    name: str
    input_type: ft.Type


@attrs.define
class _Pass:
    """The `run` of one call of `compose`."""

    holder: Composite
    weights: Weights
    training: bool
    key: Array
    results: list[LayerOutput]  # The holder's input, and what each part gave.
    updates: dict[str, Array] = attrs.Factory(dict)

    def __call__(self, layer: Layer, x: Array) -> Array:
        name = next((name for name, part in self.holder._named_parts().items() if part is layer), None)
        if name is None:
            hint = "make it in `__init__`, and keep it in an attribute"
            raise FedtypesTypeError(f"{type(self.holder).__name__} does not hold {layer!r}", hint=hint)
        if name not in self.weights:
            error = _Uninitialized(f"there are no weights for `{name}`")
            error.name, error.input_type = name, ft.type_from_tensors(x)
            raise error
        # A part that runs again goes on from the statistics that it left.
        own, earlier = self.weights[name], self.updates.get(name, {})
        if earlier:
            own = tree_like(own, (nesting.by_path(own) | earlier).values())
        result = nesting.apply_part(
            name,
            layer if self.holder.trainable else nesting.frozen(layer),
            own,
            x,
            training=self.training,
            key=self.key,
            index=len(self.results),
            mask=self.mask_of(x),
        )
        self.results.append(result)
        if result.updates:
            self.updates[name] = earlier | nesting.by_path(result.updates)
        return result.output

    def mask_of(self, x: Array) -> Array:
        """The mask that came with `x`. What was computed between parts has the latest one, if that fits."""
        if isinstance(x, tuple):
            return tuple(map(self.mask_of, x))
        for result in reversed(self.results):
            if result.output is x:
                return result.mask
        latest = next((result.mask for result in reversed(self.results) if result.mask is not None), None)
        return base.mask_for(x, latest)
