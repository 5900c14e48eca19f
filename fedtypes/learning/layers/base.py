"""What a layer is, and the helpers that the built-in ones share."""

import functools
import re
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.errors import Code, FedtypesTypeError
from fedtypes.core.tensor.array import Array
from fedtypes.core.tensor.operands import dims_of
from fedtypes.core.tensor.primitives.layout import surely_differ
from fedtypes.learning import activations, initializers

Weights = Mapping[str, Array]

# Makes a built-in layer. Its settings cannot change, but a subclass may set attributes of its own.
if TYPE_CHECKING:
    from attrs import define as layer_class
else:
    layer_class = functools.partial(
        attrs.define, slots=False, unsafe_hash=True, on_setattr=attrs.setters.frozen
    )

__all__ = ["Layer", "LayerOutput", "Weights", "layer_class"]


class LayerOutput(NamedTuple):
    """A layer's output, the mask that goes with it, and the new values of any statistics."""

    output: Array
    mask: Array | None = None
    updates: Weights = types.MappingProxyType({})


@attrs.define(slots=False, eq=False, on_setattr=attrs.setters.NO_OP)
class Layer:
    """A pure function of weights and an input. It holds settings, and no weights.

    A subclass defines `initialize` if it has weights, and `call`. One that needs the mode, a key or the
    mask defines `apply` in place of `call`. It may keep settings and other layers in attributes. The
    weights of such a part belong under the name of its attribute; `Composite` sees to that.

    Attributes:
        name: What the names of its weights start with. By default that comes from its class.
        trainable: If False, all its weights are non-trainable, and it updates no statistics.
        statistics: The names of the weights that `apply` updates, and gradients do not.
    """

    statistics: ClassVar[tuple[str, ...]] = ()
    name: str | None = attrs.field(default=None, kw_only=True)
    trainable: bool = attrs.field(default=True, kw_only=True)

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        """New weights by name, for inputs of that type, whose first axis is the batch."""
        return {}

    def call(self, weights: Weights, x: Array) -> Array:
        """The output, for a layer that needs nothing but weights and input."""
        raise FedtypesTypeError(f"{type(self).__name__} defines neither `call` nor `apply`")

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        """The output with its mask and updates. By default a mask lasts as long as its axes do."""
        output = self.call(weights, x)
        return LayerOutput(output, mask_for(output, mask))

    def __call__(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> Array:
        """The output alone."""
        return self.apply(weights, self._to_input(x), training=training, key=key, mask=mask).output

    def _to_input(self, x: Any) -> Any:
        return ft.ops.asarray(x)

    def _default_name(self) -> str:
        return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()

    def _named_parts(self) -> dict[str, "Layer"]:
        """The layers that it holds, under the paths at which their weights lie."""
        return dict(part for name, value in attributes_of(self).items() for part in _layers_at(name, value))

    def _depends_on_mode(self) -> bool:
        """Whether it trains in another way than it infers."""
        return self.trainable and bool(self.statistics)


# These hold for a subclass that never calls `Layer.__init__`, as a dataclass does not.
Layer.name, Layer.trainable = None, True


def attributes_of(layer: Layer) -> dict[str, Any]:
    """The settings of a layer, and whatever else it has set."""
    return {field.name: getattr(layer, field.name, None) for field in attrs.fields(type(layer))} | vars(layer)


def _layers_at(path: str, value: Any) -> Iterator[tuple[str, Layer]]:
    if isinstance(value, Layer):
        yield path, value
    elif isinstance(value, list | tuple | dict):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _layers_at(f"{path}/{name}", item)


def mask_for(x: Array, mask: Array) -> Array:
    """`mask`, if `x` still has the axes that it covers."""
    if mask is None or mask.ndim >= x.ndim or any(map(surely_differ, dims_of(mask), dims_of(x))):
        return None
    return mask


def is_activation(_: Any, __: Any, value: Any) -> None:
    """Validates a field that holds an activation or its name."""
    activations.get(value)


def is_initializer(_: Any, __: Any, value: Any) -> None:
    """Validates a field that holds an initializer or its name."""
    initializers.get(value)


def as_floats(x: Array) -> Array:
    """Integers of any width, such as pixels, become float32, as in Keras."""
    return x if x.dtype.kind == "f" else x.astype(np.float32)


def tensor_type(input_type: Any) -> ft.TensorType:
    """The type of a layer's input, which must be one array."""
    type_ = ft.to_type(input_type)
    if not isinstance(type_, ft.TensorType):
        raise FedtypesTypeError(f"a layer takes one array, found {type_}")
    return type_


def input_size(layer: Layer, input_type: Any, axis: int = -1, rank: int | None = None) -> int:
    """The size of the axis of a layer's input on which its weights depend."""
    type_ = tensor_type(input_type)
    shape = type_.shape or ()
    has_axis = (len(shape) == rank if rank else len(shape) > 1) and -len(shape) <= axis < len(shape)
    size = shape[axis] if has_axis else None
    if size is None:
        wanted = f"{rank} axes" if rank else "a batch axis and at least one other"
        raise FedtypesTypeError(
            f"{type(layer).__name__} needs an array with {wanted}, axis {axis} of known size: found {type_}",
            Code.SHAPE,
        )
    return size


def make_weights(
    key: Array, input_type: Any, **specs: tuple[Any, tuple[int, ...]] | None
) -> dict[str, Array]:
    """A weight for each `name=(initializer, shape)`, of the input's float dtype or else float32."""
    dtype = tensor_type(input_type).dtype
    dtype = dtype if dtype.kind == "f" else np.dtype(np.float32)
    weights = {}
    for index, (name, spec) in enumerate(specs.items()):
        if spec is not None:
            initializer, shape = spec
            value = initializers.get(initializer)(ft.ops.random.fold_in(key, index), shape, dtype)
            weights[name] = np.array(np.broadcast_to(value, shape), dtype)
    return weights
