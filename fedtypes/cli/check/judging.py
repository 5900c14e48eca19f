"""Applies the configuration to what was loaded, and says what was in force."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import attrs

from fedtypes.cli.check.config import Config, Configs, Layer, line_of, matches
from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.check.loading import Loaded
from fedtypes.cli.check.report import InForce
from fedtypes.cli.check.sites import Unchecked
from fedtypes.cli.sources import Source, find_sources
from fedtypes.core.analysis import Rules
from fedtypes.core.containers import suggestion
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError

_UNVERIFIED = "its `federated_aggregate` is unverified: it cannot be shown to be a sum, a mean or an extreme"
_SIMPLIFY = "let each part of the state only add a term, or only take an extreme, and do the rest in `report`"


@attrs.frozen
class Judge:
    """The configuration, and whether the command line asks for a strict check."""

    configs: Configs
    is_strict: bool

    def _rules(self, definition: Definition) -> Rules:
        # A private step is judged within the computations that call it. Anyone may call a public one.
        if definition.is_step and definition.is_private:
            return Rules()
        return Rules.from_table(self._table(definition.source, definition.name))

    def _table(self, source: Source, name: str) -> dict[str, object]:
        return self.configs.of(source.path).table_for(source, name, self.is_strict)

    def violations(self, definitions: Sequence[Definition]) -> Iterator[FedtypesError]:
        for definition in definitions:
            if rules := self._rules(definition):
                label = f"{definition.source.name_from(Path.cwd())}:{definition.name}"
                for error in rules.violations(definition.traced, is_step=definition.is_step):
                    error.details = (*error.details, f"note: in `{label}`")
                    yield error

    def unverified(self, definitions: Sequence[Definition]) -> Iterator[tuple[Unchecked, bool]]:
        """Each aggregation that may break `no-collect`, and whether that fails the check."""
        for each in definitions:
            for flow in self._rules(each).unverified(each.traced):
                entry = Unchecked(each.name, _UNVERIFIED, _SIMPLIFY, flow.span or each.span)
                yield entry, bool(self._table(each.source, each.name).get("strict"))

    def is_strict_for(self, file: str, name: str) -> bool:
        return bool(self._table(Source.of(Path(file).resolve()), name).get("strict"))

    def in_force(self, sources: Sequence[Source]) -> list[InForce]:
        """The rules under each table that some file is checked by."""
        configs = dict.fromkeys(self.configs.of(source.path) for source in sources)
        return [self._in_force(config) for config in configs]

    def _in_force(self, config: Config) -> InForce:
        return InForce(
            str(config.layers[-1].file) if config.layers else None,
            Rules.from_table(config.table),
            self.is_strict or config.table.get("strict", False),
            [pattern for layer in config.layers for pattern in layer.overrides],
        )

    def idle_overrides(
        self, sources: Sequence[Source], loaded: Loaded
    ) -> tuple[list[FedtypesError], list[str]]:
        """A finding for each override that matches nothing, or a note if it may match in another file.

        One that only lifts rules hides nothing by missing, so only a strict check fails on it.
        """
        findings: list[FedtypesError] = []
        notes = []
        is_strict = any(each.is_strict for each in self.in_force(sources))
        for layer in dict.fromkeys(
            each for source in sources for each in self.configs.of(source.path).layers
        ):
            for pattern, override in layer.overrides.items():
                only_lifts = all(value is False for value in override.values())
                labels = _labels(layer, loaded, only_lifts)
                if any(matches(label, pattern) for label in labels):
                    continue
                if (only_lifts and not is_strict) or self._may_match_elsewhere(layer, pattern, sources):
                    notes.append(f"the override `{pattern}` matches nothing in the files that were checked")
                else:
                    message = f"the override `{pattern}` matches no computation"
                    hint = (
                        suggestion(pattern, labels)
                        or 'a pattern is a file and a name, as in "app/rounds.py:*"'
                    )
                    span = line_of(layer.file, pattern)
                    findings.append(FedtypesValueError(message, Code.CONFIG, hint=hint, span=span))
        return findings, notes

    def _may_match_elsewhere(self, layer: Layer, pattern: str, sources: Sequence[Source]) -> bool:
        files, checked = pattern.partition(":")[0], {source.path for source in sources}
        others = (each for each in find_sources(str(layer.folder)) if each.path not in checked)
        return any(
            fnmatchcase(each.name_from(layer.folder), files) and not layer.excludes(each.path)
            for each in others
        )


def _labels(layer: Layer, loaded: Loaded, only_lifts: bool) -> list[str]:
    """What an override can match. A rule that it sets for a private step would have no effect."""
    judged = [each for each in loaded.definitions if only_lifts or not (each.is_step and each.is_private)]
    return [
        *(layer.label(each.source, each.name) for each in judged),
        *(layer.label(Source.of(Path(each.span.file)), each.name) for each in loaded.unchecked),
    ]
