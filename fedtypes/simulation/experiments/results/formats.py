"""A grid of text as a terminal, Markdown or LaTeX shows it. Whatever a cell holds stays text."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import attrs
from rich.cells import cell_len

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_"},
    **{char: f"${char}$" for char in "<>|"},
    **{char: f"{{{char}}}" for char in "[]*`"},  # After `\\`, a bracket or a star would be its option.
    "{": r"\{",
    "}": r"\}",
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': "''",
    "±": r"$\pm$",
    "µ": r"$\mu$",
    **{char: f"$\\{unicodedata.name(char).split()[-1].lower()}$" for char in "αβγδεζηθικμνξπρστυφχψω"},
    "λ": r"$\lambda$",
}


@attrs.frozen
class Grid:
    """A table in words.

    Attributes:
        lines: The headings, and then the rows.
        names: How many columns name the rows. These are aligned to the left, and numbers to the right.
    """

    caption: str
    lines: list[list[str]]
    names: int
    notes: list[str]

    def aligned(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        lines = [[escape(one_line(cell)) for cell in line] for line in self.lines]
        widths = [max(3, *map(cell_len, column)) for column in zip(*lines)]

        def pad(index: int, cell: str) -> str:
            space = " " * (widths[index] - cell_len(cell))
            return cell + space if index < self.names else space + cell

        return [[pad(*cell) for cell in enumerate(line)] for line in lines]


def one_line(text: str) -> str:
    """With line breaks and a terminal's control characters spelled out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") else c for c in text)


def as_text(grid: Grid) -> str:
    head, *rows = grid.aligned()
    lines = ["  ".join(line) for line in (head, ["-" * cell_len(cell) for cell in head], *rows)]
    return _paragraphs([one_line(grid.caption)], lines, [f"note: {one_line(note)}" for note in grid.notes])


def as_markdown(grid: Grid) -> str:
    head, *rows = grid.aligned(_markdown)
    dashes = ["-" * (cell_len(cell) - 1) for cell in head]
    rule = [f":{dash}" if index < grid.names else f"{dash}:" for index, dash in enumerate(dashes)]
    lines = [f"| {' | '.join(line)} |" for line in (head, rule, *rows)]
    notes = [f"- Note: {_markdown(one_line(note))}" for note in grid.notes]
    return _paragraphs([_markdown(one_line(grid.caption))], lines, notes)


def as_latex(grid: Grid) -> str:
    head, *rows = (" & ".join(line) + r" \\" for line in grid.aligned(_latex))
    alignment = "l" * grid.names + "r" * (len(grid.lines[0]) - grid.names)
    comments = [
        f"% {one_line(line)}" for line in (grid.caption, *grid.notes, r"Needs \usepackage{booktabs}.")
    ]
    body = [r"\toprule", head, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([*comments, rf"\begin{{tabular}}{{{alignment}}}", *body, r"\end{tabular}"])


def _markdown(text: str) -> str:
    """An underscore inside a word means nothing there, and names have many."""
    escaped = re.sub(r"[\\`*\[\]|#!{}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
    return re.sub(
        r"[&<>~$]", lambda char: {"&": "&amp;", "<": "&lt;"}.get(char[0], f"&#{ord(char[0])};"), escaped
    )


def _latex(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", "".join(_LATEX.get(char, char) for char in text))


def _paragraphs(*blocks: Sequence[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)
