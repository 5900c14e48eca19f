"""The budgets and privacy rules that a project sets under `[tool.fedtypes]`."""

from __future__ import annotations

import decimal
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import attrs

from fedtypes.core.analysis.flow import Destination, Flow, analyze_flow, results_of
from fedtypes.core.analysis.messages import Direction, Route
from fedtypes.core.analysis.traffic import Traffic, Transfer, analyze_traffic
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.federated.primitives import BROADCAST
from fedtypes.core.graph.nodes import Var
from fedtypes.core.language.computation import Computation

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


_BYTE_BUDGETS = {
    "max-download": Direction.DOWN,
    "max-upload": Direction.UP,
    "max-per-neighbor": Direction.PEERS,
}
_TRIP_BUDGET = "max-round-trips"
# What each rule forbids.
FLOW_RULES: dict[str, Callable[[Flow], bool]] = {
    "no-client-results": lambda flow: flow.destination is Destination.CALLER,
    "no-collect": lambda flow: flow.route is Route.COLLECTED,
    "no-peer-sharing": lambda flow: flow.destination is Destination.PEERS,
    "secure-aggregation-only": lambda flow: (
        flow.destination in (Destination.SERVER, Destination.CALLER) and not flow.is_secure
    ),
}


@attrs.frozen
class Rules:
    """The rules in force: the limit of each budget that is set, and the names of the flow rules."""

    KEYS: ClassVar[tuple[str, ...]] = (*_BYTE_BUDGETS, _TRIP_BUDGET, *FLOW_RULES)

    budgets: Mapping[str, int] = attrs.field(factory=dict)
    flow_rules: tuple[str, ...] = ()

    @staticmethod
    def from_table(table: Mapping[str, Any]) -> Rules:
        """The rules that a TOML table sets. Keys other than `KEYS` are left to the caller.

        `false` lifts a budget, as it does a rule.
        """
        table = {key: value for key, value in table.items() if value is not False}
        budgets = {key: _limit(key, table[key]) for key in (*_BYTE_BUDGETS, _TRIP_BUDGET) if key in table}
        for key in FLOW_RULES:
            if not isinstance(table.get(key, False), bool):
                raise FedtypesValueError(f"`{key}` must be true or false, found {table[key]!r}", Code.CONFIG)
        return Rules(budgets, tuple(key for key in FLOW_RULES if table.get(key)))

    def __bool__(self) -> bool:
        return bool(self.budgets or self.flow_rules)

    def __str__(self) -> str:
        budgets = (f"{key} = {limit:,}{' B' * (key != _TRIP_BUDGET)}" for key, limit in self.budgets.items())
        return ", ".join([*self.flow_rules, *budgets]) or "none"

    def violations(self, computation: Computation, *, is_step: bool = False) -> list[FedtypesError]:
        """One error for each budget that `computation` exceeds, and for each flow that a rule forbids.

        With `is_step`, other computations call this one, and its result is checked as a part of those.
        """
        flows = [flow for flow in analyze_flow(computation) if not (is_step and flow.route is Route.RETURNED)]
        return [*self._over_budget(computation), *self._forbidden(computation, flows)]

    def unverified(self, computation: Computation) -> list[Flow]:
        """The aggregations that cannot be shown to satisfy `no-collect`, nor to break it."""
        flows = analyze_flow(computation) if "no-collect" in self.flow_rules else ()
        return [flow for flow in flows if flow.route is Route.UNVERIFIED]

    def _over_budget(self, computation: Computation) -> Iterator[FedtypesError]:
        name, traffic = computation.__name__, analyze_traffic(computation)
        for key, limit in self.budgets.items():
            if key == _TRIP_BUDGET:
                transfers = [each for each in traffic.transfers if each.direction is not Direction.PEERS]
                if late := [each for each in transfers if each.trip > limit]:
                    message = f"`{name}` takes {traffic.round_trips} round trips, and `{key}` is {limit}"
                    yield _traffic_error(message, late[0], transfers)
            elif error := _over_bytes(name, key, limit, traffic):
                if key == "max-download":
                    error.hint = error.hint or _repeat_hint(computation)
                yield error

    def _forbidden(self, computation: Computation, flows: list[Flow]) -> Iterator[FedtypesError]:
        for flow in flows:
            if broken := [key for key in self.flow_rules if FLOW_RULES[key](flow)]:
                results = results_of(flow, computation)
                feeds = [f"what is sent feeds {', '.join(f'`{each}`' for each in results)}"] * bool(results)
                yield FedtypesValueError(
                    f"in `{computation.__name__}`, {flow}, against the rule `{broken[0]}`",
                    Code.FLOW,
                    hint=_flow_hint(flow, results, "secure-aggregation-only" in self.flow_rules),
                    details=[*_path_lines(flow), *feeds],
                    span=flow.span,
                )


def _path_lines(flow: Flow) -> Iterator[str]:
    """Steps in a row that share a source line, as a builder's do, quote it once."""
    for _, steps in itertools.groupby(flow.path, lambda step: step.span):
        *others, last = map(str, steps)
        yield from (*(text.partition("\n")[0] for text in others), last)


def _flow_hint(flow: Flow, results: list[str], must_be_secure: bool) -> str:
    total = "`federated_secure_sum`" if must_be_secure else "`federated_sum`"
    if flow.route is Route.RETURNED:
        return (
            f"aggregate it, as with {total}; what a client keeps belongs in an argument and a field of the "
            "result that are both named `client_states`"
        )
    if flow.route is Route.GOSSIPED:
        return f"aggregate at the server, as with {total}, and broadcast the result"
    if flow.route is Route.SELECTED:
        return "use `federated_secure_select`, which hides the keys"
    if not must_be_secure:
        return f"use an intrinsic that gives the server a total only, such as {total}"
    if flow.through in ("federated_max", "federated_min") or flow.route is Route.COLLECTED:
        return f"only sums can be secure: send counts, such as a histogram, through {total}"
    if any(each.startswith(("metrics.train", "metrics.eval")) for each in results):
        return "these are the metrics: give the builder `metrics_aggregator=SecureSumFactory(bound)`"
    if flow.through == "federated_mean":
        return "give `MeanFactory` a `SecureSumFactory` for each of its two sums, and use that"
    return f"send it through {total}, or for floats through `SecureSumFactory`"


def _limit(key: str, value: Any) -> int:
    if type(value) is int and value >= 0:
        return value
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?([a-z]+)", str(value).lower())
    if key in _BYTE_BUDGETS and match and match[2] in _UNITS:
        return int(decimal.Decimal(match[1]) * _UNITS[match[2]])
    wanted = 'a number of bytes, or a size such as "2 MB"' if key in _BYTE_BUDGETS else "a count"
    raise FedtypesValueError(f"`{key}` must be {wanted}, found {value!r}", Code.CONFIG)


def _over_bytes(name: str, key: str, limit: int, traffic: Traffic) -> FedtypesError | None:
    transfers = [each for each in traffic.transfers if each.direction is _BYTE_BUDGETS[key] and not each.once]
    if unknown := [each for each in transfers if each.bytes is None]:
        message = f"`{name}` sends a value of unknown size, so it may exceed `{key}` of {limit:,} bytes"
        return _traffic_error(
            message, unknown[0], transfers, "send tensors of numbers whose shapes are known"
        )
    total = sum(each.bytes or 0 for each in transfers)
    if total <= limit:
        return None
    message = f"`{name}` sends {total:,} bytes for each client, and `{key}` is {limit:,}"
    return _traffic_error(message, max(transfers, key=lambda each: each.bytes or 0), transfers)


def _repeat_hint(computation: Computation) -> str | None:
    """The hint for a value that is broadcast twice."""
    sent: set[Var] = set()
    for node in computation._graph.nodes:
        if node.op is BROADCAST:
            if not sent.isdisjoint(node.inputs):
                return f"{node.span} broadcasts the same value again: broadcast it once, and use that twice"
            sent.update(node.inputs)
    return None


def _traffic_error(
    message: str, culprit: Transfer, transfers: list[Transfer], hint: str | None = None
) -> FedtypesError:
    details = [f"{each.span or 'unknown line'}: trip {each.trip}, {each}" for each in transfers]
    return FedtypesValueError(message, Code.TRAFFIC, hint=hint, details=details, span=culprit.span)
