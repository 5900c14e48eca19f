"""Pulls the cotangent of a federated sum or mean back to one client's values."""

import functools
import operator
from collections.abc import Container, Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedtypes.core.gradients.parties import open_producers
from fedtypes.core.graph.nodes import Node, Var
from fedtypes.core.language import trees
from fedtypes.core.tensor.array import Array, TracedArray
from fedtypes.core.tensor.operands import CONSTANT
from fedtypes.core.tensor.primitives.elementwise import WHERE

TOTALS = ("federated_mean", "federated_sum")


def values_of(total: Node) -> Sequence[Var]:
    """The clients' values. The last of a weighted mean is its weight."""
    start = len(total.outputs)
    return total.inputs[start : start + total.params["values"]]


def weight_of(total: Node) -> Var | None:
    """The weight of a weighted mean, or None. The last result of any mean is its total weight."""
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
        # A finite value gives even a weight of 0 a gradient. One that is not finite counts as 0 there.
        finite = [np.where((w == 0) & ~np.isfinite(values[var]), 0, values[var]) for var, _ in pairs]
        terms = [np.sum(g * x) for (_, g), x in zip(pairs, finite)] + ([] if own is None else [own])
        pairs = [
            *((var, g * w.astype(g.dtype)) for var, g in pairs),
            (weight, functools.reduce(operator.add, terms)),
        ]
    return [(var, g.astype(values[var].dtype)) for var, g in pairs]


@attrs.frozen
class Exclusion:
    """A sum leaves a client out if the truth value of the client's `scalar` is `when`."""

    scalar: Var
    when: bool

    def apply(self, cotangents: list[Array]) -> list[Array]:
        """Zeros in place of the NaN that an excluded client gets from `0 * NaN`, if it has diverged."""
        is_excluded = TracedArray(self.scalar).astype(bool) == self.when
        dropped: list[Array] = trees.zero_unless(~is_excluded | trees.all_finite(cotangents), cotangents)
        return dropped


def group_by_exclusion(
    sums: Sequence[Node], results: Container[Var], values: Mapping[Var, Array]
) -> dict[Exclusion | None, list[Node]]:
    """The sums that leave out the same clients: by a weight of 0, or by `np.where` of a scalar condition.

    Each group is pulled back by itself, so that a client still counts in the sums that include it.
    """
    producers = open_producers()
    groups: dict[Exclusion | None, list[Node]] = {}
    for total in sums:
        if (weight := weight_of(total)) is not None:
            found: set[Exclusion | None] = {Exclusion(values[weight].variable, False)}
        else:
            found = {_masking(values[var].variable, producers) for var in seeded_values([total], results)}
        groups.setdefault(found.pop() if len(found) == 1 else None, []).append(total)
    return groups


def _masking(value: Var, producers: Mapping[Var, Node]) -> Exclusion | None:
    """When `value` is a constant, if it comes from a `np.where` as in `trees.zero_unless`."""
    node = producers.get(value)
    if node is not None and node.op is WHERE and not node.inputs[0].type.shape:
        for branch, when in zip(node.inputs[1:], (True, False)):
            if branch in producers and producers[branch].op is CONSTANT:
                return Exclusion(node.inputs[0], when)
    return None
