"""The budgets and privacy rules that a project sets under `[tool.fedtypes]`."""

from __future__ import annotations

import decimal
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import attrs

from fedtypes.core.analysis.flow import Destination, Flow, analyze_flow
from fedtypes.core.analysis.messages import Direction
from fedtypes.core.analysis.traffic import Traffic, Transfer, analyze_traffic
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.language.computation import Computation

_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}


@attrs.frozen
class _FlowRule:
    forbids: Callable[[Flow], bool]
    hint: str


_BYTE_BUDGETS = {
    "max-download": Direction.DOWN,
    "max-upload": Direction.UP,
    "max-per-neighbor": Direction.PEERS,
}
_TRIP_BUDGET = "max-round-trips"
_FLOW_RULES = {
    "no-client-results": _FlowRule(
        lambda flow: flow.destination is Destination.CALLER,
        "aggregate it; what a client keeps belongs in `client_states`, as an argument and a result",
    ),
    "no-collect": _FlowRule(
        lambda flow: flow.through == "federated_collect",
        "use an intrinsic that gives the server a total only, such as `federated_sum`",
    ),
    "no-peer-sharing": _FlowRule(
        lambda flow: flow.destination is Destination.PEERS,
        "aggregate at the server, and broadcast the result",
    ),
    "secure-aggregation-only": _FlowRule(
        lambda flow: flow.destination in (Destination.SERVER, Destination.CALLER) and not flow.is_secure,
        "send it through `federated_secure_sum`, or for floats through `SecureSumFactory`",
    ),
}


@attrs.frozen
class Rules:
    """The rules in force: the limit of each budget that is set, and the names of the flow rules."""

    KEYS: ClassVar[tuple[str, ...]] = (*_BYTE_BUDGETS, _TRIP_BUDGET, *_FLOW_RULES)

    budgets: Mapping[str, int] = attrs.field(factory=dict)
    flow_rules: tuple[str, ...] = ()

    @staticmethod
    def from_table(table: Mapping[str, Any]) -> Rules:
        """The rules that a TOML table sets. Keys other than `KEYS` are left to the caller."""
        budgets = {key: _limit(key, table[key]) for key in (*_BYTE_BUDGETS, _TRIP_BUDGET) if key in table}
        for key in _FLOW_RULES:
            if not isinstance(table.get(key, False), bool):
                raise FedtypesValueError(f"`{key}` must be true or false, found {table[key]!r}", Code.CONFIG)
        return Rules(budgets, tuple(key for key in _FLOW_RULES if table.get(key)))

    def violations(self, computation: Computation) -> list[FedtypesError]:
        """One error for each budget that `computation` exceeds, and for each flow that a rule forbids."""
        traffic = analyze_traffic(computation)
        return [*self._over_budget(computation.__name__, traffic), *self._forbidden(computation)]

    def _over_budget(self, name: str, traffic: Traffic) -> Iterator[FedtypesError]:
        for key, limit in self.budgets.items():
            if key == _TRIP_BUDGET:
                transfers = [each for each in traffic.transfers if each.direction is not Direction.PEERS]
                if late := [each for each in transfers if each.trip > limit]:
                    message = f"`{name}` takes {traffic.round_trips} round trips, and `{key}` is {limit}"
                    yield _traffic_error(message, late[0], transfers)
            elif error := _over_bytes(name, key, limit, traffic):
                yield error

    def _forbidden(self, computation: Computation) -> Iterator[FedtypesError]:
        for flow in analyze_flow(computation):
            if key := next((key for key in self.flow_rules if _FLOW_RULES[key].forbids(flow)), None):
                yield FedtypesValueError(
                    f"in `{computation.__name__}`, {flow}, against the rule `{key}`",
                    Code.FLOW,
                    hint=_FLOW_RULES[key].hint,
                    details=[str(step) for step in flow.path],
                    span=flow.span,
                )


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


def _traffic_error(
    message: str, culprit: Transfer, transfers: list[Transfer], hint: str | None = None
) -> FedtypesError:
    details = [f"{each.span or 'unknown line'}: trip {each.trip}, {each}" for each in transfers]
    return FedtypesValueError(message, Code.TRAFFIC, hint=hint, details=details, span=culprit.span)
