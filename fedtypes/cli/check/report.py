"""What `check` prints, in each format."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.check.sites import Unchecked
from fedtypes.core.analysis import Rules, analyze_traffic
from fedtypes.core.errors import FedtypesError
from fedtypes.core.language.computation import Computation

JSON_VERSION = 1


@attrs.frozen
class InForce:
    """What holds for the files under one `pyproject.toml`, or under none, and the patterns that differ."""

    file: str | None
    rules: Rules
    is_strict: bool
    overrides: Sequence[str]

    def __str__(self) -> str:
        if self.file is None:
            return "no rules in force: no pyproject.toml has a [tool.fedtypes]" + "; strict" * self.is_strict
        rules = f"rules in force: {self.rules}" if self.rules else "no rules in force"
        overridden = f"; overridden for {', '.join(self.overrides)}" * bool(self.overrides)
        return f"{shortened(self.file)}: {rules}{'; strict' * self.is_strict}{overridden}"


@attrs.frozen
class Report:
    """The outcome of a check of `count` computations. Only its findings fail the check."""

    findings: Sequence[FedtypesError]
    warnings: Sequence[FedtypesError]
    definitions: Sequence[Definition]
    unchecked: Sequence[Unchecked]
    in_force: Sequence[InForce]
    count: int
    notes: Sequence[str]

    @property
    def summary(self) -> str:
        counts = [f"{_counted(self.count, 'computation')} well typed"]
        counts += [f"{len(self.unchecked)} unchecked"] * bool(self.unchecked)
        counts += [_counted(len(self.findings), "finding") if self.findings else "no findings"]
        return "\n".join([*map(str, self.in_force), *self.notes, ", ".join(counts)])


def traffic_counts(computation: Computation) -> dict[str, int | None]:
    traffic = analyze_traffic(computation)
    counts = {name: getattr(traffic, name) for name in ("download", "upload", "per_neighbor", "round_trips")}
    return counts | ({} if traffic.download_once == 0 else {"download_once": traffic.download_once})


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def merged(findings: Iterable[FedtypesError]) -> list[FedtypesError]:
    """One finding for each fault, however many definitions or names lead to it."""
    faults: dict[Any, FedtypesError] = {}
    for finding in findings:
        facts = tuple(line for line in finding.details if not line.startswith("note:"))
        first = faults.setdefault((finding.code, finding.span, finding.message, facts), finding)
        first.details = (*first.details, *(line for line in finding.details if line not in first.details))
    return list(faults.values())


def shortened(text: str) -> str:
    """`text` with the paths in it starting from the current folder."""
    return re.sub(rf"(?<![\w.]){re.escape(os.getcwd() + os.sep)}", "", text)


def _text(report: Report) -> str:
    warnings = ("warning" + str(each).removeprefix("error") for each in report.warnings)
    return "\n\n".join([*map(shortened, [*map(str, report.findings), *warnings]), report.summary])


def _finding_record(finding: FedtypesError) -> dict[str, Any]:
    span = finding.span
    columns = span and span.columns
    return {
        "code": finding.code.value,
        "file": span and shortened(span.file),
        "line": span and span.line,
        "column": columns[0] + 1 if columns else None,
        "message": shortened(finding.message),
        "details": list(map(shortened, finding.details)),
        "hint": finding.hint,
    }


def _definition_record(definition: Definition) -> dict[str, Any]:
    computation = definition.computation
    return {
        "file": shortened(str(definition.source.path)),
        "name": definition.name,
        "signature": str(computation.type_signature),
        "traffic": traffic_counts(computation) if isinstance(computation, Computation) else None,
    }


def _unchecked_record(entry: Unchecked) -> dict[str, Any]:
    place = {"file": shortened(entry.span.file), "line": entry.span.line}
    return {**place, "name": entry.name, "reason": entry.reason, "hint": entry.hint}


def _rules_record(each: InForce) -> dict[str, Any]:
    rules = {**dict.fromkeys(each.rules.flow_rules, True), **each.rules.budgets}
    file = each.file and shortened(each.file)
    return {"file": file, "rules": rules, "strict": each.is_strict, "overrides": each.overrides}


def _json(report: Report) -> str:
    document = {
        "version": JSON_VERSION,
        "findings": list(map(_finding_record, report.findings)),
        "computations": list(map(_definition_record, report.definitions)),
        "notes": report.notes,
        "warnings": list(map(_finding_record, report.warnings)),
        "unchecked": list(map(_unchecked_record, report.unchecked)),
        "rules": list(map(_rules_record, report.in_force)),
    }
    return json.dumps(document, indent=2)


def _escaped(text: str, special: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in "%\r\n" + special else c for c in text)


def _annotation(level: str, finding: FedtypesError) -> str:
    record = _finding_record(finding)
    place = {"file": record["file"], "line": record["line"], "col": record["column"], "title": record["code"]}
    properties = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in place.items() if value)
    lines = [record["message"], *record["details"], *([f"hint: {finding.hint}"] if finding.hint else [])]
    return f"::{level} {properties}::" + _escaped("\n".join(lines))


def _github(report: Report) -> str:
    errors = (_annotation("error", each) for each in report.findings)
    return "\n".join([*errors, *(_annotation("warning", each) for each in report.warnings), report.summary])


FORMATS: dict[str, Callable[[Report], str]] = {"text": _text, "json": _json, "github": _github}
