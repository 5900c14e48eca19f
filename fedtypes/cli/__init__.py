"""The `fedtypes` command. Each subcommand is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

import fedtypes
from fedtypes.core.spans import user_span

_COMMANDS = {
    "check": "check the types, traffic and privacy rules of computations",
    "show": "print or draw one computation",
    "run": "train, from a config file or on the built-in digits",
    "table": "print the mean and the spread of runs' results",
    "plot": "draw the curves of runs",
}
_MISUSE, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and gives its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A pipe on Windows cannot take every character.
    parser = argparse.ArgumentParser(prog="fedtypes", description=fedtypes.__doc__)
    parser.add_argument("--version", action="version", version=f"fedtypes {fedtypes.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if argv[:1] == [name]:  # Only this one is imported, so that `check` never loads the compiler.
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            command.set_defaults(run_command=module.run)
            module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        status: int = args.run_command(args)
    except fedtypes.FedtypesError as error:
        if error.span == user_span():
            error.span = None  # The script that launched the command is not at fault.
        print(error, file=sys.stderr)
        return _MISUSE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status
