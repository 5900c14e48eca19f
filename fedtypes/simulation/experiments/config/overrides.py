"""`--set` and `--sweep`."""

import copy
import re
import tomllib
from collections.abc import Sequence
from typing import Any

from fedtypes.simulation.experiments.config.toml import Table, config_error, inline

Setting = tuple[str, Any]


def parse_set(text: str) -> Setting:
    """`key=value`, where a value that is not TOML is text."""
    key, value = _split("--set", text, "rounds=40")
    return key, _parse_value(value)


def parse_sweeps(texts: Sequence[str]) -> list[Setting]:
    """The list of values of each `key=a,b`."""
    axes: dict[str, list[Any]] = {}
    for text in texts:
        key, listed = _split("--sweep", text, "seed=0,1,2")
        parsed = _parse_value(f"[{listed}]")
        values = parsed if isinstance(parsed, list) else [_parse_value(x.strip()) for x in listed.split(",")]
        if key in axes or len(set(map(inline, values))) < len(values) or "" in values:
            raise config_error(
                f"--sweep {text}: each key and each value must be given once, and none be empty"
            )
        axes[key] = values
    return list(axes.items())


def with_settings(config: Table, settings: Sequence[Setting]) -> Table:
    """A copy of `config` with each setting made. A number in a key is a position in a list."""
    changed = copy.deepcopy(config)
    for key, value in settings:
        *parents, last = key.split(".")
        holder: Any = changed
        for name in parents:
            slot = _slot(holder, name, key)
            if isinstance(holder, dict):
                holder.setdefault(slot, {})
            if isinstance(holder[slot], str):  # The short form of a part.
                holder[slot] = {"kind": holder[slot]}
            holder = holder[slot]
        holder[_slot(holder, last, key)] = copy.deepcopy(value)
    return changed


def _slot(holder: Any, name: str, key: str) -> Any:
    if isinstance(holder, dict):
        return name
    if not isinstance(holder, list):
        raise config_error(f"cannot set `{key}`: {inline(holder)} has no parts")
    if not name.isdecimal() or int(name) >= len(holder):
        raise config_error(f"cannot set `{key}`: {name!r} is no position in a list of {len(holder)}")
    return int(name)


def _split(flag: str, text: str, example: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in text.partition("="))
    if not key or not value:
        raise config_error(f"{flag} needs a key and a value, found {text!r}", f"write `{flag} {example}`")
    return key, value


def _parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # TOML wants a digit on both sides of the point, and people type .1 or 1.
        return float(text) if re.fullmatch(r"[-+]?(\d+\.|\.\d+)([eE][-+]?\d+)?", text) else text
