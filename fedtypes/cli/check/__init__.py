"""Imports files, folders or modules, and reports every broken computation or process in them.

Traffic budgets and privacy rules come from [tool.fedtypes] in the nearest pyproject.toml.
The exit status is 0 if all is well, 1 if there are findings, and 2 for misuse or nothing to check.
"""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fedtypes.cli.check.config import Config, find_config
from fedtypes.cli.check.discovery import Definition
from fedtypes.cli.check.loading import load
from fedtypes.cli.check.lock import Lock
from fedtypes.cli.check.report import FORMATS, Report, merged
from fedtypes.cli.sources import Source, find_sources
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.language.computation import Computation


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or a module")
    parser.add_argument("--format", choices=FORMATS, default="text", help="how to print (default: text)")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="compare the signatures with this file")
    parser.add_argument("--update", action="store_true", help="write the signatures to the lock file")


def run(args: argparse.Namespace) -> int:
    if args.update and args.lock is None:
        raise FedtypesValueError("`--update` needs a file to write", Code.CONFIG, hint="add `--lock FILE`")
    lock = None if args.lock is None else Lock.read(args.lock, may_be_missing=args.update)
    configs = _configured_sources(args.paths)
    with contextlib.redirect_stdout(sys.stderr):  # What the files print must not spoil the report.
        loaded = load(list(configs))
    findings = [*loaded.errors, *_violations(loaded.definitions, configs)]
    changes = [] if lock is None else lock.changes(loaded.definitions, list(configs), not loaded.errors)
    if not (loaded.count or findings or changes):
        hint = "`check` sees what importing defines, and computations whose parameters have types"
        raise FedtypesValueError(f"found nothing to check in {' '.join(args.paths)}", Code.CONFIG, hint=hint)
    notes = []
    if lock is None or not args.update:
        findings += changes
    elif loaded.errors:
        notes = [f"{args.lock} stays as it is until the errors are mended"]
    else:
        lock.updated(loaded.definitions, list(configs)).write()
        notes = [*(change.message for change in changes), f"wrote {args.lock}"]
    print(FORMATS[args.format](Report(merged(findings), loaded.definitions, loaded.count, notes)))
    return 1 if findings else 0


def _configured_sources(targets: Sequence[str]) -> dict[Source, Config]:
    sources = {source.path: source for target in targets for source in find_sources(target)}
    configs = {folder: find_config(folder) for folder in {path.parent for path in sources}}
    configured = {source: configs[path.parent] for path, source in sources.items()}
    return {source: config for source, config in configured.items() if not config.excludes(source.path)}


def _violations(
    definitions: Sequence[Definition], configs: Mapping[Source, Config]
) -> Iterator[FedtypesError]:
    for definition in definitions:
        rules = configs[definition.source].rules_for(definition)
        # What takes a function has no traffic of its own: the computations that call it do.
        if (rules.budgets or rules.flow_rules) and isinstance(definition.computation, Computation):
            for error in rules.violations(definition.computation):
                error.details = (*error.details, f"note: in `{definition.name}`")
                yield error
