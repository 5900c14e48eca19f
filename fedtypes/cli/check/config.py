"""The tables `[tool.fedtypes]` of the user's `pyproject.toml` files. A nested one adds to those above it."""

import difflib
import functools
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import attrs

from fedtypes.cli.check.report import shortened
from fedtypes.cli.sources import Source
from fedtypes.core.analysis import Rules
from fedtypes.core.analysis.rules import FLOW_RULES
from fedtypes.core.containers import suggestion
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError, error_prefix
from fedtypes.core.files import accessing
from fedtypes.core.spans import Span

Table = Mapping[str, Any]
_FILE = "pyproject.toml"
_OVERRIDABLE = (*Rules.KEYS, "strict")
_NEAR = 0.8  # How alike two names must be for one to count as a misspelling of the other.


@attrs.frozen(eq=False)
class Layer:
    """One file's table. Overrides are keyed by patterns of `file:name`."""

    folder: Path
    rules: Table
    overrides: Mapping[str, Table]
    exclude: Sequence[str]

    @property
    def file(self) -> Path:
        return self.folder / _FILE

    def excludes(self, path: Path) -> bool:
        """Whether a pattern matches the file, or a folder that holds it."""
        own = path.relative_to(self.folder) if path.is_relative_to(self.folder) else path
        places = [place.as_posix() for place in (own, *own.parents)]
        return any(fnmatchcase(place, pattern.rstrip("/")) for place in places for pattern in self.exclude)

    def label(self, source: Source, name: str) -> str:
        return f"{source.name_from(self.folder)}:{name}"


def matches(label: str, pattern: str) -> bool:
    """A pattern for a process also matches its parts, and its brackets may be a key's or a set of letters."""
    spellings = {pattern, pattern.replace("[", "[[]")}
    return any(fnmatchcase(label, each + part) for each in spellings for part in ("", ".*", "[[]*", "#*"))


@attrs.frozen
class Config:
    """The tables that hold for the files of one folder, the outermost first."""

    layers: tuple[Layer, ...]

    def excludes(self, path: Path) -> bool:
        return any(layer.excludes(path) for layer in self.layers)

    @property
    def table(self) -> dict[str, Any]:
        """The settings before any override."""
        return {key: value for layer in self.layers for key, value in layer.rules.items()}

    def table_for(self, source: Source, name: str, is_strict: bool) -> dict[str, Any]:
        """The settings for one name. Only an override can undo `is_strict`."""
        forced = {"strict": True} if is_strict else {}
        table = dict(forced)
        for layer in self.layers:
            table |= {**layer.rules, **(forced if "strict" in layer.rules else {})}
            for pattern, override in layer.overrides.items():
                if matches(layer.label(source, name), pattern):
                    table.update(override)
        return table


class Configs:
    """Reads each file once, and keeps the findings about tables that are nearly ours."""

    def __init__(self) -> None:
        self.findings: list[FedtypesError] = []
        self._layer = functools.cache(self._read)

    def of(self, file: Path) -> Config:
        """The tables above `file`, or else those above the current folder."""
        return Config(self._above(file.parent) or self._above(Path.cwd()))

    def _above(self, folder: Path) -> tuple[Layer, ...]:
        return tuple(filter(None, map(self._layer, (*reversed(folder.parents), folder))))

    def _read(self, folder: Path) -> Layer | None:
        if not (file := folder / _FILE).is_file():
            return None
        document = read_toml(file, Code.CONFIG)
        for keys in _strays(document, ()):
            message = f"`{'.'.join(keys)}` is nearly a setting of fedtypes, and has no effect"
            hint = "the rules stand in a table that is spelt `[tool.fedtypes]`"
            self.findings.append(
                FedtypesValueError(message, Code.CONFIG, hint=hint, span=line_of(file, keys[-1]))
            )
        tools = document.get("tool")
        with error_prefix(f"{shortened(str(file))}: [tool.fedtypes]"):
            return (
                _layer(folder, tools["fedtypes"]) if isinstance(tools, dict) and "fedtypes" in tools else None
            )


def _is_near(name: str, *known: str) -> bool:
    return bool(difflib.get_close_matches(name.lower().replace("_", "-"), known, 1, _NEAR))


def _strays(table: Table, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The tables whose names are nearly ours, and our keys where they are in another table."""
    is_high = not above or (len(above) == 1 and _is_near(above[0], "tool"))
    for key, value in table.items():
        keys = (*above, key)
        if not isinstance(value, dict):
            if key.replace("_", "-") in (Rules.KEYS if is_high else FLOW_RULES):
                yield keys
        elif keys != ("tool", "fedtypes"):
            is_ours = is_high and _is_near(re.sub(r"^tools?\W", "", key), "fedtypes")
            yield from [keys] if is_ours else _strays(value, keys)


def line_of(file: Path, text: str) -> Span:
    """The first line that has `text` as a whole key, or else the first of all."""
    lines = file.read_text(encoding="utf-8-sig").splitlines()
    pattern = re.compile(rf"""^[^#]*(?<![\w-]){re.escape(text)}["']?\s*[]=.]""")
    return Span(str(file), next((number for number, line in enumerate(lines, 1) if pattern.match(line)), 1))


def read_toml(file: Path, code: Code) -> dict[str, Any]:
    with accessing(file, "read"):
        content = file.read_bytes()
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FedtypesValueError(f"{file} is not valid TOML: {error}", code) from None


def _layer(folder: Path, table: Any) -> Layer:
    _check_table(table, (*_OVERRIDABLE, "exclude", "overrides"))
    overrides, exclude = table.get("overrides", {}), table.get("exclude", [])
    if not isinstance(exclude, list) or not all(isinstance(pattern, str) for pattern in exclude):
        raise FedtypesValueError(f"`exclude` must be a list of patterns, found {exclude!r}", Code.CONFIG)
    if not isinstance(overrides, dict):
        raise FedtypesValueError("`overrides` must have a table for each pattern", Code.CONFIG)
    for override in overrides.values():
        _check_table(override, _OVERRIDABLE)
    return Layer(folder, {key: table[key] for key in _OVERRIDABLE if key in table}, overrides, exclude)


def _check_table(table: Any, keys: Sequence[str]) -> None:
    """A misspelt rule must never pass for one that holds."""
    if not isinstance(table, dict):
        raise FedtypesValueError(f"expected a table of rules, found {table!r}", Code.CONFIG)
    for key in table:
        if key not in keys:
            hint = suggestion(key, keys) or f"the keys are {', '.join(keys)}"
            raise FedtypesValueError(f"there is no key `{key}`", Code.CONFIG, hint=hint)
    if not isinstance(table.get("strict", False), bool):
        raise FedtypesValueError(f"`strict` must be true or false, found {table['strict']!r}", Code.CONFIG)
    Rules.from_table(table)
