"""Runs a Keras model as a pure function, on whichever backend Keras uses."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import look_up
from fedtypes.core.containers import describe
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.core.language.opaque.probing import with_size
from fedtypes.core.shared import is_shared
from fedtypes.learning.frameworks.keras import graph
from fedtypes.learning.frameworks.samples import made_up
from fedtypes.learning.frameworks.source import (
    FRAMEWORK_LOCK,
    Cotangent,
    NativeForward,
    Source,
    check_same_weights,
    seeds,
)
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights


class _MaskReader(keras.Layer):  # type: ignore[misc]
    """Keras shows a tensor's mask only to a layer that is called on it."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None  # Without this, Keras warns that the mask ends here.

    def call(self, inputs: Any, mask: Any = None) -> list[Any]:
        return [] if mask is None else [mask]


class KerasSource(Source):
    """A Keras model, which is only ever called without its state."""

    kind = "keras"

    def __init__(self, model: Any, x_type: ft.Type) -> None:
        _check_model(model)
        if not model.built:
            model(_to_keras(made_up(with_size(x_type, 32))))
        if constrained := [variable.path for variable in model.trainable_weights if variable.constraint]:
            raise FedtypesValueError(f"only Keras's own optimizers apply the constraints on {constrained}")
        self._model, self._mask_reader, self._device = model, _MaskReader(), None
        self._x_type = x_type
        self._converted: dict[str, tuple[np.ndarray, Any]] = {}
        self._variables = ModelWeights(tuple(model.trainable_weights), tuple(model.non_trainable_weights))
        self._name_of = {id(variable): name for name, variable in _named_variables(model).items()}
        self._seed_states = [variable for variable in model.variables if id(variable) not in self._name_of]
        self.title = f"the Keras model {model.name}"
        self.names = ft.tree_map(lambda variable: self._name_of[id(variable)], self._variables)
        self.weights = ft.tree_map(_to_numpy, self._variables)
        self._backend, self._is_random = self._new_backend(), True

    def _new_backend(self) -> Callable[..., Any]:
        wrap = look_up(_BACKENDS, keras.backend.backend(), "trainable Keras backend")
        return wrap(self._call)

    def __reduce__(self) -> tuple[Any, ...]:
        # Keras pickles a model as a file, which would part it from the variables held here.
        return KerasSource, (self._model, self._x_type), {"_device": self._device}

    def _call(self, trainable: Sequence[Any], state: Sequence[Any], x: Any, training: bool) -> Any:
        """What is differentiated, predictions and penalty, and then the mask and non-trainable weights.

        A weight that the pass did not assign is None.
        """
        others = [*self._variables.non_trainable, *self._seed_states]
        mapping = [*zip(self._variables.trainable, trainable), *zip(others, state)]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            before = list(map(scope.get_current_value, self._variables.non_trainable))
            outputs = graph.predictions_of(self._model(x, training=training))
            tensors = keras.tree.flatten(outputs)
            if not tensors or not all(map(keras.ops.is_tensor, tensors)):
                raise FedtypesTypeError(f"{self.title} must return tensors, found {describe(outputs)}")
            penalty = sum(map(keras.ops.sum, self._model.losses), keras.ops.zeros((), tensors[0].dtype))
            mask = graph.only_mask([next(iter(self._mask_reader(each)), None) for each in tensors])
        after = map(scope.get_current_value, self._variables.non_trainable)
        updated = [None if new is old else new for old, new in zip(before, after)]
        return (graph.in_keras_containers(outputs), penalty), (mask, updated)

    def run(
        self, weights: ModelWeights, x: Any, training: bool, key: int, cotangent: Cotangent | None = None
    ) -> tuple[ForwardOutput, tuple[np.ndarray, ...]]:
        drawn = seeds(key, len(self._seed_states))
        seed_states = [np.array([s, 0], v.dtype) for s, v in zip(drawn, self._seed_states)]
        on_device = keras.device(self._device) if self._device else contextlib.nullcontext()
        with FRAMEWORK_LOCK, on_device, _seeded_backend(key):
            state = [
                *map(self._tensor_of, self.names.non_trainable, weights.non_trainable),
                *_to_keras(seed_states),
            ]
            arguments = _to_keras(weights.trainable), state, _to_keras(x)
            results, pull_back = self._backend(*arguments, training, cotangent is not None)
            (predictions, penalty), (mask, updated) = ft.tree_map(_to_numpy, results)
            others = tuple(old if new is None else new for old, new in zip(weights.non_trainable, updated))
            output = ForwardOutput(predictions, mask, others, penalty)
            if cotangent is None:
                return output, ()
            gradients = pull_back(tuple(_to_keras([cotangent(predictions, mask), np.ones_like(penalty)])))
            return output, tuple(map(_to_numpy, gradients))

    def _tensor_of(self, name: str, array: np.ndarray) -> Any:
        """A non-trainable weight as the backend has it. A shared array is converted once for all steps."""
        if not is_shared(array):
            return _to_keras(array)
        if name not in self._converted or self._converted[name][0] is not array:
            self._converted[name] = array, _to_keras(array)
        return self._converted[name][1]

    def convert(self, x_type: ft.Type) -> NativeForward:
        return graph.convert(self._model, self.names, self._name_of, lambda: self._is_random)

    @contextlib.contextmanager
    def without_randomness(self) -> Iterator[None]:
        # Of the layers that are converted, only dropout draws. Attention holds such a layer.
        dropouts = [
            layer for layer in self._model._flatten_layers() if isinstance(layer, keras.layers.Dropout)
        ]
        with FRAMEWORK_LOCK, contextlib.ExitStack() as undo:
            changes: list[tuple[Any, str, Any]] = [(self, "_is_random", False)]
            changes += [(layer, "rate", 0.0) for layer in dropouts]
            if dropouts:  # What JAX has compiled holds the rates.
                changes.append((self, "_backend", self._new_backend()))
            for holder, name, value in changes:
                undo.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, value)
            yield

    def place(self, device: Any) -> None:
        try:
            with keras.device(device):
                keras.ops.zeros(())
        except (AssertionError, RuntimeError, ValueError) as error:
            raise FedtypesValueError(f"Keras cannot use the device {device!r}: {error}") from None
        self._device = device

    def write(self, named: Mapping[str, np.ndarray], target: Any) -> None:
        model = self._model if target is None else target
        _check_model(model)
        variables = _named_variables(model)
        check_same_weights(named, variables)
        for name, value in named.items():
            variables[name].assign(np.array(value))


def _seeded_backend(key: int) -> contextlib.AbstractContextManager[None]:
    """On PyTorch, Keras's dropout bypasses its own seed generators."""
    if keras.backend.backend() != "torch":
        return contextlib.nullcontext()
    from fedtypes.learning.frameworks.torch.contexts import seeded

    return seeded(keras.ops.zeros(()).device, key)


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Layer):
        raise FedtypesTypeError(f"expected a Keras 3 model, found {describe(model)}")


def _named_variables(model: Any) -> dict[str, Any]:
    """Each weight under its path, less the model's own name. A path that repeats gets a number."""
    seen: collections.Counter[str] = collections.Counter()
    named = {}
    for variable in model.weights:
        path = variable.path.removeprefix(f"{model.name}/")
        named[f"{path}_{seen[path]}" if seen[path] else path] = variable
        seen[path] += 1
    return named


def _to_keras(value: Any) -> Any:
    """Tensors of the backend, in the only containers that Keras knows."""
    return graph.in_keras_containers(value, lambda x: keras.ops.convert_to_tensor(np.array(x, order="C")))


def _to_numpy(tensor: Any) -> np.ndarray:
    return np.array(keras.ops.convert_to_numpy(tensor))


def _on_jax(call: Callable[..., Any]) -> Callable[..., Any]:
    jax = require("jax", "keras")

    @functools.partial(jax.jit, static_argnums=(3, 4))
    def forward(trainable: Any, state: Any, x: Any, training: bool, differentiate: bool) -> Any:
        if not differentiate:
            return call(trainable, state, x, training), None
        results, pull_back, others = jax.vjp(lambda w: call(w, state, x, training), trainable, has_aux=True)
        return (results, others), pull_back

    backward = jax.jit(lambda pull_back, cotangents: pull_back(cotangents)[0])

    def run(*args: Any) -> Any:
        results, pull_back = forward(*args)
        return results, functools.partial(backward, pull_back)

    return run


def _on_torch(call: Callable[..., Any]) -> Callable[..., Any]:
    torch = require("torch", "torch")

    def run(trainable: Any, state: Any, x: Any, training: bool, differentiate: bool) -> Any:
        with torch.set_grad_enabled(differentiate):
            results = call([weight.requires_grad_() for weight in trainable], state, x, training)

        def pull_back(cotangents: Any) -> Any:
            with torch.enable_grad():
                pairs = zip(*map(keras.tree.flatten, (results[0], cotangents)))
                total = sum((result * cotangent).sum() for result, cotangent in pairs)
            return torch.autograd.grad(total, trainable, materialize_grads=True) if trainable else ()

        return results, pull_back

    return run


def _on_tensorflow(call: Callable[..., Any]) -> Callable[..., Any]:
    tf = require("tensorflow", "keras")

    def run(trainable: Any, state: Any, x: Any, training: bool, differentiate: bool) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(trainable)
            results = call(trainable, state, x, training)

        def pull_back(cotangents: Any) -> Any:
            found = tape.gradient(results[0], trainable, cotangents, unconnected_gradients="zero")
            return list(map(tf.convert_to_tensor, found))  # An embedding's gradient is sparse.

        return results, pull_back

    return run


# Each turns `KerasSource._call` into a function that also gives the backward pass.
_BACKENDS: dict[str, Callable[..., Callable[..., Any]]] = {
    "jax": _on_jax,
    "tensorflow": _on_tensorflow,
    "torch": _on_torch,
}
