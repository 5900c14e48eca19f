"""The lock file: the signatures of a project's public computations, as TOML with one table for each file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from fedtypes.cli.check.config import read_toml
from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.sources import Source
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.files import write_atomically
from fedtypes.core.spans import Span
from fedtypes.core.types import Type, parse_type
from fedtypes.core.types.relations import Difference, differences, listed

VERSION = 1
_HEADER = "# The signatures that `fedtypes check --lock` holds the code to. `--update` writes this file."
_HINT = "if that is meant, accept it with `--update`"


@attrs.frozen
class Lock:
    """Signatures by file, which is named from the folder of the lock, and by name."""

    path: Path
    signatures: Mapping[str, Mapping[str, Type]]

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
        if (version := document.pop("version", None)) != VERSION:
            message = f"{path} is no lock file of version {VERSION}: its version is {version!r}"
            raise FedtypesValueError(message, Code.FORMAT)
        if not all(isinstance(table, dict) for table in document.values()):
            raise FedtypesValueError(f"{path} must have one table for each file", Code.FORMAT)
        try:
            return Lock(
                path, {file: {n: parse_type(t) for n, t in table.items()} for file, table in document.items()}
            )
        except FedtypesError as error:
            raise FedtypesValueError(f"{path} is damaged: {error.message}", Code.FORMAT) from None

    def write(self) -> None:
        lines = [_HEADER, f"version = {VERSION}"]
        for file, table in sorted(self.signatures.items()):
            lines += ["", f"[{_quoted(file)}]"]
            lines += [f"{_quoted(name)} = {_quoted(str(table[name]))}" for name in sorted(table)]
        write_atomically(self.path, "".join(f"{line}\n" for line in lines).encode())

    def updated(self, definitions: Sequence[Definition], sources: Sequence[Source]) -> "Lock":
        """The lock for these definitions. Files that were not checked keep their entries while they exist."""
        checked = {source.name_from(self.path.parent) for source in sources}
        signatures = {
            file: dict(table)
            for file, table in self.signatures.items()
            if file not in checked and (self.path.parent / file).exists()
        }
        for file, each in self._public(definitions):
            signatures.setdefault(file, {})[each.name] = each.computation.type_signature
        return Lock(self.path, signatures)

    def changes(
        self, definitions: Sequence[Definition], sources: Sequence[Source], is_complete: bool
    ) -> list[FedtypesError]:
        """How the definitions differ. Unless they are complete, one that is missing may just be broken."""
        found = []
        for file, each in self._public(definitions):
            old, new = self.signatures.get(file, {}).get(each.name), each.computation.type_signature
            if old is None:
                found.append(
                    _change("compatible", f"`{file}:{each.name}` is new", [f"now: {new}"], each.span)
                )
            elif old != new:
                found.append(_other_signature(f"{file}:{each.name}", old, new, each.span))
        if is_complete:
            current = self.updated(definitions, sources).signatures
            found += [
                _change("breaking", f"`{file}:{name}` is gone", [f"was: {old}"], self._span_of(file, name))
                for file, table in self.signatures.items()
                for name, old in table.items()
                if name not in current.get(file, {})
            ]
        return found

    def _public(self, definitions: Sequence[Definition]) -> Iterator[tuple[str, Definition]]:
        for definition in definitions:
            if not definition.name.startswith("_"):
                yield definition.source.name_from(self.path.parent), definition

    def _span_of(self, file: str, name: str) -> Span:
        """The line of an entry, or the first if someone has laid the file out anew."""
        is_inside = False
        for number, line in enumerate(self.path.read_text(encoding="utf-8").splitlines(), 1):
            is_inside = is_inside or line == f"[{_quoted(file)}]"
            if is_inside and line.startswith(_quoted(name)):
                return Span(str(self.path), number)
        return Span(str(self.path), 1)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _other_signature(label: str, old: Type, new: Type, span: Span) -> FedtypesError:
    """A change is compatible if every call that was well typed still is, and so is the use of its result."""
    breaks = list(differences(old, new))
    shown = [_as_change(each, "was", "now") for each in breaks]
    shown = shown or [_as_change(each, "now", "was") for each in differences(new, old)]
    return _change(
        "breaking" if breaks else "compatible", f"`{label}` has another signature", listed(shown), span
    )


def _as_change(difference: Difference, expected: str, found: str) -> str:
    sides = {expected: difference.expected, found: difference.found}
    if difference.path.startswith("parameter"):  # There it is the other side that expects.
        sides = {found: difference.expected, expected: difference.found}
    return f"{difference.path or 'signature'}: was {sides['was']}, now {sides['now']}"


def _change(kind: str, what: str, details: Sequence[str], span: Span) -> FedtypesError:
    return FedtypesValueError(f"{kind} change: {what}", Code.LOCK, hint=_HINT, details=details, span=span)
