"""What a client gets of the cotangent of a sum or a mean."""

import functools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.tensor.array import Array

TOTALS = ("federated_mean", "federated_sum")


def values_of(total: Node) -> Sequence[Var]:
    """The clients' values. The last of a weighted mean is its weight."""
    start = len(total.outputs)
    return total.inputs[start : start + total.params["values"]]


def weight_of(total: Node) -> Var | None:
    """A mean adds up the weights in its last result, and the clients send one only if it is weighted."""
    values = values_of(total)
    return (
        values[-1] if total.params["kind"] == "federated_mean" and len(values) == len(total.outputs) else None
    )


def seeded_values(sums: Sequence[Node], results: Container[Var]) -> Iterator[Var]:
    """The clients' values that get a cotangent from those of these `results`."""
    for total in sums:
        yield from (var for var, result in zip(values_of(total), total.outputs) if result in results)
        yield from filter(None, [weight_of(total)])


def pull_back_total(
    total: Node, cotangents: Mapping[Var, Array], values: Mapping[Var, Array]
) -> list[tuple[Var, Array]]:
    """The cotangents of a client's `values`, given those of the results.

    A mean's results are its two sums: the division is a map at the server.
    """
    pairs = [
        (var, cotangents[result])
        for var, result in zip(values_of(total), total.outputs)
        if result in cotangents
    ]
    if (weight := weight_of(total)) is not None:
        w, own = values[weight], cotangents.get(total.outputs[-1])
        pairs = pairs if own is None else pairs[:-1]
        # A weight of 0 hides a value that is not finite. Any other value shows once the weight grows.
        shown = [np.where((w == 0) & ~np.isfinite(values[var]), 0, values[var]) for var, _ in pairs]
        terms = [np.sum(g * x) for (_, g), x in zip(pairs, shown)] + ([] if own is None else [own])
        pairs = [
            *((var, g * w.astype(g.dtype)) for var, g in pairs),
            (weight, functools.reduce(operator.add, terms)),
        ]
    return [(var, g.astype(values[var].dtype)) for var, g in pairs]


def without_ignored(cotangent: Array, sums: Sequence[Node], values: Mapping[Var, Array]) -> Array:
    """A client whose weights are all 0 adds nothing, even if it has no data or has diverged."""
    weights = list(filter(None, map(weight_of, sums)))
    if len(weights) < len(sums):
        return cotangent
    is_ignored = functools.reduce(operator.and_, (values[var] == 0 for var in weights))
    return np.where(is_ignored & ~np.isfinite(cotangent), 0, cotangent)
