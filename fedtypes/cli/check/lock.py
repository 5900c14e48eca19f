"""The lock file: the signature and the behaviour of each public computation of a project, as TOML."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedtypes.cli.check.behaviour import Behaviour, behaviour_of, differences_in
from fedtypes.cli.check.config import read_toml
from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.sources import TOOL_FILES, TOOL_FOLDERS, Source
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.files import write_atomically
from fedtypes.core.spans import Span
from fedtypes.core.types import Type, parse_type
from fedtypes.core.types.relations import Difference, abridged, differences, listed

VERSION = 2
_HEADER = "# What `fedtypes check --lock` holds the code to. `--update` writes this file."
_HINT = "if that is meant, accept it with `--update`"


@attrs.frozen
class Entry:
    """What is locked of one computation. Version 1 has no behaviour."""

    signature: Type
    behaviour: Behaviour = attrs.Factory(dict)


@attrs.frozen
class Lock:
    """Entries by file, which is named from the folder of the lock, and by name."""

    path: Path
    entries: Mapping[str, Mapping[str, Entry]]
    version: int = VERSION

    @staticmethod
    def read(path: Path, *, may_be_missing: bool) -> "Lock":
        path = path.resolve()
        if not path.exists():
            if may_be_missing:
                return Lock(path, {})
            raise FedtypesValueError(
                f"there is no lock file {path}", Code.STORAGE, hint="write it with `--update`"
            )
        document = read_toml(path, Code.FORMAT)
        if (version := document.pop("version", None)) not in (1, VERSION):
            message = f"{path} is no lock file of version 1 or {VERSION}: its version is {version!r}"
            raise FedtypesValueError(message, Code.FORMAT)
        if not all(isinstance(table, dict) for table in document.values()):
            raise FedtypesValueError(f"{path} must have one table for each file", Code.FORMAT)
        try:
            entries = {
                file: {n: _entry(x, version) for n, x in table.items()} for file, table in document.items()
            }
        except FedtypesError as error:
            raise FedtypesValueError(f"{path} is damaged: {error.message}", Code.FORMAT) from None
        return Lock(path, entries, version)

    def write(self) -> None:
        lines = [_HEADER, f"version = {VERSION}"]
        for file, table in sorted(self.entries.items()):
            for name, entry in sorted(table.items()):
                fields = {"signature": entry.signature.formatted_representation(), **entry.behaviour}
                lines += ["", _heading(file, name), *(f"{key} = {_toml(x)}" for key, x in fields.items())]
        write_atomically(self.path, "".join(f"{line}\n" for line in lines).encode())

    def updated(self, definitions: Sequence[Definition], sources: Sequence[Source]) -> "Lock":
        """The lock for these definitions. Files that were not checked keep their entries while they exist."""
        checked = {source.name_from(self.path.parent) for source in sources}
        entries = {
            file: dict(table)
            for file, table in self.entries.items()
            if file not in checked and (self.path.parent / file).exists()
        }
        for file, each in self._public(definitions, sources):
            entries.setdefault(file, {})[each.name] = Entry(
                each.computation.type_signature, behaviour_of(each)
            )
        return Lock(self.path, entries)

    def changes(
        self, definitions: Sequence[Definition], sources: Sequence[Source], is_complete: bool
    ) -> list[FedtypesError]:
        """How the definitions differ. Unless they are complete, one that is missing may just be broken."""
        current, found = self.updated(definitions, sources).entries, []
        for file, each in self._public(definitions, sources):
            old, new = self.entries.get(file, {}).get(each.name), current[file][each.name]
            if self.version == 1:
                if old is None and not _is_in_version_1(file, each):
                    continue
                new = Entry(new.signature)
            if change := _change_of(f"{file}:{each.name}", old, new, each.span):
                found.append(change)
        if is_complete:
            found += [
                _change("breaking", f"`{file}:{name}` is gone", _shown("was", old), self._span_of(file, name))
                for file, table in self.entries.items()
                for name, old in table.items()
                if name not in current.get(file, {})
            ]
        return found

    def _public(
        self, definitions: Sequence[Definition], sources: Sequence[Source]
    ) -> Iterator[tuple[str, Definition]]:
        checked = set(sources)
        for definition in definitions:
            if definition.source in checked and not definition.is_private:
                yield definition.source.name_from(self.path.parent), definition

    def _span_of(self, file: str, name: str) -> Span:
        """The line of an entry, or the first if someone has laid the file out anew."""
        is_inside = False
        for number, line in enumerate(self.path.read_text(encoding="utf-8").splitlines(), 1):
            is_inside = is_inside or line == f"[{_quoted(file)}]"
            if line == _heading(file, name) or (is_inside and line.startswith(_quoted(name))):
                return Span(str(self.path), number)
        return Span(str(self.path), 1)


def _is_in_version_1(file: str, definition: Definition) -> bool:
    """That version has only what a name leads to, and nothing from files that are named like a tool's."""
    return definition.is_named and (TOOL_FILES | TOOL_FOLDERS).isdisjoint(file.split("/"))


def _entry(stored: Any, version: int) -> Entry:
    if version == 1:
        return Entry(parse_type(stored))
    if not isinstance(stored, dict) or "signature" not in stored:
        raise FedtypesValueError(f"expected a table with a signature, found {stored!r}")
    behaviour = {key: value for key, value in stored.items() if key != "signature"}
    for key, value in behaviour.items():
        items = value if isinstance(value, list) else [value]
        is_list = key in ("flows", "mechanism")
        if isinstance(value, list) != is_list or not all(isinstance(item, str | int) for item in items):
            raise FedtypesValueError(f"`{key}` cannot be {value!r}")
    return Entry(parse_type(stored["signature"]), behaviour)


def _heading(file: str, name: str) -> str:
    return f"[{_quoted(file)}.{_quoted(name)}]"


def _toml(value: Any) -> str:
    """Each field of a long type and each item of a list has a line, so that a difference is small."""
    if isinstance(value, list):
        return "\n".join(["[", *(f"  {_toml(item)}," for item in value), "]"])
    if isinstance(value, str) and "\n" in value and "'''" not in value:
        return f"'''\n{value}'''"
    return _quoted(value)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _shown(when: str, entry: Entry) -> list[str]:
    return [
        f"{when}: {abridged(entry.signature)}",
        *(f"flows: {flow}" for flow in entry.behaviour.get("flows", ())),
    ]


def _change_of(label: str, old: Entry | None, new: Entry, span: Span) -> FedtypesError | None:
    """A signature is compatible if each call that was well typed still is, and the use of its result."""
    if old is None:
        return _change("compatible", f"`{label}` is new", _shown("now", new), span)
    behaviour = list(differences_in(old.behaviour, new.behaviour))
    if old.signature == new.signature:
        return _change("behaviour", f"`{label}` does something else", behaviour, span) if behaviour else None
    breaks = list(differences(old.signature, new.signature))
    shown = [_as_change(each, "was", "now") for each in breaks]
    shown = shown or [_as_change(each, "now", "was") for each in differences(new.signature, old.signature)]
    kind = "breaking" if breaks else "behaviour" if behaviour else "compatible"
    return _change(kind, f"`{label}` has another signature", [*listed(shown), *behaviour], span)


def _as_change(difference: Difference, expected: str, found: str) -> str:
    sides = {expected: difference.expected, found: difference.found}
    if difference.path.startswith("parameter"):  # There it is the other side that expects.
        sides = {found: difference.expected, expected: difference.found}
    return f"{difference.path or 'signature'}: was {abridged(sides['was'])}, now {abridged(sides['now'])}"


def _change(kind: str, what: str, details: Sequence[str], span: Span) -> FedtypesError:
    return FedtypesValueError(f"{kind} change: {what}", Code.LOCK, hint=_HINT, details=details, span=span)
