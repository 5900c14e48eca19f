"""The runs that one config stands for, by its `[variants]` and `[sweep]` and by what the caller adds."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedtypes.core.checks import choices
from fedtypes.core.errors import Code, FedtypesError, warn
from fedtypes.simulation.experiments.config.keys import join
from fedtypes.simulation.experiments.config.overrides import Setting, with_settings
from fedtypes.simulation.experiments.config.personal import has_personal_models, with_tests_per_client
from fedtypes.simulation.experiments.config.sections import Config, anchor_paths, resolve_config
from fedtypes.simulation.experiments.config.toml import Table, config_error, inline

_LONGEST_NAME = 100
_MOST_RUNS = 10_000
_TAKEN_NAMES = ("folder", "notes", "rounds", "runs", "seed")  # A table has columns with these.
_EXAMPLE = 'write `[variants.method]`, and below it `FedProx = {algorithm = {kind = "weighted_fed_prox"}}`'


@attrs.frozen
class Variant:
    """A named set of changes: the one at `position` on its axis."""

    axis: str
    name: str
    position: int
    settings: list[Setting]

    def as_record(self) -> Table:
        keys = [key for key, _ in self.settings]
        return {"axis": self.axis, "name": self.name, "position": self.position, "keys": keys}


@attrs.frozen
class Trial:
    """One run of a sweep. `name` is that of its folder, and empty if there is no sweep."""

    name: str
    config: Config
    variants: Sequence[Variant] = ()


def plan_trials(
    table: Table, folder: Path, settings: Sequence[Setting] = (), sweeps: Sequence[Setting] = ()
) -> list[Trial]:
    """Every combination, checked.

    A later change wins: the variants, `[sweep]`, `settings`, `sweeps`. A setting or a sweep of a key that is
    an axis already replaces its values, or chooses among its variants.

    Args:
        folder: What the paths in `table` are relative to. Any others are relative to the current folder.
        sweeps: A list of values for each key.
    """
    table = with_settings(
        table, [each for each in settings if each[0].split(".")[0] in ("sweep", "variants")]
    )
    variants, own = _variants(table.pop("variants", {})), _axes(table.pop("sweep", {}), "sweep")
    # Before any are chosen, so that a run is scored as it is in the whole sweep.
    per_client = _any_has_personal_models(table, variants, [*own.items(), *sweeps])
    fixed, added = [], dict[str, list[Any]]()
    for key, value in settings:
        if not _choose(variants, key, [value]) and key.split(".")[0] not in ("sweep", "variants"):
            fixed.append((key, value))
            if key in own:  # It stays an axis, so that the run has the folder that it has in the whole sweep.
                own[key] = [value]
    for key, values in sweeps:
        if not _choose(variants, key, check_values(key, values)):
            added[key] = values
    axes = own | added
    if (count := math.prod(map(len, [*variants.values(), *axes.values()]))) > _MOST_RUNS:
        raise config_error(f"this sweep has {count:,} runs, and the most is {_MOST_RUNS:,}")
    trials = []
    for chosen in itertools.product(*variants.values()):
        for values in itertools.product(*axes.values()):
            swept = list(zip(axes, values))
            in_file = [each for each in swept if each[0] not in added]
            later = fixed + [each for each in swept if each[0] in added]
            trials.append(_trial(table, folder, chosen, in_file, later, swept, per_client=per_client))
    return _with_distinct_names(trials)


def check_values(key: str, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise config_error(f"a sweep over `{key}` needs a list of values, found {inline(values)}")
    if len(set(map(inline, values))) < len(values):
        raise config_error(f"a sweep over `{key}` must give each value once, found {inline(values)}")
    return values


def _axes(section: Any, path: str) -> dict[str, list[Any]]:
    if not isinstance(section, dict):
        raise config_error(f"`{path}` must be a section, found {inline(section)}", "write `seed = [0, 1, 2]`")
    axes: dict[str, list[Any]] = {}
    for name, value in section.items():
        key = join(path, name)
        if isinstance(value, dict):  # TOML makes tables of a dotted key.
            axes |= _axes(value, key)
        else:
            axes[key.removeprefix("sweep.")] = check_values(key.removeprefix("sweep."), value)
    return axes


def _variants(section: Any) -> dict[str, list[Variant]]:
    def tables(value: Any, path: str) -> Table:
        if not isinstance(value, dict) or not all(isinstance(item, dict) for item in value.values()):
            raise config_error(f"`{path}` must hold only tables, found {inline(value)}", _EXAMPLE)
        return value

    axes = {}
    for axis, named in tables(section, "variants").items():
        if not tables(named, f"variants.{axis}"):
            raise config_error(f"`variants.{axis}` has no variant", _EXAMPLE)
        if axis in _TAKEN_NAMES:
            raise config_error(
                f"`variants.{axis}`: an axis cannot be called {axis!r}", "give it another name"
            )
        for name, changes in named.items():
            known = attrs.fields_dict(Config)
            if unknown := [key for key in changes if key.split(".")[0] not in known]:
                hint = _EXAMPLE if unknown[0] == "kind" else choices(unknown[0], known)
                raise config_error(f"`variants.{axis}.{name}`: a config has no key `{unknown[0]}`", hint)
        axes[axis] = [Variant(axis, name, i, list(_changes(x))) for i, (name, x) in enumerate(named.items())]
    return axes


def _changes(table: Table, path: str = "") -> Iterator[Setting]:
    """A table with a `kind` replaces a part. Any other changes just the keys that it has."""
    for name, value in table.items():
        if isinstance(value, dict) and value and "kind" not in value:
            yield from _changes(value, join(path, name))
        else:
            yield join(path, name), value


def _choose(variants: dict[str, list[Variant]], key: str, values: Sequence[Any]) -> bool:
    """If `key` is an axis and `values` are names on it, leaves just these."""
    by_name = {variant.name: variant for variant in variants.get(key, [])}
    unknown = [name for name in map(str, values) if name not in by_name]
    if by_name and unknown and key not in attrs.fields_dict(Config):
        raise config_error(f"`variants.{key}` has no {unknown[0]!r}", choices(unknown[0], by_name))
    if not unknown:
        variants[key] = [by_name[str(value)] for value in values]
    return not unknown


def _any_has_personal_models(
    table: Table, variants: dict[str, list[Variant]], axes: Sequence[Setting]
) -> bool:
    settings = [each for axis in variants.values() for variant in axis for each in variant.settings]
    settings += [(key, value) for key, values in axes for value in check_values(key, values)]
    return any(map(has_personal_models, [table, *(with_settings({}, [each]) for each in settings)]))


def _trial(
    table: Table,
    folder: Path,
    variants: Sequence[Variant],
    in_file: Sequence[Setting],
    later: Sequence[Setting],
    swept: Sequence[Setting],
    *,
    per_client: bool,
) -> Trial:
    changes = [setting for variant in variants for setting in variant.settings]
    _warn_of_overridden(variants, [*in_file, *later])
    named = [(variant.axis, variant.name) for variant in variants]
    try:
        # A section is never false, so that can stand for leaving it out.
        varied = with_settings(table, changes)
        removed = [key for key, value in changes if value is False and _is_section(key)]
        varied = {key: value for key, value in varied.items() if key not in removed or value is not False}
        given = anchor_paths(with_settings(varied, in_file), folder)
        given = anchor_paths(with_settings(given, later), Path.cwd())
        config = resolve_config(with_tests_per_client(given) if per_client else given)
    except FedtypesError as error:
        if variants:
            error.message += f" (in {', '.join(f'`variants.{axis}.{name}`' for axis, name in named)})"
        raise
    return Trial(_folder_name([*named, *swept]), config, variants)


def _is_section(key: str) -> bool:
    field = attrs.fields_dict(Config).get(key)
    return field is not None and not isinstance(field.default, bool)


def _warn_of_overridden(variants: Sequence[Variant], afterwards: Sequence[Setting]) -> None:
    """A table would show the variant's name beside results that it did not have."""
    for index, variant in enumerate(variants):
        others = [*(each for other in variants[index + 1 :] for each in other.settings), *afterwards]
        for (key, value), (other, new) in itertools.product(variant.settings, others):
            inner = other.removeprefix(f"{key}.").split(".")[0]
            is_in_part = other.startswith(f"{key}.") and isinstance(value, dict) and inner in value
            if (f"{key}.".startswith(f"{other}.") and (key, value) != (other, new)) or is_in_part:
                message = f"`{other}` is set again, over what `variants.{variant.axis}.{variant.name}` says"
                warn(message, Code.UNUSED)


def _folder_name(settings: Sequence[Setting]) -> str:
    """A value never becomes a path. Where characters had to go, a hash keeps the names apart."""
    wanted = ",".join(
        f"{key}={value if isinstance(value, str) else inline(value)}" for key, value in settings
    )
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+|\.$", "_", wanted)[:_LONGEST_NAME]
    return safe if safe == wanted else f"{safe}-{hashlib.sha256(wanted.encode()).hexdigest()[:8]}"


def _with_distinct_names(trials: list[Trial]) -> list[Trial]:
    if len({trial.name for trial in trials}) < len(trials):
        raise config_error("two runs of this sweep would have the same folder", "give each value once")
    return trials
