"""Prints the results of runs as a table: the mean ± standard deviation over seeds, a row for each experiment.

Unfinished and diverged runs and copies are left out, and the table says so.

  fedtypes table runs/sweep
  fedtypes table runs/sweep --target 90% --format markdown
  fedtypes table runs/sweep --by partition --columns last --out table.tex
"""

import argparse
import sys
from pathlib import Path

from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.files import write_atomically
from fedtypes.simulation import tabulate_runs
from fedtypes.simulation.experiments.results.formats import one_line
from fedtypes.simulation.experiments.results.tables import FORMATS

_FORMAT_BY_SUFFIX = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder of runs")
    parser.add_argument("--format", type=str.lower, choices=FORMATS, help="default: text, or as --out ends")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write it to a .txt, .md, .csv or .tex file")
    parser.add_argument(
        "--metric", action="append", default=[], metavar="COLUMN", help="default: test/accuracy or test/loss"
    )
    parser.add_argument(
        "--columns",
        default="",
        metavar="A,B",
        help="of last, best, worst (tenth of the clients), rounds, bytes",
    )
    parser.add_argument(
        "--target", type=_number, metavar="VALUE", help="count rounds and bytes until this, as 0.9 or 90%%"
    )
    parser.add_argument("--by", metavar="KEY", help="give each value of this setting columns of its own")
    parser.add_argument(
        "--mode", choices=("auto", "min", "max"), default="auto", help="where the first metric is best"
    )


def run(args: argparse.Namespace) -> int:
    format = args.format or ("text" if args.out is None else _FORMAT_BY_SUFFIX.get(args.out.suffix.lower()))
    if format is None:
        hint = f"give --format, or end its name in one of {', '.join(_FORMAT_BY_SUFFIX)}"
        raise FedtypesValueError(f"the name {args.out} does not tell a format", hint=hint)
    columns = args.columns.replace(",", " ").split()
    table = tabulate_runs(
        args.folders, metrics=args.metric, columns=columns, target=args.target, by=args.by, mode=args.mode
    )
    if args.out is None:
        print(table.render(format))
    else:
        write_atomically(args.out, f"{table.render(format)}\n".encode())
        print(f"Wrote {args.out}")
    if args.out is not None or format in ("csv", "latex"):  # There they are easy to miss.
        for note in table.notes:
            print(f"note: {one_line(note)}", file=sys.stderr)
    return 0


def _number(text: str) -> float:
    try:
        # As text, since 0.07 is not 7 / 100 to the last bit.
        return float(f"{text[:-1].strip()}e-2" if text.endswith("%") else text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number such as 0.9 or 90%, found {text!r}") from None
