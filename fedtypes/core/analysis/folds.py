"""Classifies a `federated_aggregate` by its functions: does its state hold totals, or single values?"""

import enum

import attrs

from fedtypes.core.graph.nodes import Graph, Node, Var


class Fold(enum.IntEnum):
    """The verdicts, from the least revealing to the most."""

    TOTAL = 0  # Each part of the state is a sum or an extreme, of which a mean is made too.
    UNVERIFIED = 1
    COLLECTION = 2  # A part can hold what one client sent.


# The ops that take a running total to the next, by the kind of total.
_COMBINING = {
    **dict.fromkeys(("add", "subtract", "remainder", "bitwise_xor", "logical_xor", "scatter"), "sum"),
    **dict.fromkeys(("maximum", "fmax", "logical_or", "bitwise_or"), "maximum"),
    **dict.fromkeys(("minimum", "fmin", "logical_and", "bitwise_and"), "minimum"),
}
_TOTAL_COMES_FIRST = ("subtract", "remainder", "scatter")
_KEEPING = ("cast", "ensure_shape", "identity", "reshape")
_ORDERING = ("less", "less_equal", "greater", "greater_equal")
# The ops that copy elements, with the inputs from which they do.
_COPYING = {
    **dict.fromkeys((*_KEEPING, "broadcast", "concatenate", "embed", "ravel"), slice(None)),
    **dict.fromkeys(("gather", "slice", "split", "transpose"), slice(1)),
    "scatter": slice(None, None, 2),
    "where": slice(1, None),
}


@attrs.frozen
class _Value:
    """What is known of one variable.

    Attributes:
        holds_term: Whether some of its elements are computed from the new term alone.
        total: The part of the state that it is a running total of, if it is one.
        kind: The kind of that total, or None while it is that part unchanged.
        compares: The two variables whose order it tells, if it does.
    """

    reads_state: bool
    holds_term: bool = False
    total: int | None = None
    kind: str | None = None
    compares: frozenset[Var] = frozenset()


def classify(node: Node) -> Fold:
    """The verdict on an aggregation. It is `TOTAL` only if that can be shown."""
    accumulate, merge = node.params["accumulate"], node.params["merge"]
    return max(_verdict(accumulate, node.params["values"]), _verdict(merge, len(merge.outputs)))


def _verdict(step: Graph, terms: int) -> Fold:
    """`step` takes the state, the `terms` leaves to put into it, and outer values."""
    width = len(step.outputs)
    values = {
        var: _Value(True, total=i) if i < width else _Value(False, holds_term=i < width + terms)
        for i, var in enumerate(step.params)
    }
    for node in step.nodes:
        values.update(dict.fromkeys(node.outputs, _result(node, [values[var] for var in node.inputs])))
    results = [values[var] for var in step.outputs]
    if any(result.holds_term for result in results):
        return Fold.COLLECTION
    are_totals = all(result.total == i or not result.reads_state for i, result in enumerate(results))
    return Fold.TOTAL if are_totals else Fold.UNVERIFIED


def _result(node: Node, inputs: list[_Value]) -> _Value:
    name = node.op.name
    if not any(value.reads_state for value in inputs):
        return _Value(False, any(value.holds_term for value in inputs))
    if name in _KEEPING:
        return inputs[0]
    if name in _ORDERING:
        return _Value(True, compares=frozenset(node.inputs))
    if name == "where" and inputs[0].compares == frozenset(node.inputs[1:]):
        return _combined(inputs[1:], "extreme")
    if name == "where" and not inputs[0].reads_state and (chosen := _either(*inputs[1:])):
        return chosen
    if name in _COMBINING and node.params.get("add", True):
        is_in_place = inputs[0].reads_state or name not in _TOTAL_COMES_FIRST
        is_modulus = name != "remainder" or not inputs[1].holds_term
        return _combined(inputs, _COMBINING[name]) if is_in_place and is_modulus else _Value(True)
    return _Value(True, any(value.holds_term for value in inputs[_COPYING.get(name, slice(0))]))


def _combined(operands: list[_Value], kind: str) -> _Value:
    """A total stays one if it is the only operand that reads the state, and goes on in the same way."""
    total, *others = (value for value in operands if value.reads_state)
    if others or total.kind not in (None, kind):
        return _Value(True, total.holds_term)
    return attrs.evolve(total, kind=kind, compares=frozenset())


def _either(first: _Value, second: _Value) -> _Value | None:
    """The total that both are, as when a term is added only if it is finite."""
    is_same = first.total is not None and first.total == second.total
    if not is_same or len({first.kind, second.kind} - {None}) > 1:
        return None
    return first if first.kind else second
