"""Checks, and the ops that find or follow indices."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fedtypes.core.graph.dims import Dim
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.runtime.xla.frame import Frame, Rule
from fedtypes.runtime.xla.sizes import is_inside, masked, take


def _check(frame: Frame, node: Node, holds: Any, *details: Any, **_: Any) -> list[Any]:
    frame.require(holds)
    return []


def _require_in_range(frame: Frame, var: Var, index: Any, low: Any, high: Any) -> None:
    frame.require(jnp.all(masked((index >= low) & (index < high), frame.extent(var), None, True)))


def _check_index(frame: Frame, node: Node, index: Any, *, size: Dim, wrap: bool, **_: Any) -> Any:
    count, wraps, index = frame.size(size).value, wrap and index.dtype.kind == "i", index.astype(np.int64)
    _require_in_range(frame, node.inputs[0], index, -count if wraps else 0, count)
    return jnp.where(index < 0, index + count, index) if wraps else index


def _require_rows(frame: Frame, node: Node, index: Any) -> None:
    rows, check = node.inputs[0].type.shape[0], frame.maker(node.inputs[1], "check_index")
    if check is None or check.params["size"] != rows:
        _require_in_range(frame, node.inputs[1], index, 0, frame.size(rows).value)


def _gather(frame: Frame, node: Node, x: Any, index: Any) -> Any:
    _require_rows(frame, node, index)
    return take(x, index)


def _scatter(frame: Frame, node: Node, x: Any, index: Any, updates: Any, *, add: bool) -> Any:
    _require_rows(frame, node, index)
    if 0 in x.shape or 0 in index.shape:
        return x
    nowhere = len(x)
    index = masked(index, frame.extent(node.inputs[1]), None, nowhere)
    if add:
        return x.at[index].add(updates, mode="drop")
    # XLA leaves open which of several updates to one row wins, so all but the last are dropped first.
    order = lax.iota(np.int64, index.size).reshape(index.shape)
    last = jnp.zeros(len(x), np.int64).at[index].max(order, mode="drop")
    return x.at[jnp.where(take(last, index) == order, index, nowhere)].set(updates, mode="drop")


def _argsort(frame: Frame, node: Node, x: Any) -> Any:
    inside = is_inside(frame.extent(node.inputs[0]), [x.ndim - 1])
    keys = [x] if inside is None else [~inside, x]
    order = lax.broadcasted_iota(np.int64, x.shape, x.ndim - 1)
    return lax.sort([*keys, order], is_stable=True, num_keys=len(keys))[-1]


RULES: dict[str, Rule] = {
    "argsort": _argsort,
    "check": _check,
    "check_index": _check_index,
    "gather": _gather,
    "note": lambda frame, node, *, text: [],
    "scatter": _scatter,
}
