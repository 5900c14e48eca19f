"""A schedule by round replaces its optimizer's learning rate, so a config may give that rate only once."""

import copy
from typing import Any

from fedtypes.simulation.experiments.config.toml import Table, config_error, inline


def with_shared_rates(given: Table) -> Table:
    """A copy in which a schedule starts from its optimizer's rate, whichever of the two has it."""
    table = copy.deepcopy(given)
    algorithm = table["algorithm"] if isinstance(table.get("algorithm"), dict) else {}
    for side in ("client", "server"):
        key, optimizer = f"{side}_learning_rate_fn", table.get(f"{side}_optimizer")
        schedule, path = algorithm.get(key, {}), f"algorithm.{key}"
        while _kind(schedule) == "warmup" and isinstance(schedule.get("schedule"), dict):
            schedule, path = schedule["schedule"], f"{path}.schedule"
        name = {"cosine": "learning_rate", "step": "learning_rate", "warmup": "schedule"}.get(_kind(schedule))
        if name is None or not isinstance(optimizer, dict) or not _takes_rate(optimizer):
            continue
        rates = [x for x in (schedule.get(name), optimizer.get("learning_rate")) if x is not None]
        if not rates or isinstance(rates[0], str):
            continue
        if rates[0] != rates[-1]:
            first, second = map(inline, rates)
            message = f"`{path}.{name}` is {first}, and `{side}_optimizer.learning_rate` is {second}"
            raise config_error(message, "leave one out: the schedule starts from the optimizer's rate")
        schedule[name] = optimizer["learning_rate"] = rates[0]
    return table


def _kind(part: Any) -> str:
    return str(part.get("kind")) if isinstance(part, dict) else ""


def _takes_rate(optimizer: Table) -> bool:
    """The user's own optimizer may not, and one with a schedule by step has its rate inside."""
    return ":" not in _kind(optimizer) and _kind(optimizer) != "schedule"
