"""The native counterpart of one Keras layer."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import keras
import numpy as np

import fedtypes as ft
from fedtypes.core.errors import in_layer
from fedtypes.core.tensor.array import Array
from fedtypes.learning import activations, layers
from fedtypes.learning.frameworks.keras import functions
from fedtypes.learning.frameworks.source import Unconvertible

# Settings that play no part once a layer has its weights.
_IRRELEVANT = (
    "name",
    "trainable",
    "dtype",
    "seed",
    "unroll",
    "use_cudnn",
    "renorm_momentum",
    "flash_attention",
)
# The values at which settings that fedtypes lacks change nothing. Any other such setting must be unset.
_NEUTRAL: dict[str, list[Any]] = {
    "attention_axes": [(1,), [1]],
    "data_format": ["channels_last"],
    "dilation_rate": [(1,), (1, 1)],
    "groups": [1],
    "interpolation": ["nearest"],
}


@attrs.frozen(eq=False)
class Masked:
    """What flows between layers."""

    array: Array
    mask: Array = None


@attrs.define
class Pass:
    """The state of one forward pass. Each layer takes a new key, and may replace weights."""

    weights: dict[str, Array]
    training: bool
    key: Array
    is_random: bool

    def next_key(self) -> Array:
        self.key, key = ft.ops.random.split(self.key)
        return key


# From a `Pass` and the arguments of a layer or of a whole model, with `Masked` for tensors, to its result.
Step = Callable[..., Any]


def convert_layer(layer: Any, name_of: Mapping[int, str]) -> Step:
    """The step for a layer that is no model, or for an operator between tensors."""
    name = type(layer).__name__
    if not isinstance(layer, keras.Layer):
        return _operator(name)
    if layer.dtype_policy.name not in ("float32", "float64"):
        raise Unconvertible(f"{layer.name} computes in {layer.dtype_policy.name}")
    if name in functions.MERGES:
        step = _merge(layer)
    elif name in functions.LAYERS:
        step = _function(layer, name_of)
    elif name == "MultiHeadAttention":
        step = _attention(layer, name_of)
    elif name in layers.__all__ and name != "Layer":
        step = _native(layer, getattr(layers, name), name_of)
    else:
        raise Unconvertible(f"fedtypes has no counterpart of {name}")
    step = functools.partial(_autocast, step, layer.compute_dtype) if layer.autocast else step
    return functools.partial(_named, step, layer.name)


def _named(step: Step, name: str, /, *args: Any, **kwargs: Any) -> Any:
    with in_layer(name):
        return step(*args, **kwargs)


def _autocast(step: Step, dtype: str, state: Pass, /, *args: Any, **kwargs: Any) -> Any:
    """Keras casts a layer's float inputs to the dtype in which it computes."""

    def cast(x: Any) -> Any:
        is_other = isinstance(x, Masked) and x.array.dtype.kind == "f" and x.array.dtype != dtype
        return Masked(x.array.astype(dtype), x.mask) if is_other else x

    args, kwargs = keras.tree.map_structure(cast, (args, kwargs))
    return step(state, *args, **kwargs)


def _settings(layer: Any, known: Collection[str]) -> dict[str, Any]:
    """The layer's settings among the `known`. Raises if any other one matters."""
    # Regularizers are read from the variables, where users may also set them.
    config = {k: v for k, v in layer.get_config().items() if not k.endswith(("_initializer", "_regularizer"))}
    for key, value in config.items():
        if value and key not in (*known, *_IRRELEVANT) and value not in _NEUTRAL.get(key, ()):
            raise Unconvertible(f"fedtypes' {type(layer).__name__} lacks {key}={value!r}")
    settings = {key: config[key] for key in known if key in config and key not in ("name", "dtype")}
    for key in ("activation", "recurrent_activation"):
        if key in settings:
            settings[key] = _activation(getattr(layer, key), f"the {key} of {layer.name}")
    return settings


def _activation(function: Any, what: str) -> Callable[[Array], Array]:
    name = getattr(function, "__name__", "")
    own = (activations.BY_NAME | functions.ACTIVATIONS).get(name)
    if own is None or function is not getattr(keras.activations, name, None):
        raise Unconvertible(f"fedtypes has no counterpart of {what}")
    return own


def _counterpart(layer: Any, own_class: Any) -> Any:
    settings = _settings(layer, attrs.fields_dict(own_class))
    try:
        return own_class(**settings)
    except ft.FedtypesError as error:
        raise Unconvertible(f"{layer.name}: {error.message}") from error


def _weight_names(layer: Any, name_of: Mapping[int, str]) -> dict[str, str]:
    return {variable.name: name_of[id(variable)] for variable in layer.weights}


def _read(state: Pass, names: Mapping[str, str]) -> dict[str, Array]:
    return {part: state.weights[name] for part, name in names.items()}


def _native(layer: Any, own_class: Any, name_of: Mapping[int, str]) -> Step:
    own, names = _counterpart(layer, own_class), _weight_names(layer, name_of)
    # Versions of Keras differ in which layers pass a mask on.
    passes_mask = layer.supports_masking

    def step(state: Pass, x: Masked) -> Masked:
        is_tokens = own_class is layers.Embedding and x.array.dtype.kind in "fb"
        training = state.training and (state.is_random or own_class is not layers.Dropout)
        output, mask, updates = own.apply(
            _read(state, names),
            x.array.astype(np.int32) if is_tokens else x.array,
            training=training,
            key=state.next_key(),
            mask=x.mask,
        )
        state.weights.update({names[part]: value for part, value in updates.items()})
        return Masked(output, mask if passes_mask else None)

    return step


def _attention(layer: Any, name_of: Mapping[int, str]) -> Step:
    own = _counterpart(layer, layers.MultiHeadAttention)
    names = {part.name: _weight_names(part, name_of) for part in layer._layers if part.weights}

    def step(
        state: Pass, query: Masked, value: Masked, key: Masked | None = None, use_causal_mask: bool = False
    ) -> Masked:
        given = (query, value, key or value)
        output, mask, _ = attrs.evolve(own, use_causal_mask=use_causal_mask).apply(
            {part: _read(state, each) for part, each in names.items()},
            tuple(x.array for x in given),
            training=state.training and state.is_random,
            key=state.next_key(),
            mask=tuple(x.mask for x in given),
        )
        return Masked(output, mask)

    return step


def _function(layer: Any, name_of: Mapping[int, str]) -> Step:
    known, function = functions.LAYERS[type(layer).__name__]
    settings, names = _settings(layer, known), _weight_names(layer, name_of)
    if isinstance(layer, keras.layers.Normalization):
        # It computes with a copy of its statistics, which is all that it has if they were given.
        settings, names = {k: keras.ops.convert_to_numpy(getattr(layer, k)) for k in ("mean", "variance")}, {}
    passes_mask = layer.supports_masking

    def step(state: Pass, x: Masked) -> Masked:
        return Masked(function(x.array, **_read(state, names), **settings), x.mask if passes_mask else None)

    return step


def _merge(layer: Any) -> Step:
    known, combine = functions.MERGES[type(layer).__name__]
    settings = _settings(layer, known)

    def step(state: Pass, inputs: list[Masked]) -> Masked:
        if any(x.mask is not None or x.array.ndim != inputs[0].array.ndim for x in inputs):
            raise Unconvertible("fedtypes does not merge masked inputs, or those of different ranks")
        return Masked(combine([x.array for x in inputs], **settings))

    return step


def _operator(name: str) -> Step:
    if name not in functions.OPERATORS:
        raise Unconvertible(f"fedtypes has no counterpart of the operation {name}")

    def step(state: Pass, *operands: Any) -> Masked:
        # Keras promotes mixed dtypes by other rules than NumPy.
        dtypes = {x.array.dtype if isinstance(x, Masked) else type(x) for x in operands}
        dtypes = {dtype for dtype in dtypes if dtype is not int and dtype is not float}
        if len(dtypes) != 1 or np.dtype(dtypes.pop()).kind != "f":
            raise Unconvertible(f"fedtypes converts the operation {name} for one float dtype only")
        return Masked(functions.OPERATORS[name](*(getattr(x, "array", x) for x in operands)))

    return step
