"""Runs a PyTorch module as a pure function."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

import fedtypes as ft
from fedtypes.core.containers import describe, tree_like
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks import trials
from fedtypes.learning.frameworks.aten.conversion import Conversion, convert
from fedtypes.learning.frameworks.aten.guards import Breach
from fedtypes.learning.frameworks.source import (
    FRAMEWORK_LOCK,
    Cotangent,
    NativeForward,
    Source,
    Unconvertible,
    check_same_weights,
)
from fedtypes.learning.frameworks.torch import effects, modules, sharing, sizes
from fedtypes.learning.frameworks.torch.contexts import FixedDraws, SingleRow, plain_attention, seeded
from fedtypes.learning.frameworks.torch.modules import tensors_of
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights, by_name


class TorchSource(Source):
    """A private copy of a module. Its buffers and frozen parameters are the non-trainable weights."""

    kind = "torch"

    def __init__(self, module: Any, *, allow_structs: bool = True) -> None:
        modules.check_module(module)
        self._original, self._device = module, torch.device("cpu")
        self._module, self._held = modules.private_copy(module), modules.held_in_eval(module)
        self._allow_structs, self._is_random, self._was_checked = allow_structs, True, False
        self._ranks: list[int] = []  # Of the predictions for several rows.
        tensors = tensors_of(self._module)
        trainable = tuple(name for name, p in self._module.named_parameters() if p.requires_grad)
        self.title = f"the PyTorch module {type(module).__name__}"
        self.notes = _notes(modules.narrow_dtypes(module), self._held)
        self.names = ModelWeights(trainable, tuple(name for name in tensors if name not in trainable))
        self.weights = ft.tree_map(lambda name: sharing.to_array(tensors[name]), self.names)
        floats = [w.dtype for w in ft.tree_leaves(self.weights) if w.dtype.kind == "f"]
        self._float_dtype = floats[0] if floats else np.dtype(np.float32)

    def _cast(self, x: Any) -> Any:
        """Floats take the dtype of the weights, since PyTorch refuses to mix the two."""
        return ft.tree_map(lambda leaf: leaf.astype(self._float_dtype) if leaf.dtype.kind == "f" else leaf, x)

    def _to_torch(self, struct: Any) -> Any:
        return ft.tree_map(lambda leaf: torch.from_numpy(np.array(leaf, order="C")).to(self._device), struct)

    def _prepare(self, weights: ModelWeights, training: bool) -> None:
        tensors = tensors_of(self._module)
        for name, array in by_name(self.names, weights).items():
            sharing.bind(tensors[name], array)
        self._module.train(training)
        for name in self._held:
            self._module.get_submodule(name).eval()

    def _call(self, x: Any) -> Any:
        predictions = modules.predictions_in(modules.call(self._module, x), self.title)
        if not self._allow_structs and not isinstance(predictions, torch.Tensor):
            raise FedtypesTypeError(
                f"{self.title} must return one tensor for this loss, found {describe(predictions)}",
                hint="call the tensor that counts `logits`, or give a loss function that takes them all",
            )
        return predictions

    def forward_pass(self, x: Any) -> Any:
        """The predictions for ordinary arrays as tensors, with the module's present weights and mode."""
        has_one_row = len(ft.tree_leaves(x)[0]) == 1
        with SingleRow() if has_one_row else contextlib.nullcontext():
            result = self._call(self._to_torch(self._cast(x)))
        if not has_one_row:
            self._ranks = [leaf.ndim for leaf in ft.tree_leaves(result)]
            return result
        # A bare `squeeze()` takes the batch axis of a single row too.
        leaves, ranks = ft.tree_leaves(result), self._ranks
        if len(ranks) != len(leaves):
            return result
        return tree_like(
            result, (leaf[None] if leaf.ndim < rank else leaf for leaf, rank in zip(leaves, ranks))
        )

    def run(
        self, weights: ModelWeights, x: Any, training: bool, key: int, cotangent: Cotangent | None = None
    ) -> tuple[ForwardOutput, tuple[np.ndarray, ...]]:
        with FRAMEWORK_LOCK, seeded(self._device, key), torch.set_grad_enabled(cotangent is not None):
            self._prepare(weights, training)
            with contextlib.nullcontext() if self._is_random else FixedDraws():
                result = self.forward_pass(x)
            tensors, predictions = tensors_of(self._module), ft.tree_map(_to_numpy, result)
            parameters = [tensors[name] for name in self.names.trainable]
            gradients = (
                () if cotangent is None else self._backward(result, parameters, cotangent(predictions, None))
            )
            non_trainable = tuple(
                sharing.read_back(tensors[name], array)
                for name, array in zip(self.names.non_trainable, weights.non_trainable)
            )
        return ForwardOutput(predictions, None, non_trainable), gradients

    def _backward(self, result: Any, parameters: list[Any], cotangent: Any) -> tuple[np.ndarray, ...]:
        if not self._was_checked:
            effects.check_self_contained(self._original, result)
            self._was_checked = True
        pairs = zip(ft.tree_leaves(result), ft.tree_leaves(self._to_torch(cotangent)), strict=True)
        live = [(output, seed) for output, seed in pairs if output.requires_grad]
        found = [None] * len(parameters)
        if live and parameters:
            outputs, seeds = zip(*live)
            found = torch.autograd.grad(outputs, parameters, seeds, allow_unused=True)
        return tuple(
            _to_numpy(torch.zeros_like(p) if g is None else g.to_dense()) for p, g in zip(parameters, found)
        )

    @contextlib.contextmanager
    def without_randomness(self) -> Iterator[None]:
        with FRAMEWORK_LOCK, plain_attention():
            self._is_random = False
            try:
                yield
            finally:
                self._is_random = True

    def convert(self, x_type: ft.Type) -> NativeForward:
        if (sample := trials.first_accepted(self, sizes.export_samples(x_type))) is None:
            raise Unconvertible("it accepts none of the sizes at which it could be exported")
        return self.convert_at(sample, x_type)

    def convert_at(self, sample: Any, x_type: ft.Type) -> NativeForward:
        """As `convert`, given inputs that the module accepts."""
        x = self._cast(sample)
        with FRAMEWORK_LOCK, seeded(self._device, 0), torch.enable_grad():
            self._prepare(self.weights, True)
            effects.check_exportable(self._module, lambda: self.forward_pass(x))
            modes = {training: self._convert_mode(x, x_type, training) for training in (False, True)}
        breaches = sorted(modes[False].breaches | modes[True].breaches)
        native = functools.partial(self._native_forward, modes, sizes.limits_among(breaches))
        sizes.check_breaches(trials.Trial(self, native, x_type), breaches, sample)
        return native

    def _convert_mode(self, x: Any, x_type: ft.Type, training: bool) -> Conversion:
        self._prepare(self.weights, training)
        tensors = tensors_of(self._module)
        known = {name: tensors[name] for name in ft.tree_leaves(self.names)}
        return convert(self._module, known, self._call, self._to_torch(x), x_type)

    def _native_forward(
        self,
        modes: Mapping[bool, Conversion],
        limits: Sequence[Breach],
        weights: ModelWeights,
        x: Any,
        training: bool,
        key: Array,
    ) -> ForwardOutput:
        sizes.check_limits(limits, x, self.title)
        current = by_name(self.names, weights)
        predictions, written = modes[training].run(current, self._cast(x), key if self._is_random else None)
        if changed := [name for name in self.names.trainable if name in written]:
            raise Unconvertible(f"it writes to the trainable parameter {changed[0]}")
        current |= written
        return ForwardOutput(predictions, None, tuple(current[name] for name in self.names.non_trainable))

    def release(self) -> None:
        del self._module

    def place(self, device: Any) -> None:
        try:
            self._device = torch.empty(0, device=device).device
        except (AssertionError, RuntimeError, TypeError) as error:
            raise FedtypesValueError(f"PyTorch cannot use the device {device!r}: {error}") from None
        self._module.to(self._device)

    def write(self, named: Mapping[str, np.ndarray], target: Any) -> None:
        module = self._original if target is None else target
        modules.check_module(module)
        tensors = tensors_of(module)
        check_same_weights(named, tensors)
        with torch.no_grad():
            for name, array in named.items():
                if not sharing.holds(tensors[name], array):
                    tensors[name].copy_(torch.from_numpy(np.require(array, requirements=["C", "W"])))


def _notes(narrow: Sequence[str], held: Sequence[str]) -> tuple[str, ...]:
    notes = [f"its {' and '.join(narrow)} weights were widened to float32"] if narrow else []
    if held:
        more = f" and {len(held) - 3} more" if len(held) > 3 else ""
        notes.append(f"training leaves {', '.join(held[:3])}{more} in eval()")
    return tuple(notes)


def _to_numpy(tensor: Any) -> np.ndarray:
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return np.array(wide.numpy(force=True), order="C")
