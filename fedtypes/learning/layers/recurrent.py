"""Recurrent layers over inputs of `[batch, steps, features]`."""

import abc
from typing import Any, ClassVar

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.core.checks import integer_in
from fedtypes.core.tensor.array import Array
from fedtypes.learning import activations
from fedtypes.learning.layers import base
from fedtypes.learning.layers.base import Layer, LayerOutput, Weights, layer_class

State = tuple[Array, ...]  # The first is the step's output.


@layer_class
class _Recurrent(Layer, abc.ABC):
    """Scans a cell from a state of zeros. A masked step keeps the state, and repeats the last output."""

    _gates: ClassVar[int]
    _states: ClassVar[int]

    units: int = attrs.field(validator=integer_in(1))
    activation: Any = attrs.field(default="tanh", validator=base.is_activation)
    recurrent_activation: Any = attrs.field(default="sigmoid", validator=base.is_activation)
    use_bias: bool = True
    kernel_initializer: Any = attrs.field(default="glorot_uniform", validator=base.is_initializer)
    recurrent_initializer: Any = attrs.field(default="orthogonal", validator=base.is_initializer)
    bias_initializer: Any = attrs.field(default="zeros", validator=base.is_initializer)
    return_sequences: bool = attrs.field(default=False, kw_only=True)

    def _bias_shape(self) -> tuple[int, ...]:
        return (self._gates * self.units,)

    def _with_biases_apart(self, weights: Weights) -> Weights:
        """The weights, in which `bias` is that of the input alone."""
        return weights

    @abc.abstractmethod
    def _cell(self, weights: Weights, state: State, projected: Array) -> State:
        """The state after one step, whose input has met the kernel and the bias already."""

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        width = self._gates * self.units
        return base.make_weights(
            key,
            input_type,
            kernel=(self.kernel_initializer, (base.input_size(self, input_type, rank=3), width)),
            recurrent_kernel=(self.recurrent_initializer, (self.units, width)),
            bias=(self.bias_initializer, self._bias_shape()) if self.use_bias else None,
        )

    def apply(
        self, weights: Weights, x: Array, *, training: bool = False, key: Array = None, mask: Array = None
    ) -> LayerOutput:
        (last, *_), outputs = self.unroll(weights, x, mask)
        return LayerOutput(outputs, mask) if self.return_sequences else LayerOutput(last)

    def unroll(
        self, weights: Weights, x: Array, mask: Array = None, state: State | None = None
    ) -> tuple[State, Array]:
        """The last state and the outputs of all steps, from `state` or from zeros."""
        kernel = weights["kernel"]
        # One large product before the loop is much faster than a small one in each step.
        projected = np.swapaxes(x.astype(kernel.dtype), 0, 1) @ kernel
        if self.use_bias:
            weights = self._with_biases_apart(weights)
            projected = projected + weights["bias"]

        def step(before: State, inputs: tuple[Array, Array]) -> tuple[State, Array]:
            row, is_kept = inputs
            after = self._cell(weights, before, row)
            if is_kept is not None:
                after = tuple(np.where(is_kept[:, None], new, old) for new, old in zip(after, before))
            return after, after[0]

        state = state or (ft.ops.zeros((x.shape[0], self.units), kernel.dtype),) * self._states
        last, outputs = ft.ops.scan(step, state, (projected, None if mask is None else mask.T))
        return last, np.swapaxes(outputs, 0, 1)


@layer_class
class LSTM(_Recurrent):
    """Long short-term memory. Its weights hold the gates in the order input, forget, cell, output."""

    _gates, _states = 4, 2
    unit_forget_bias: bool = True

    def initialize(self, key: Array, input_type: Any) -> dict[str, Array]:
        weights = super().initialize(key, input_type)
        if self.use_bias and self.unit_forget_bias:
            weights["bias"][self.units : 2 * self.units] = 1
        return weights

    def _cell(self, weights: Weights, state: State, projected: Array) -> State:
        gate, squash = activations.get(self.recurrent_activation), activations.get(self.activation)
        h, c = state
        i, f, g, o = np.split(projected + h @ weights["recurrent_kernel"], 4, axis=1)
        c = gate(f) * c + gate(i) * squash(g)
        return gate(o) * squash(c), c


@layer_class
class GRU(_Recurrent):
    """A gated recurrent unit. Its weights hold the gates in the order update, reset, candidate.

    With `reset_after` the reset gate acts after the recurrent product, which has a bias of its own: the
    second row of `bias`.
    """

    _gates, _states = 3, 1
    reset_after: bool = attrs.field(default=True, kw_only=True)

    def _bias_shape(self) -> tuple[int, ...]:
        return (2, 3 * self.units) if self.reset_after else (3 * self.units,)

    def _with_biases_apart(self, weights: Weights) -> Weights:
        bias = weights["bias"]
        return {**weights, "bias": bias[0], "recurrent_bias": bias[1]} if self.reset_after else weights

    def _cell(self, weights: Weights, state: State, projected: Array) -> State:
        gate, squash = activations.get(self.recurrent_activation), activations.get(self.activation)
        (h,), kernel = state, weights["recurrent_kernel"]
        x_update, x_reset, x_candidate = np.split(projected, 3, axis=1)
        if self.reset_after:
            recurrent = h @ kernel + weights["recurrent_bias"] if self.use_bias else h @ kernel
            h_update, h_reset, h_candidate = np.split(recurrent, 3, axis=1)
            h_candidate = gate(x_reset + h_reset) * h_candidate
        else:
            h_update, h_reset = np.split(h @ kernel[:, : 2 * self.units], 2, axis=1)
            h_candidate = (gate(x_reset + h_reset) * h) @ kernel[:, 2 * self.units :]
        candidate = squash(x_candidate + h_candidate)
        return (candidate + gate(x_update + h_update) * (h - candidate),)
