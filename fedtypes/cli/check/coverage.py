"""Decides what the rules apply to. It is what was traced: names serve only to call it something."""

import collections
from collections.abc import Callable, Sequence

import attrs

from fedtypes.cli.check.discovery import Definition, definitions_in
from fedtypes.cli.sources import Source
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.recovery import Origin, Record


def covering(
    record: Record, named: Sequence[Definition], home: Callable[[Origin], Source | None]
) -> list[Definition]:
    """The named definitions, and one for each other federated computation that is no mere step.

    `home` gives the file whose import made a computation, or None if that file is excluded.
    """
    steps = record.steps - record.run
    known = {each.traced for each in named}
    taken = collections.Counter((each.source, each.name) for each in named)
    found = list(named)
    names: dict[Source, list[Definition]] = {}
    for computation, origin in record.origins.items():
        if computation in known or computation in steps or not _stands_alone(computation):
            continue
        if (source := home(origin)) is not None:
            if source not in names:  # A module that is imported, and not under check, has names too.
                names[source] = list(definitions_in(source, origin.namespace or {}))
            there = [each.name for each in names[source] if each.traced is computation]
            for name in there or [_made_up_name(computation, origin)]:
                taken[source, name] += 1
                serial = f"#{taken[source, name]}" * (taken[source, name] > 1)
                found.append(Definition(source, name + serial, computation, is_named=False))
    mechanisms = {
        vars(each).get("next"): own for each in record.processes if (own := vars(each).get("mechanism"))
    }
    return [
        attrs.evolve(each, is_step=each.traced in steps, mechanism=mechanisms.get(each.traced))
        for each in found
    ]


def _stands_alone(computation: Computation) -> bool:
    return computation._graph.placed_var is not None and not computation._captured


def _made_up_name(computation: Computation, origin: Origin) -> str:
    """That of the statement that made it, and that of its function, as in `trainer.run_round`."""
    return ".".join(dict.fromkeys(filter(None, (origin.owner, computation.__name__))))
