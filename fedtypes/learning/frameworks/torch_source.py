"""Runs a PyTorch module as a pure function."""

import contextlib
import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

import fedtypes as ft
from fedtypes.core.containers import describe, fields_of
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.learning.frameworks import torch_graph
from fedtypes.learning.frameworks.source import (
    FRAMEWORK_LOCK,
    Cotangent,
    NativeForward,
    Source,
    check_same_weights,
    seeds,
)
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights, by_name


class TorchSource(Source):
    """A private copy of a module. Its buffers and frozen parameters are the non-trainable weights."""

    kind = "torch"

    def __init__(self, module: Any) -> None:
        _check_module(module)
        self._original, self._device = module, torch.device("cpu")
        self._module = copy.deepcopy(module).to(self._device)
        tensors = _tensors(self._module)
        trainable = tuple(name for name, p in self._module.named_parameters() if p.requires_grad)
        self.title = f"the PyTorch module {type(module).__name__}"
        self.names = ModelWeights(trainable, tuple(name for name in tensors if name not in trainable))
        self.weights = ft.tree_map(lambda name: _to_numpy(tensors[name]), self.names)
        floats = [w.dtype for w in ft.tree_leaves(self.weights) if w.dtype.kind == "f"]
        self._float_dtype = floats[0] if floats else np.dtype(np.float32)

    def _cast(self, x: Any) -> Any:
        """Floats take the dtype of the weights, since PyTorch refuses to mix the two."""
        return ft.tree_map(lambda leaf: leaf.astype(self._float_dtype) if leaf.dtype.kind == "f" else leaf, x)

    def run(
        self, weights: ModelWeights, x: Any, training: bool, key: int, cotangent: Cotangent | None = None
    ) -> tuple[ForwardOutput, tuple[np.ndarray, ...]]:
        with FRAMEWORK_LOCK, seeded(self._device, key), torch.set_grad_enabled(cotangent is not None):
            _assign(by_name(self.names, weights), _tensors(self._module))
            self._module.train(training)
            result = call(self._module, ft.tree_map(self._to_torch, self._cast(x)))
            if not isinstance(result, torch.Tensor):
                raise FedtypesTypeError(f"{self.title} must return one tensor, found {describe(result)}")
            if len(ft.tree_leaves(x)[0]) == 1 and result.shape[:1] != (1,):
                result = result.unsqueeze(0)  # A bare `squeeze()` takes the batch axis of a single row too.
            tensors, predictions = _tensors(self._module), _to_numpy(result)
            parameters = [tensors[name] for name in self.names.trainable]
            gradients = (
                () if cotangent is None else self._backward(result, parameters, cotangent(predictions, None))
            )
            non_trainable = tuple(_to_numpy(tensors[name]) for name in self.names.non_trainable)
        return ForwardOutput(predictions, None, non_trainable), gradients

    def _backward(self, result: Any, parameters: list[Any], cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        found = [None] * len(parameters)
        if result.requires_grad:
            found = torch.autograd.grad(result, parameters, self._to_torch(cotangent), allow_unused=True)
        return tuple(
            _to_numpy(torch.zeros_like(p) if g is None else g.to_dense()) for p, g in zip(parameters, found)
        )

    def _to_torch(self, array: np.ndarray) -> Any:
        return torch.from_numpy(np.array(array, order="C")).to(self._device)

    def convert(self, x_type: ft.Type) -> NativeForward:
        with FRAMEWORK_LOCK:
            native = torch_graph.convert(self._module, self.names, x_type, call)
        return lambda weights, x, training, key: native(weights, self._cast(x), training, key)

    def place(self, device: Any) -> None:
        try:
            self._device = torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise FedtypesValueError(f"PyTorch cannot use the device {device!r}: {error}") from None
        self._module.to(self._device)

    def write(self, named: Mapping[str, np.ndarray], target: Any) -> None:
        module = self._original if target is None else target
        _check_module(module)
        check_same_weights(named, _tensors(module))
        _assign(named, _tensors(module))


def call(module: Any, x: Any) -> Any:
    """Calls a module on a tensor. A struct gives its arguments, or one dict if the names are not theirs."""
    fields = fields_of(x)
    if fields is None:
        return module(x)
    if not all(name for name, _ in fields):
        return module(*(value for _, value in fields))
    named = {str(name): value for name, value in fields}
    return (
        module(**named)
        if named.keys() <= inspect.signature(module.forward).parameters.keys()
        else module(named)
    )


def _check_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise FedtypesTypeError(f"expected a torch.nn.Module, found {describe(module)}")
    for name, tensor in _tensors(module).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise FedtypesValueError(f"{name} has no shape yet", hint="call the module once on a batch")
        if tensor.dtype == torch.bfloat16 or tensor.is_complex():
            raise FedtypesTypeError(
                f"{name} is {tensor.dtype}, which fedtypes lacks", hint="call `module.float()`"
            )


def _tensors(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _to_numpy(tensor: Any) -> np.ndarray:
    return np.array(tensor.numpy(force=True), order="C")


def _assign(named: Mapping[str, np.ndarray], tensors: Mapping[str, Any]) -> None:
    with torch.no_grad():
        for name, value in named.items():
            tensors[name].copy_(torch.from_numpy(np.require(value, requirements=["C", "W"])))


@contextlib.contextmanager
def seeded(device: Any, key: int) -> Iterator[None]:
    """Draws PyTorch's random numbers from `key`, and afterwards restores the user's generators."""
    (seed,) = seeds(key, 1)
    if device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    else:
        count = getattr(torch, device.type).device_count()
        with torch.random.fork_rng(devices=range(count), device_type=device.type):
            torch.manual_seed(seed)
            yield
