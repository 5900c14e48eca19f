"""Imports files so that one broken statement hides no other.

Each top-level statement, and each of a class, runs under a guard. If it fails, its error is recorded, the
names that it would have bound are poisoned, and the file goes on. Whatever uses a poisoned name is dropped
without a word.
"""

import ast
import contextlib
import functools
import importlib.abc
import importlib.machinery
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import attrs

from fedtypes.cli.check.sites import MARK, WATCH, Site, find_sites, mark
from fedtypes.cli.sources import Source
from fedtypes.core.errors import Code
from fedtypes.core.language.recovery import POISON, Failure, Origin, Poisoned, Record, current_record
from fedtypes.core.spans import Span, is_library

_GUARD = "_@guard"  # No code of the user's can spell this name, and `import *` does not copy it.
TRACING_WARNINGS = (Code.IMPURE, Code.FORMATTED, Code.BROADCAST)
_SKIPS = ("Skipped", "SkipTest")  # What pytest and unittest raise.


class Skipped(BaseException):
    """A file of tests has asked to be left out, as with `pytest.importorskip`."""


class _Watch:
    """Stands in for a function wherever it is handed on, so that `is` still holds, and notes a call."""

    def __init__(self, function: Callable[..., Any], record: Record) -> None:
        self.was_called = False

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            self.was_called |= current_record() is record
            return function(*args, **kwargs)

        self.function = watched


@attrs.define
class Progress:
    """How far the files have run: their sites, those that were reached, and the files that ended early."""

    record: Record
    sites: dict[Path, list[Site]] = attrs.Factory(dict)
    reached: dict[Path, set[int]] = attrs.Factory(dict)
    skipped: set[Path] = attrs.Factory(set)
    _watches: dict[Any, _Watch] = attrs.Factory(dict)
    _handed_on: set[tuple[Path, int, _Watch]] = attrs.Factory(set)

    def reach(self, file: Path, position: int) -> None:
        if current_record() is self.record:  # What is only traced again is not judged.
            self.reached.setdefault(file, set()).add(position)

    def watch(self, file: Path, position: int, value: Any) -> Any:
        """What a site hands on in place of `value`."""
        if not (inspect.isfunction(value) and is_library(value.__code__.co_filename)):
            self.reach(file, position)
            return value
        if value not in self._watches:
            watch = _Watch(value, self.record)
            self._watches |= {value: watch, watch.function: watch}
        self._handed_on.add((file, position, self._watches[value]))
        return self._watches[value].function

    def sites_that_ran(self, file: Path) -> set[Site]:
        called = (position for home, position, watch in self._handed_on if home == file and watch.was_called)
        return {self.sites[file][position] for position in (*self.reached.get(file, ()), *called)}


def hear_tracing_warnings() -> None:
    warnings.filterwarnings("always", "|".join(rf"warning\[{code.value}\]" for code in TRACING_WARNINGS))


@contextlib.contextmanager
def guard(record: Record, namespace: dict[str, Any], names: Sequence[str], span: Span) -> Iterator[None]:
    before = [namespace.get(name, POISON) for name in names]
    start = len(record.origins)
    try:
        yield
    except (KeyboardInterrupt, Skipped):
        raise
    except BaseException as error:
        if type(error).__name__ in _SKIPS:
            raise Skipped from None
        if not isinstance(error, Poisoned):
            record.failures.append(Failure(error, names[0] if len(names) == 1 else None, span))
        for name, old in zip(names, before):
            if namespace.get(name, old) is old:
                namespace[name] = POISON
        # The parts that a builder had made before it failed are no rounds of their own.
        record.steps.update(each for each, origin in made_since(start, record) if not origin.is_users)
    for _, origin in made_since(start, record) if len(names) == 1 else ():
        origin.owner = origin.owner or (names[0] if origin.namespace is namespace else None)


def made_since(start: int, record: Record) -> list[tuple[Any, Origin]]:
    """The computations after the first `start`, with their origins."""
    return list(record.origins.items())[start:] if len(record.origins) > start else []


class GuardedLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, progress: Progress, name: str, path: str) -> None:
        super().__init__(name, path)
        self._progress, self._file = progress, Path(path).resolve()

    def get_code(self, fullname: str) -> CodeType:
        """The guarded code, which never goes into `__pycache__`."""
        tree = ast.parse(self.get_data(self.path), self.path)
        self._progress.sites[self._file] = sites = find_sites(tree)
        mark(tree, sites)
        tree.body = list(map(_guarded, tree.body))
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        def guard_here(names: Sequence[str], line: int) -> contextlib.AbstractContextManager[None]:
            hear_tracing_warnings()  # Many a file starts by silencing all warnings.
            namespace = sys._getframe(1).f_locals  # The module's, or that of a class in it.
            return guard(self._progress.record, namespace, names, Span(self.path, line))

        reach, watch = (
            functools.partial(f, self._file) for f in (self._progress.reach, self._progress.watch)
        )
        vars(module).update({_GUARD: guard_here, MARK: reach, WATCH: watch})
        super().exec_module(module)


def _guarded(statement: ast.stmt) -> ast.stmt:
    match statement:
        # The first two must stay where they are. After the third, nobody knows which names are missing.
        case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__") | ast.ImportFrom(names=[ast.alias("*")]):
            return statement
        # Not `try` and `with`, which may be there to handle an error, nor loops, which might never end.
        case ast.If():
            statement.body = list(map(_guarded, statement.body))
            statement.orelse = list(map(_guarded, statement.orelse))
        case ast.ClassDef():
            statement.body = list(map(_guarded, statement.body))
    names: Any = tuple(dict.fromkeys(_bound_names(statement)))
    call = ast.Call(ast.Name(_GUARD, ast.Load()), [ast.Constant(names), ast.Constant(statement.lineno)], [])
    guarded = ast.With([ast.withitem(call)], [statement])
    for node in (guarded, *ast.walk(call)):
        ast.copy_location(node, statement)
    return guarded


def _bound_names(statement: ast.stmt) -> Iterator[str]:
    waiting: list[ast.AST] = [statement]
    while waiting:
        match node := waiting.pop():
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()):
                yield name
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0]
            case ast.Lambda() | ast.comprehension():
                pass
            case _:
                waiting.extend(ast.iter_child_nodes(node))


class _Finder(importlib.abc.MetaPathFinder):
    """Guards the files under check, also when one of them imports another."""

    def __init__(self, sources: Sequence[Source], progress: Progress) -> None:
        self._paths = {source.path.resolve() for source in sources if not is_library(str(source.path))}
        self._names = {source.module.rpartition(".")[2] for source in sources}
        self._progress = progress

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname.rpartition(".")[2] not in self._names:
            return None
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec is None or spec.origin is None or Path(spec.origin).resolve() not in self._paths:
            return None
        spec.loader = GuardedLoader(self._progress, fullname, spec.origin)
        return spec


@contextlib.contextmanager
def guarding(sources: Sequence[Source], progress: Progress) -> Iterator[None]:
    sys.meta_path.insert(0, finder := _Finder(sources, progress))
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
