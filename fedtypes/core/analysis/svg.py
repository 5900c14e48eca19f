"""The sequence diagram of a computation as an SVG image, which needs no other program."""

from typing import Any
from xml.etree import ElementTree

from fedtypes.core.analysis.diagram import Arrow, Kind, Note, shortened, to_diagram
from fedtypes.core.analysis.messages import Direction
from fedtypes.core.language.computation import Computation
from fedtypes.core.types import CLIENTS, SERVER

_WIDTH, _TOP, _ROW = 800, 96, 52
_CHARACTER = 7.3  # The width of one, in a monospaced font of 12 pixels.
_X = {SERVER: 190, CLIENTS: 610, None: 400}
_COLORS = {SERVER: ("#dbeafe", "#1d4ed8"), CLIENTS: ("#dcfce7", "#15803d"), None: ("#f3f4f6", "#4b5563")}
_INK, _FAINT, _PAPER = "#111827", "#6b7280", "#ffffff"


def to_svg(computation: Computation) -> str:
    """The server and the clients side by side, with their work and their messages from the top down."""
    diagram = to_diagram(computation)
    height = _TOP + _ROW * len(diagram.events) + 8
    canvas = _Canvas(height)
    canvas.text(_X[None], 26, shortened(diagram.title, 100), font_weight="bold")
    for place, name in ((SERVER, "Server"), (CLIENTS, "Clients")):
        color = _COLORS[place][1]
        canvas.add("path", d=f"M{_X[place]} 60V{height - 8}", stroke=color, stroke_dasharray="3 4")
        canvas.add("rect", x=_X[place] - 55, y=46, width=110, height=30, rx=6, fill=color)
        canvas.text(_X[place], 65, name, fill=_PAPER, font_weight="bold")
    for row, event in enumerate(diagram.events):
        middle = _TOP + _ROW * row + _ROW // 2 - 4
        if isinstance(event, Arrow):
            canvas.arrow(event, middle)
        else:
            canvas.note(event, middle)
    return ElementTree.tostring(canvas.root, encoding="unicode")


class _Canvas:
    def __init__(self, height: int) -> None:
        self.root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self.root.attrib |= {"viewBox": f"0 0 {_WIDTH} {height}", "width": str(_WIDTH), "height": str(height)}
        self.root.attrib |= {
            "font-family": "Menlo, Consolas, 'DejaVu Sans Mono', monospace",
            "font-size": "12",
        }
        self.add("rect", width=_WIDTH, height=height, fill=_PAPER)  # So that it reads on a dark page too.

    def add(self, tag: str, **attributes: Any) -> ElementTree.Element:
        named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        return ElementTree.SubElement(self.root, tag, named)

    def text(self, x: float, y: float, text: str, fill: str = _INK, **style: str) -> None:
        # XML has no way to hold a control character.
        printable = "".join(character if character.isprintable() else "?" for character in text)
        self.add("text", x=x, y=y, fill=fill, text_anchor="middle", **style).text = printable

    def note(self, note: Note, y: int) -> None:
        x, (fill, stroke) = _X[note.place], _COLORS[note.place]
        width = round(_CHARACTER * max(len(note.label), len(note.detail))) + 20
        height = 40 if note.detail else 28
        style = {"fill": fill, "rx": 4} if note.kind is Kind.WORK else {"fill": _PAPER, "rx": 14}
        self.add(
            "rect", x=x - width / 2, y=y - height / 2, width=width, height=height, stroke=stroke, **style
        )
        self.text(x, y - 3 if note.detail else y + 4, note.label)
        if note.detail:
            self.text(x, y + 12, note.detail, _FAINT)

    def arrow(self, arrow: Arrow, y: int) -> None:
        server, clients = _X[SERVER], _X[CLIENTS]
        line, tip, backward = {
            Direction.DOWN: (f"M{server} {y}H{clients}", f"{clients} {y}", -10),
            Direction.UP: (f"M{clients} {y}H{server}", f"{server} {y}", 10),
            Direction.PEERS: (f"M{clients} {y - 12}h40v24h-40", f"{clients} {y + 12}", 10),
        }[arrow.direction]
        self.add("path", d=line, stroke=_INK, fill="none")
        self.add("path", d=f"M{tip}l{backward} -5v10z", fill=_INK)
        self.text(_X[None], y - 7, arrow.label)
        self.text(_X[None], y + 15, arrow.detail, _FAINT)
