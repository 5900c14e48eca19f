"""Shows how far a run has come: as a bar in a terminal or notebook, and as a few lines in a log."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_LINES = 10
_SHOWN = (
    "train/loss",
    "test/loss",
    "evaluation/loss",
    "test/accuracy",
    "evaluation/accuracy",
    "privacy/epsilon",
)


@contextlib.contextmanager
def progress_display(done: int, total: int) -> Iterator[Callable[[int, Mapping[str, Any], str], None]]:
    """Gives the function to call with each round's number, its metrics by name, and any trouble in words."""
    # Imported here, since files that are only type-checked import this package too.
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    console = Console()
    has_bar = console.is_terminal or console.is_jupyter
    latest: dict[str, float] = {}
    columns = (
        "round",
        MofNCompleteColumn(),
        BarColumn(20),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    bar = Progress(*columns, console=console, refresh_per_second=5)
    task = bar.add_task("", total=total, completed=done)

    def show(round_num: int, metrics: Mapping[str, Any], trouble: str) -> None:
        latest.update({name: metrics[name] for name in _SHOWN if name in metrics})
        text = "  ".join(f"{name} {latest[name]:.4f}" for name in _SHOWN if name in latest)
        text = f"{text}  {trouble}".strip()
        if has_bar:
            bar.update(task, completed=round_num, description=text)
        elif round_num == total or round_num % -(-total // _LINES) == 0:
            print(f"round {round_num:{len(str(total))}}/{total}  {text}", flush=True)

    with bar if has_bar else contextlib.nullcontext():
        yield show
