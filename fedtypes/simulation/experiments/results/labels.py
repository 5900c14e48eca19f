"""Short names for groups of runs, from the settings in which they differ."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedtypes.core.checks import choices
from fedtypes.core.errors import FedtypesValueError
from fedtypes.simulation.experiments.config.toml import inline
from fedtypes.simulation.experiments.results.groups import Group, settings_of

# A group's value of each setting that matters. It lacks those that its kinds of part do not have.
Label = dict[str, Any]
Settings = Mapping[str, Any]
_LONGEST_SECTION = 70
_UNSET = "none"


class Name(str):
    """A value that needs no key beside it, as the name of a variant, an algorithm or a folder."""


def label_groups(groups: Sequence[Group]) -> list[Label]:
    """A label for each group, with the algorithm first. Folders tell apart what settings do not."""
    settings = [_with_kinds(group) for group in groups]
    columns = _variant_columns(groups)
    keys = dict.fromkeys(key for own in settings for key in own)
    for key in sorted(keys, key=lambda key: [_section(key) != "algorithm", _section(key)]):
        values = _values_of(key, settings)
        is_told = _follows_from_variants(key, values, groups) or _repeats_a_rate(key, values, settings)
        if _count(values) > 1 and not is_told:
            short = key.removesuffix(".kind")
            columns[key if short in columns else short] = _shortened(key, values)
    labels = [{key: x[i] for key, x in columns.items() if i in x} for i in range(len(groups))]
    for section in dict.fromkeys(_section(key) for key in columns if "." in key):
        texts = [label_text({k: x for k, x in label.items() if _section(k) == section}) for label in labels]
        if max(map(len, texts)) > _LONGEST_SECTION:  # As for two models with other layers.
            if (folders := _folder_names(groups)) and not any("=" in name for name in folders):
                return [{"folder": name} for name in folders]
            labels = _numbered(labels, section, texts)
    texts = list(map(label_text, labels))
    unclear = [group.is_ambiguous or texts.count(text) > 1 for group, text in zip(groups, texts)]
    places = iter(_places([group for group, is_unclear in zip(groups, unclear) if is_unclear]))
    labels = [x | {"folder": next(places)} if is_unclear else x for x, is_unclear in zip(labels, unclear)]
    return [label or {"algorithm": Name(own["algorithm.kind"])} for label, own in zip(labels, settings)]


def label_text(label: Label) -> str:
    """As it stands in a legend. A section is named once: `partition=dirichlet, alpha=0.1`."""
    words, previous = [], None
    for key, value in label.items():
        short = key.removeprefix(f"{previous}.")
        words.append(value if isinstance(value, Name) else f"{short}={value_text(value)}")
        previous = _section(key)
    return ", ".join(words)


def value_text(value: Any) -> str:
    return value if isinstance(value, str) else inline(value)


def split_labels(groups: Sequence[Group], by: str | None) -> list[tuple[str, Label]]:
    """For each group, its value of the setting, section or axis `by` in words, and the rest of its label."""
    labels = label_groups(groups)
    if by is None:
        return [("", label) for label in labels]
    settings, by = [settings_of(group.runs[0]) for group in groups], str(by)
    chosen = [{k: x for k, x in label.items() if _is_within(k, by) or f"{k}.kind" == by} for label in labels]
    rests = [{k: x for k, x in label.items() if k not in own} for label, own in zip(labels, chosen)]
    if not any(chosen):  # It is the same in all, or the name of a variant stands for it.
        key = next((k for k in (by, f"{by}.kind") if any(k in own for own in settings)), None)
        if key is None:
            known = dict.fromkeys(key for table in (*labels, *settings) for key in table)
            hint = "runs that differ only in seed are averaged" if by == "seed" else choices(by, known)
            raise FedtypesValueError(f"these runs cannot be divided by {by!r}", hint=hint)
        chosen = [{by: own.get(key, _UNSET)} for own in settings]
    return [(label_text(own) or f"{by}={_UNSET}", rest) for own, rest in zip(chosen, rests)]


def _with_kinds(group: Group) -> Settings:
    """A section such as [privacy] gets a kind too, so that one word tells whether it is there."""
    config = group.runs[0].config
    kinds = {f"{name}.kind": "on" for name, value in config.items() if isinstance(value, dict)}
    return kinds | settings_of(group.runs[0])


def _values_of(key: str, settings: Sequence[Settings]) -> dict[int, Any]:
    """By position, for the groups that could have this key: their parts are of a kind that has it."""
    names = key.split(".")
    holders = [".".join([*names[:end], "kind"]) for end in range(1, len(names))]
    kinds = [[own.get(holder) for holder in holders if holder != key] for own in settings]
    having = [kind for kind, own in zip(kinds, settings) if key in own]
    return {i: own.get(key, _UNSET) for i, own in enumerate(settings) if own and kinds[i] in having}


def _count(values: Mapping[int, Any]) -> int:
    listed = list(values.values())
    return sum(value not in listed[:index] for index, value in enumerate(listed))


def _section(key: str) -> str:
    return key.partition(".")[0]


def _is_within(key: str, section: str) -> bool:
    return f"{key}.".startswith(f"{section}.")


def _variant_columns(groups: Sequence[Group]) -> dict[str, dict[int, Any]]:
    columns: dict[str, dict[int, Any]] = {}
    for index, group in enumerate(groups):
        for axis, name in group.runs[0].variants.items():
            columns.setdefault(axis, {})[index] = Name(name)
    return columns


def _follows_from_variants(key: str, values: Mapping[int, Any], groups: Sequence[Group]) -> bool:
    """Whether variants set this key, and their names tell its value."""
    firsts = {index: groups[index].runs[0] for index in values}
    keys = {
        k for run in firsts.values() for variant in run._record.get("variants", []) for k in variant["keys"]
    }
    told = {tuple(run.variants.items()): values[index] for index, run in firsts.items()}
    is_set = any(_is_within(key, k) or _is_within(k, key.removesuffix(".kind")) for k in keys)
    return is_set and all(told[tuple(run.variants.items())] == values[i] for i, run in firsts.items())


def _repeats_a_rate(key: str, values: Mapping[int, Any], settings: Sequence[Settings]) -> bool:
    """Whether it is the first rate of a schedule, which a config shares with the optimizer."""
    found = re.fullmatch(r"algorithm\.(client|server)_learning_rate_fn.*\.(learning_rate|schedule)", key)
    return found is not None and all(
        value == settings[index].get(f"{found[1]}_optimizer.learning_rate") for index, value in values.items()
    )


def _shortened(key: str, values: dict[int, Any]) -> dict[int, Any]:
    if key == "algorithm.kind":
        return {index: Name(value) for index, value in values.items()}
    if all(isinstance(value, str) and os.path.isabs(value) for value in values.values()):
        with contextlib.suppress(ValueError):  # Paths on several drives have nothing in common.
            common = os.path.commonpath(list(values.values()))
            return {index: os.path.relpath(value, common) for index, value in values.items()}
    return values


def _numbered(labels: Sequence[Label], section: str, texts: Sequence[str]) -> list[Label]:
    """With one number, as in `model=#1`, in place of all the settings of a section."""
    numbers = {text: f"#{number}" for number, text in enumerate(dict.fromkeys(texts), 1)}
    is_named = any(isinstance(label.get(section), Name) for label in labels)
    heading = f"{section} settings" if is_named else section
    return [
        {key: x for key, x in label.items() if _section(key) != section or isinstance(x, Name)}
        | {heading: numbers[text]}
        for label, text in zip(labels, texts)
    ]


def _folder_names(groups: Sequence[Group]) -> list[Name]:
    """The name of each group's folder, if each has one of its own."""
    names = [Name(group.folder.name) for group in groups if group.folder is not None]
    return names if len(set(names)) == len(groups) else []


def _places(groups: Sequence[Group]) -> list[Name]:
    """Where each group is, in as few words as tell it from the others."""
    if names := _folder_names(groups):
        return names
    names = [Name(group.runs[0]._name) for group in groups]
    return names if len(set(names)) == len(names) else [Name(f"#{i + 1}") for i in range(len(groups))]
