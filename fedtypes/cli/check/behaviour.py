"""What the lock file holds of a computation besides its signature, under the keys that it has there."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.check.report import traffic_counts
from fedtypes.core.analysis import analyze_flow
from fedtypes.core.analysis.flow import Flow
from fedtypes.core.analysis.messages import Route

Behaviour = Mapping[str, Any]


def behaviour_of(definition: Definition) -> dict[str, Any]:
    """Counts of 0 are left out, so a local computation has nothing here. No source line is a part of it."""
    counts = traffic_counts(definition.traced)
    found: dict[str, Any] = {
        name.replace("_", "-"): "unknown" if count is None else count
        for name, count in counts.items()
        if count != 0
    }
    if flows := sorted(map(_described, analyze_flow(definition.traced))):
        found["flows"] = flows
    if attrs.has(type(definition.mechanism)):
        found["mechanism"] = list(_mechanism(definition.mechanism))
    return found


def _described(flow: Flow) -> str:
    way = f"{', '.join(flow.sources)} -> {flow.destination}: {flow.route}"
    if flow.route is Route.RETURNED:
        return f"{way} as {flow.through}"
    return f"{way}, by {flow.through}, {'unknown size' if flow.bytes is None else f'{flow.bytes} B'}"


def _mechanism(mechanism: Any) -> Iterator[str]:
    yield f"Gaussian noise, multiplier {float(mechanism.noise_multiplier)}"
    if mechanism.is_tree:
        yield "tree aggregation" + f", restarted every {mechanism.restart_every} rounds" * bool(
            mechanism.restart_every
        )
    yield from (f"without noise: {name}" for name in mechanism.uncovered)
    yield from (f"no epsilon: {flaw}" for flaw in mechanism.flaws)


def differences_in(old: Behaviour, new: Behaviour) -> Iterator[str]:
    """A line for each count that has changed, and for each item that a list has lost or gained."""
    for key in {**new, **old}:
        was, now = old.get(key), new.get(key)
        if isinstance(was or [], list) and isinstance(now or [], list):
            before, after = collections.Counter(was or ()), collections.Counter(now or ())
            yield from (f"{key}: - {item}" for item in (before - after).elements())
            yield from (f"{key}: + {item}" for item in (after - before).elements())
        elif was != now:
            yield f"{key}: was {was or 0}, now {now or 0}"
