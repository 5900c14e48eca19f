"""The tables that `Model.summary` prints."""

from collections.abc import Sequence
from typing import Any

import fedtypes as ft
from fedtypes.learning.weights import ModelWeights, by_name


def count_parameters(weights: Any) -> int:
    """How many numbers a struct of arrays holds."""
    return sum(leaf.size for leaf in ft.tree_leaves(weights))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], weights: ModelWeights) -> str:
    """Aligned columns, of which the last holds counts, above the totals of `weights`."""
    widths = [max(map(len, column)) for column in zip(header, *rows)]

    def line(cells: Sequence[str]) -> str:
        return "  ".join([*map(str.ljust, cells[:-1], widths), cells[-1].rjust(widths[-1])])

    def total(label: str, group: Any) -> str:
        megabytes = sum(leaf.nbytes for leaf in ft.tree_leaves(group)) / 1e6
        return f"{label} parameters: {count_parameters(group):,} ({megabytes:,.2f} MB)"

    rule = "-" * len(line(header))
    totals = map(total, ("Total", "Trainable", "Non-trainable"), (weights, *weights))
    return "\n".join([line(header), rule, *map(line, rows), rule, *totals])


def weights_table(names: ModelWeights, weights: ModelWeights) -> str:
    """A row for each weight."""
    rows = [
        (name, str(ft.type_from_tensors(value)), is_trainable, f"{value.size:,}")
        for is_trainable, group_names, group in zip(("yes", "no"), names, weights)
        for name, value in by_name(group_names, group).items()
    ]
    return table(("Weight", "Type", "Trainable", "Parameters"), rows, weights)
