"""LSTMs, GRUs and plain recurrent layers: stacked, in one direction or both."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import fedtypes as ft
from fedtypes.core.tensor.array import Array
from fedtypes.learning.frameworks.aten.rules.base import Rule
from fedtypes.learning.frameworks.aten.rules.products import linear
from fedtypes.learning.frameworks.aten.rules.random import Draws, dropout

State = tuple[Array, ...]  # The first is the step's output.


class _Weights(NamedTuple):
    """Those of one layer in one direction. The kernels are transposed once, outside the loop."""

    input: Array
    input_bias: Array | None
    recurrent: Array
    recurrent_bias: Array | None
    projection: Array | None


def _lstm(weights: _Weights, state: State, projected: Array) -> State:
    h, c = state
    i, f, g, o = np.split(projected + h @ weights.recurrent, 4, axis=1)
    c = ft.ops.sigmoid(f) * c + ft.ops.sigmoid(i) * np.tanh(g)
    h = ft.ops.sigmoid(o) * np.tanh(c)
    return h if weights.projection is None else h @ weights.projection, c


def _gru(weights: _Weights, state: State, projected: Array) -> State:
    (h,) = state
    recurrent = h @ weights.recurrent
    recurrent = recurrent if weights.recurrent_bias is None else recurrent + weights.recurrent_bias
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = (
        np.split(a, 3, 1) for a in (projected, recurrent)
    )
    new = np.tanh(x_new + ft.ops.sigmoid(x_reset + h_reset) * h_new)
    return (new + ft.ops.sigmoid(x_update + h_update) * (h - new),)


_CELLS: dict[str, Callable[[_Weights, State, Array], State]] = {
    "gru": _gru,
    "lstm": _lstm,
    "relu": lambda weights, state, projected: (ft.ops.relu(projected + state[0] @ weights.recurrent),),
    "tanh": lambda weights, state, projected: (np.tanh(projected + state[0] @ weights.recurrent),),
}


def _take_weights(flat: Iterator[Array], cell: str, has_biases: bool, is_projected: bool) -> _Weights:
    kernel, recurrent = next(flat), next(flat)
    bias, recurrent_bias = (next(flat), next(flat)) if has_biases else (None, None)
    if has_biases and cell != "gru":  # Only a GRU's reset gate comes between the two.
        bias, recurrent_bias = bias + recurrent_bias, None  # type: ignore[operator]
    return _Weights(kernel, bias, recurrent.T, recurrent_bias, next(flat).T if is_projected else None)


def _unroll(cell: str, weights: _Weights, x: Array, first: State, reverse: bool) -> tuple[State, Array]:
    def step(state: State, projected: Array) -> tuple[State, Array]:
        state = _CELLS[cell](weights, state, projected)
        return state, state[0]

    # One large product before the loop is much faster than a small one in each step.
    last, outputs = ft.ops.scan(step, first, linear(x, weights.input, weights.input_bias), reverse=reverse)
    return last, outputs


def _recurrent(
    cell: str,
    x: Array,
    states: list[Array],
    weights: list[Array],
    has_biases: bool,
    layers: int,
    dropout_p: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    draws: Draws,
) -> list[Array]:
    x, flat = np.swapaxes(x, 0, 1) if batch_first else x, iter(weights)
    is_projected = states[0].shape[-1] != states[-1].shape[-1]
    last_states: list[State] = []
    for depth in range(layers):
        x, outputs = dropout(x, dropout_p, train and depth > 0, draws=draws), []
        for reverse in (False, True)[: 1 + bidirectional]:
            first = tuple(state[len(last_states)] for state in states)
            last, output = _unroll(
                cell, _take_weights(flat, cell, has_biases, is_projected), x, first, reverse
            )
            last_states.append(last)
            outputs.append(output)
        x = np.concatenate(outputs, axis=-1) if bidirectional else outputs[0]
    return [np.swapaxes(x, 0, 1) if batch_first else x, *(np.stack(parts) for parts in zip(*last_states))]


RULES: dict[str, Rule] = {"fedtypes.recurrent": _recurrent}
