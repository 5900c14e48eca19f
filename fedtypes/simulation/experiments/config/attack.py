"""`[attack]`: a part, with two more keys that say which clients are hostile."""

from collections.abc import Sequence
from typing import Any

from fedtypes.algorithms.attacks.roles import HOSTILE
from fedtypes.core.checks import check_number
from fedtypes.simulation.data.settings import ById, ByShare, fill
from fedtypes.simulation.experiments.config.parts import blaming, resolve
from fedtypes.simulation.experiments.config.toml import Table, config_error, inline

_WHO = ("share", "clients")


def attack_part(section: Table) -> Table:
    """The keys that describe the attack itself."""
    return {name: value for name, value in section.items() if name not in _WHO}


def resolve_attack(section: Any, settings: Table) -> Table:
    """Checks every key, and fills in the defaults. `settings` are those under `[client]`."""
    if not isinstance(section, dict):
        raise config_error(
            f"`attack` must be a section, found {inline(section)}", "write `[attack]` above its keys"
        )
    who = {name: section[name] for name in _WHO if name in section}
    if len(who) + (HOSTILE in settings) != 1:
        hint = f"give one of `attack.share`, `attack.clients` and `client.settings.{HOSTILE}`"
        raise config_error("[attack] must say, in one way, which clients are hostile", hint)
    if "share" in who:
        with blaming("attack"):
            check_number("share", who["share"], "[0, 1]")
    if not isinstance(who.get("clients", []), list):
        raise config_error(f"`attack.clients` must be a list of ids, found {inline(who['clients'])}")
    resolved: Table = resolve(attack_part(section), "attack")
    return resolved | who


def attack_settings(section: Table | None, client_ids: Sequence[str], seed: int) -> Table:
    """What the section adds to the `settings` of a `ClientSelection`."""
    if section is None or section.keys().isdisjoint(_WHO):
        return {}
    share = section.get("share")
    if share is None:
        settings: Table = {HOSTILE: ById(dict.fromkeys(section["clients"], True), default=False)}
    else:
        settings = {HOSTILE: ByShare([True, False], [share, 1 - share])}
    with blaming("attack"):  # A fault is then laid to this section, and not to `[client]`.
        fill(settings, client_ids, seed)
    return settings
