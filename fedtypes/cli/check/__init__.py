"""Imports files, folders or modules, and reports every broken computation or process in them.

Traffic budgets and privacy rules come from [tool.fedtypes] in the pyproject.toml files above each file.
The exit status is 0 if all is well, 1 if there are findings, and 2 for misuse or nothing to check.
"""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from fedtypes.cli.check.config import Configs
from fedtypes.cli.check.judging import Judge
from fedtypes.cli.check.loading import Loaded, load
from fedtypes.cli.check.lock import VERSION, Lock
from fedtypes.cli.check.report import FORMATS, Report, merged, shortened
from fedtypes.cli.check.sites import Unchecked
from fedtypes.cli.sources import Source, find_sources
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError

_MOST_NAMED = 10  # Of the files that are left out.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or a module")
    parser.add_argument("--format", choices=FORMATS, default="text", help="how to print (default: text)")
    parser.add_argument(
        "--lock", type=Path, metavar="FILE", help="compare signatures and flows with this file"
    )
    parser.add_argument("--update", action="store_true", help="write them to the lock file")
    parser.add_argument("--strict", action="store_true", help="fail on warnings, and on what is unchecked")


def run(args: argparse.Namespace) -> int:
    if args.update and args.lock is None:
        raise FedtypesValueError("`--update` needs a file to write", Code.CONFIG, hint="add `--lock FILE`")
    lock = None if args.lock is None else Lock.read(args.lock, may_be_missing=args.update)
    judge = Judge(Configs(), args.strict)
    sources, loaded, notes = _load(args.paths, judge.configs)
    unchecked, failing, warnings = _doubts(loaded, judge)
    idle, remarks = ([], []) if loaded.errors else judge.idle_overrides(sources, loaded)
    findings = [
        *loaded.errors,
        *judge.violations(loaded.definitions),
        *failing,
        *judge.configs.findings,
        *idle,
    ]
    changes = [] if lock is None else lock.changes(loaded.definitions, sources, not loaded.errors)
    if not (loaded.count or loaded.errors or failing or changes):
        hint = "`check` sees what importing defines, and computations whose parameters have types"
        details = [shortened(f"{each.span}: {each.message}") for each in warnings]
        message = f"found nothing to check in {' '.join(args.paths)}"
        raise FedtypesValueError(message, Code.CONFIG, hint=hint, details=details)
    notes += remarks
    if lock is None or not args.update:
        findings += changes
        if lock is not None and lock.version < VERSION:
            notes.append(
                f"{args.lock} is of version 1, and holds signatures only: `--update` adds what is sent"
            )
    elif loaded.errors:
        notes.append(f"{args.lock} stays as it is until the errors are mended")
    else:
        lock.updated(loaded.definitions, sources).write()
        notes += [*(change.message for change in changes), f"wrote {args.lock}"]
    in_force = judge.in_force(sources)
    report = Report(
        merged(findings), merged(warnings), loaded.definitions, unchecked, in_force, loaded.count, notes
    )
    print(FORMATS[args.format](report))
    return 1 if findings else 0


def _load(targets: Sequence[str], configs: Configs) -> tuple[list[Source], Loaded, list[str]]:
    """The files to check, what importing them gives, and a note of those that are left out."""

    def excludes(path: Path) -> bool:
        return configs.of(path).excludes(path)

    left_out: list[Path] = []
    found = {source.path: source for target in targets for source in find_sources(target, left_out)}
    sources = [source for path, source in found.items() if not excludes(path)]
    # Build tools write into folders of their own, so a file right inside `build` is someone's source.
    scripts = [file for path in left_out for file in (sorted(path.glob("*.py")) if path.is_dir() else [path])]
    with contextlib.redirect_stdout(sys.stderr):  # What the files print must not spoil the report.
        loaded = load(
            sources, [file for file in scripts if file not in found and not excludes(file)], excludes
        )
    names = [shortened(str(path)) for path in (*filter(excludes, found), *filter(Path.is_dir, left_out))]
    more = f", and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return sources, loaded, [f"left out: {', '.join(names[:_MOST_NAMED])}{more}"] * bool(names)


def _doubts(loaded: Loaded, judge: Judge) -> tuple[list[Unchecked], list[FedtypesError], list[FedtypesError]]:
    """What is unchecked. Then the doubts that fail the check because it is strict, and those that do not."""
    unchecked = {each: judge.is_strict_for(each.span.file, each.name) for each in loaded.unchecked}
    unchecked.update(judge.unverified(loaded.definitions))
    doubts: dict[FedtypesError, bool] = {
        FedtypesValueError(
            f"`{each.name}` is not checked: {each.reason}", Code.UNCHECKED, hint=each.hint, span=each.span
        ): fails
        for each, fails in unchecked.items()
    }
    doubts |= {each: judge.is_strict_for(each.span.file, "") for each in loaded.warnings if each.span}
    return (
        list(unchecked),
        [each for each in doubts if doubts[each]],
        [each for each in doubts if not doubts[each]],
    )
