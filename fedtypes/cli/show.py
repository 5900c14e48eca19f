"""Prints a computation's signature, traffic, flows and graph, or draws its work and messages.

examples:
  fedtypes show my_package.fedavg:process
  fedtypes show fedavg.py:process.next --format svg --output round.svg
  fedtypes show round.ftc
  fedtypes show fedavg.py:process --ir fusion
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import fedtypes
from fedtypes.cli.check.discovery import definitions_in
from fedtypes.cli.sources import find_sources, import_source
from fedtypes.core.analysis import analyze_flow, analyze_traffic
from fedtypes.core.analysis.diagram import to_mermaid
from fedtypes.core.analysis.listing import short_span, to_listing
from fedtypes.core.analysis.svg import to_svg
from fedtypes.core.containers import suggestion
from fedtypes.core.errors import Code, FedtypesError, FedtypesValueError
from fedtypes.core.files import write_atomically
from fedtypes.core.language.computation import Computation
from fedtypes.core.modules import importable
from fedtypes.core.saving import load
from fedtypes.core.spans import raising_span

_PICTURES = {"mermaid": to_mermaid, "svg": to_svg}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments."""
    parser.add_argument(
        "target", metavar="MODULE:NAME", help="a computation or process in a module or file, or a saved file"
    )
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument(
        "--ir",
        nargs="?",
        const="",
        metavar="PASS",
        help="print the compiler's IR after PASS, by default the last",
    )
    forms.add_argument("--format", choices=["text", *_PICTURES], default="text", help="default: text")
    parser.add_argument("--full", action="store_true", help="write out long local functions too")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write there, and print nothing")


def run(args: argparse.Namespace) -> int:
    """Shows the computation, and gives the exit status."""
    computation = _find(args.target)
    if args.ir is not None:
        text = fedtypes.explain(computation).ir(args.ir or None)
    elif args.format in _PICTURES:
        text = _PICTURES[args.format](computation)
    else:
        text = _describe(computation, args.full)
    if args.output is None:
        print(text)
    else:
        write_atomically(args.output, f"{text}\n".encode())
    return 0


def _describe(computation: Computation, full: bool) -> str:
    traffic = analyze_traffic(computation)
    sections = {
        computation.__name__: computation.type_signature.formatted_representation().splitlines(),
        f"Traffic for each client: {traffic}": [
            f"trip {each.trip}, {each}  {short_span(each.span)}" for each in traffic.transfers
        ],
        "Flow": [f"{flow}  {short_span(flow.span)}" for flow in analyze_flow(computation)]
        or ["no client data leaves its client"],
        "Graph": to_listing(computation, full=full).splitlines(),
    }
    return "\n\n".join("\n  ".join([title, *map(str.rstrip, lines)]) for title, lines in sections.items())


def _find(target: str) -> Computation:
    if os.path.isfile(target) and not target.endswith(".py"):
        return load(target)
    place, _, name = target.rpartition(":")
    if not place or not name:
        hint = "write it as `my_module:process` or `my_file.py:process`"
        raise FedtypesValueError(f"{target!r} is no saved file, and names no computation", hint=hint)
    known = _computations_in(place)
    if (computation := known.get(name) or known.get(f"{name}.next")) is None:
        hint = suggestion(name, known) or f"it has {', '.join(known) or 'none'}"
        raise FedtypesValueError(f"{place} has no computation with types named `{name}`", hint=hint)
    return computation


def _computations_in(place: str) -> dict[str, Computation]:
    """Those of a module, under the names that `fedtypes check` gives them."""
    sources = find_sources(place)
    packages = [source for source in sources if source.path.name == "__init__.py"]
    if len(sources) != 1 and not packages:
        raise FedtypesValueError(f"{place} is a folder, and no module", Code.IMPORT)
    source = (packages or sources)[0]
    try:
        # What the file prints must not spoil a picture.
        with importable(source.root), contextlib.redirect_stdout(sys.stderr):
            namespace = vars(import_source(source))
            found = {each.name: each.computation for each in definitions_in(source, namespace)}
    except FedtypesError:
        raise
    except (Exception, SystemExit) as error:
        message = f"cannot import {place}: {type(error).__name__}: {error}"
        raise FedtypesValueError(message, Code.IMPORT, span=raising_span(error)) from None
    return {name: each for name, each in found.items() if isinstance(each, Computation)}
