"""Imports the files under check, and gathers what that made, what failed, and what it never reached."""

import ast
import contextlib
import functools
import linecache
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from fedtypes.cli.check.coverage import covering
from fedtypes.cli.check.discovery import Definition, definitions_in
from fedtypes.cli.check.guards import (
    TRACING_WARNINGS,
    GuardedLoader,
    Progress,
    Skipped,
    guard,
    guarding,
    hear_tracing_warnings,
    made_since,
)
from fedtypes.cli.check.retracing import impurities
from fedtypes.cli.check.sites import Site, Unchecked, as_unchecked, find_sites
from fedtypes.cli.sources import Source, import_source
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError, FedtypesWarning
from fedtypes.core.language.computation import POLYMORPHIC_HINT
from fedtypes.core.language.executor import GraphExecutor
from fedtypes.core.language.recovery import Failure, Origin, recording
from fedtypes.core.modules import importable
from fedtypes.core.spans import Span, is_installed, raising_span


@attrs.frozen
class Loaded:
    """What importing gave. `count` includes the steps that the user wrote."""

    definitions: Sequence[Definition]
    errors: Sequence[FedtypesError]
    warnings: Sequence[FedtypesError]
    unchecked: Sequence[Unchecked]
    count: int


def load(sources: Sequence[Source], scripts: Sequence[Path], excludes: Callable[[Path], bool]) -> Loaded:
    """Imports the `sources`, and only reads the `scripts`."""
    named: list[Definition] = []
    impure: list[FedtypesError] = []
    importers: dict[Origin, Source] = {}
    linecache.checkcache()
    # A file that calls a computation gets the plain evaluator, so that nothing is compiled.
    with (
        recording() as record,
        guarding(sources, progress := Progress(record)),
        GraphExecutor(),
        _catching_warnings() as doubts,
    ):
        roots = list(dict.fromkeys(source.root for source in sources))
        for root in roots:
            with importable(root, roots):
                start = len(importers)
                for source in (source for source in sources if source.root == root):
                    named += _definitions(source, progress)
                    importers |= {each: source for _, each in made_since(len(importers), record)}
                impure += impurities(dict(made_since(start, record)))
    by_path = {source.path.resolve(): source for source in sources}

    def home(origin: Origin) -> Source | None:
        path = origin.namespace and Path(origin.namespace["__file__"]).resolve()
        if not path:
            return importers.get(origin)
        return by_path.get(path) or (None if excludes(path) else Source.of(path))

    definitions = covering(record, named, home)
    frozen = [each for each in doubts if each.code is Code.IMPURE]
    told = {each.span.file for each in frozen if each.span}
    errors = [
        *map(_finding, record.failures),
        *frozen,
        *(e for e in impure if e.span and e.span.file not in told),
    ]
    unchecked = [] if record.failures else list(_unchecked([*by_path, *scripts], progress))
    count = len(
        {getattr(each, "_generic", each) for each in record.computations} | {d.traced for d in definitions}
    )
    return Loaded(definitions, errors, [each for each in doubts if each not in frozen], unchecked, count)


def _definitions(source: Source, progress: Progress) -> list[Definition]:
    try:
        with guard(progress.record, {}, (), Span(str(source.path), 1)):
            module = import_source(source, functools.partial(GuardedLoader, progress))
            return list(definitions_in(source, vars(module)))
    except Skipped:
        progress.skipped.add(source.path.resolve())
    return []


@contextlib.contextmanager
def _catching_warnings() -> Iterator[list[FedtypesError]]:
    """Collects the warnings of tracing, and shows the others as ever."""
    caught: list[FedtypesError] = []
    with warnings.catch_warnings():
        hear_tracing_warnings()
        show = warnings.showwarning

        def collect(warning: Any, category: Any, file: str, line: int, *more: Any) -> None:
            if isinstance(warning, FedtypesWarning) and warning.code in TRACING_WARNINGS:
                caught.append(
                    FedtypesError(warning.message, warning.code, hint=warning.hint, span=Span(file, line))
                )
            else:
                show(warning, category, file, line, *more)

        warnings.showwarning = collect  # type: ignore[assignment]
        yield caught


def _unchecked(files: Sequence[Path], progress: Progress) -> Iterator[Unchecked]:
    untraced = [(each.__name__, span) for each, span in progress.record.polymorphic.items() if span]
    for file in files:
        polymorphic = {span.line: name for name, span in untraced if Path(span.file).resolve() == file}
        hint = f"{POLYMORPHIC_HINT}, or call it from a computation that has types"
        for line, name in polymorphic.items():
            yield Unchecked(
                name, "it is polymorphic, and importing never calls it", hint, Span(str(file), line)
            )
        sites, problem = progress.sites.get(file), None
        if sites is None:
            sites, problem = (
                _sites_in(file),
                ("its file is not imported", "define it in a module that is checked"),
            )
        if file in progress.skipped:
            problem = "its file skips itself", "install what the file needs"
        reached = progress.sites_that_ran(file)
        rest = [site for site in sites if not _is_in(site, polymorphic)]
        yield from as_unchecked(str(file), rest, reached.__contains__, problem)


def _is_in(site: Site, lines: Container[int]) -> bool:
    """Whether it is on one of these lines, or in a function whose definition starts on one."""
    starts = (min(each.lineno for each in (f, *f.decorator_list)) for f in site.functions)
    return any(line in lines for line in (site.node.lineno, *starts))


def _sites_in(file: Path) -> list[Site]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Then it cannot run either.
        return find_sites(ast.parse(file.read_bytes()))
    return []


def _finding(failure: Failure) -> FedtypesError:
    error = failure.error
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        error = FedtypesValueError(
            f"SyntaxError: {error.msg}", Code.IMPORT, span=Span(error.filename, error.lineno)
        )
    elif not isinstance(error, FedtypesError):
        is_exit = isinstance(error, SystemExit)
        hint = 'put what only a script should do under `if __name__ == "__main__":`' if is_exit else None
        span = raising_span(error)
        if span is None or is_installed(span.file):
            span = failure.span
        error = FedtypesValueError(f"{type(error).__name__}: {error}", Code.IMPORT, hint=hint, span=span)
    if failure.name:
        error.details = (*error.details, f"note: in the definition of `{failure.name}` at {failure.span}")
    return error
