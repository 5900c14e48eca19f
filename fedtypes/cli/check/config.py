"""The table `[tool.fedtypes]` of the user's `pyproject.toml`."""

import tomllib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import attrs

from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.check.report import shortened
from fedtypes.core.analysis import Rules
from fedtypes.core.containers import suggestion
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.files import accessing

Table = Mapping[str, Any]


@attrs.frozen
class Config:
    """The rules for the files under `folder`. Overrides are keyed by patterns of `file:name`."""

    folder: Path
    rules: Table = attrs.Factory(dict)
    overrides: Mapping[str, Table] = attrs.Factory(dict)
    exclude: Sequence[str] = ()

    def excludes(self, path: Path) -> bool:
        """Whether a pattern matches the file, or a folder that holds it."""
        own = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path
        places = [place.as_posix() for place in (own, *own.parents)]
        return any(fnmatchcase(place, pattern.rstrip("/")) for place in places for pattern in self.exclude)

    def rules_for(self, definition: Definition) -> Rules:
        table, label = dict(self.rules), f"{definition.source.name_from(self.folder)}:{definition.name}"
        for pattern, override in self.overrides.items():
            if pattern == label or fnmatchcase(label, pattern):
                table.update(override)
        return _rules(table)


def find_config(folder: Path) -> Config:
    """The nearest table above `folder`, or else above the current folder."""
    for place in (folder, *folder.parents, Path.cwd(), *Path.cwd().parents):
        if (file := place / "pyproject.toml").is_file():
            tools = read_toml(file, Code.CONFIG).get("tool")
            if isinstance(tools, dict) and "fedtypes" in tools:
                try:
                    return _config(place, tools["fedtypes"])
                except FedtypesError as error:
                    error.message = f"{shortened(str(file))}: [tool.fedtypes]: {error.message}"
                    raise
    return Config(folder)


def read_toml(file: Path, code: Code) -> dict[str, Any]:
    with accessing(file, "read"):
        content = file.read_bytes()
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FedtypesValueError(f"{file} is not valid TOML: {error}", code) from None


def _config(folder: Path, table: Any) -> Config:
    _check_table(table, (*Rules.KEYS, "exclude", "overrides"))
    overrides, exclude = table.get("overrides", {}), table.get("exclude", [])
    if not isinstance(exclude, list) or not all(isinstance(pattern, str) for pattern in exclude):
        raise FedtypesValueError(f"`exclude` must be a list of patterns, found {exclude!r}", Code.CONFIG)
    if not isinstance(overrides, dict):
        raise FedtypesValueError("`overrides` must have a table for each pattern", Code.CONFIG)
    for override in overrides.values():
        _check_table(override, Rules.KEYS)
    return Config(folder, table, overrides, exclude)


def _check_table(table: Any, keys: Sequence[str]) -> None:
    """A misspelt rule must never pass for one that holds."""
    if not isinstance(table, dict):
        raise FedtypesValueError(f"expected a table of rules, found {table!r}", Code.CONFIG)
    for key in table:
        if key not in keys:
            hint = suggestion(key, keys) or f"the keys are {', '.join(keys)}"
            raise FedtypesValueError(f"there is no key `{key}`", Code.CONFIG, hint=hint)
    _rules(table)


def _rules(table: Table) -> Rules:
    """`false` lifts a budget, as it does a rule."""
    return Rules.from_table({key: value for key, value in table.items() if value is not False})
