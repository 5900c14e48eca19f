"""What `check` prints, in each format."""

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from fedtypes.cli.check.discovery import Definition
from fedtypes.core.analysis import analyze_traffic
from fedtypes.core.errors import FedtypesError
from fedtypes.core.language.computation import Computation

JSON_VERSION = 1


@attrs.frozen
class Report:
    """The outcome of a check of `count` computations. Notes say what became of the lock file."""

    findings: Sequence[FedtypesError]
    definitions: Sequence[Definition]
    count: int
    notes: Sequence[str]

    @property
    def summary(self) -> str:
        findings = _counted(len(self.findings), "finding") if self.findings else "no findings"
        return "\n".join([*self.notes, f"{_counted(self.count, 'computation')} well typed, {findings}"])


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
    return "\n\n".join([*(shortened(str(finding)) for finding in report.findings), report.summary])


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
    traffic = analyze_traffic(computation) if isinstance(computation, Computation) else None
    counts = ("download", "upload", "per_neighbor", "round_trips")
    return {
        "file": shortened(str(definition.source.path)),
        "name": definition.name,
        "signature": str(computation.type_signature),
        "traffic": traffic and {name: getattr(traffic, name) for name in counts},
    }


def _json(report: Report) -> str:
    document = {
        "version": JSON_VERSION,
        "findings": list(map(_finding_record, report.findings)),
        "computations": list(map(_definition_record, report.definitions)),
        "notes": report.notes,
    }
    return json.dumps(document, indent=2)


def _escaped(text: str, special: str = "") -> str:
    return "".join(f"%{ord(c):02X}" if c in "%\r\n" + special else c for c in text)


def _annotation(finding: FedtypesError) -> str:
    record = _finding_record(finding)
    place = {"file": record["file"], "line": record["line"], "col": record["column"], "title": record["code"]}
    properties = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in place.items() if value)
    lines = [record["message"], *record["details"], *([f"hint: {finding.hint}"] if finding.hint else [])]
    return f"::error {properties}::" + _escaped("\n".join(lines))


def _github(report: Report) -> str:
    return "\n".join([*map(_annotation, report.findings), report.summary])


FORMATS: dict[str, Callable[[Report], str]] = {"text": _text, "json": _json, "github": _github}
