"""Draws the curves of runs together, and how their data is divided among the clients.

Runs that differ only in seed share one curve: their mean, in a band of one standard deviation.

  fedtypes plot runs/first runs/second
  fedtypes plot runs/sweep --x uploads --y test/accuracy --out accuracy.pdf
  fedtypes plot runs/sweep --by partition --y test/accuracy --no-data --out figure.pdf
"""

import argparse
from pathlib import Path

from fedtypes.cli.terminal import plain_warnings
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.extras import require
from fedtypes.core.files import accessing
from fedtypes.simulation import plot_runs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run, or a folder of runs")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("plot.png"),
        metavar="FILE",
        help="a .png, .pdf or .svg (default: plot.png)",
    )
    parser.add_argument(
        "--x", default="round", help="round (default), time, virtual_time, epochs, uploads, bytes or a column"
    )
    parser.add_argument(
        "--y", action="append", default=[], metavar="COLUMN", help="default: accuracy and losses"
    )
    parser.add_argument("--by", metavar="KEY", help="give each value of this setting a panel")
    parser.add_argument("--no-data", action="store_true", help="leave out the picture of the clients' labels")


def run(args: argparse.Namespace) -> int:
    with plain_warnings():
        figure = plot_runs(args.folders, x=args.x, y=args.y, by=args.by, data=not args.no_data)
    path = args.out if args.out.suffix else args.out / "plot.png"
    formats = figure.canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise FedtypesValueError(
            f"cannot draw a {path.suffix} file", hint=f"choose from {', '.join(formats)}"
        )
    # Conferences refuse the Type 3 fonts that matplotlib embeds by default.
    with accessing(path), require("matplotlib", "plot").rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
    print(f"Wrote {path}")
    return 0
