"""Assertions on rules and types, whose messages show what is wrong. A type's text will do for a type."""

from collections.abc import Iterable, Iterator
from typing import Any

from fedtypes.core.analysis import Rules
from fedtypes.core.analysis.messages import graph_of
from fedtypes.core.checks import choices
from fedtypes.core.containers import child_path
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.types import FunctionType, StructType, Type, to_type
from fedtypes.core.types.classes import children
from fedtypes.core.types.relations import Difference, differences

__all__ = [
    "assert_policy",
    "assert_type_assignable_from",
    "assert_types_equivalent",
    "assert_types_identical",
]


def assert_policy(computation: Any, **rules: Any) -> None:
    """Asserts that a computation keeps the rules of `fedtypes check --strict`, spelt with underscores.

    For example `assert_policy(process.next, secure_aggregation_only=True, max_upload="2 MB")`.
    """
    __tracebackhide__ = True
    graph_of(computation)
    keys = {key.replace("-", "_"): key for key in Rules.KEYS}
    table = {}
    for name, value in rules.items():
        if (key := keys.get(name.replace("-", "_"))) is None:
            raise FedtypesTypeError(f"there is no rule `{name}`", Code.CONFIG, hint=choices(name, keys))
        table[key] = value
    if not (policy := Rules.from_table(table)):
        raise FedtypesValueError("no rule is given, so nothing would be checked", Code.CONFIG)
    doubts = (f"{flow.span}: {flow}" for flow in policy.unverified(computation))
    if problems := [*map(str, policy.violations(computation)), *doubts]:
        raise AssertionError("\n\n".join(problems))


def assert_type_assignable_from(target_type: Any, source_type: Any) -> None:
    """Asserts that a value of `source_type` may be used where a `target_type` is expected."""
    __tracebackhide__ = True
    target, source = to_type(target_type), to_type(source_type)
    _assert_none(
        differences(target, source), "the first type is not assignable from the second", target, source
    )


def assert_types_equivalent(first_type: Any, second_type: Any) -> None:
    """Asserts that each type is assignable from the other."""
    __tracebackhide__ = True
    first, second = to_type(first_type), to_type(second_type)
    _assert_none(_inequalities(first, second, classes=False), "the types are not equivalent", first, second)


def assert_types_identical(first_type: Any, second_type: Any) -> None:
    """Asserts that the types are equivalent, and that their structs are of the same Python classes."""
    __tracebackhide__ = True
    first, second = to_type(first_type), to_type(second_type)
    _assert_none(_inequalities(first, second, classes=True), "the types are not identical", first, second)


def _assert_none(found: Iterable[object], message: str, first: Type, second: Type) -> None:
    __tracebackhide__ = True
    if lines := [str(difference) for difference in found]:
        both = f"first:  {first.formatted_representation()}", f"second: {second.formatted_representation()}"
        raise AssertionError("\n".join([message, *lines, *both]))


def _head(type_: Type) -> object:
    """What there is to a type besides the types inside it."""
    if isinstance(type_, StructType):
        return type_._names
    placing = getattr(type_, "placement", None), getattr(type_, "all_equal", None)
    return (type(type_), len(children(type_)), placing) if children(type_) else type_


def _child_paths(type_: Type, path: str) -> list[str]:
    if isinstance(type_, StructType):
        return [child_path(path, name, index) for index, name in enumerate(type_._names)]
    if isinstance(type_, FunctionType):
        return [child_path(path, name, 0) for name in ("parameter", "result")[-len(children(type_)) :]]
    return [path]


def _inequalities(first: Type, second: Type, *, classes: bool, path: str = "") -> Iterator[object]:
    if _head(first) != _head(second):
        yield Difference(path, first, second)
        return
    containers = [getattr(type_, "_container", None) for type_ in (first, second)]
    if classes and containers[0] is not containers[1]:
        names = [getattr(container, "__qualname__", "no class") for container in containers]
        yield f"{path + ': ' if path else ''}expected {names[0]}, found {names[1]}"
    for own, wanted, given in zip(_child_paths(first, path), children(first), children(second)):
        yield from _inequalities(wanted, given, classes=classes, path=own)
