from xml.etree import ElementTree

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.analysis.diagram import to_mermaid
from fedtypes.core.analysis.listing import to_listing

pytestmark = pytest.mark.quotes_source


@ft.federated_computation("float32[2]@SERVER", "{float32[2]}@CLIENTS")
def nudge(model, data):
    moved = ft.federated_map(lambda w, x: w + 0.5 * x, (ft.federated_broadcast(model), data))
    return {"best": ft.federated_collect(moved)}


FIRST = nudge._span.line


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iterfind("{*}text")]


def test_the_listing_shows_each_node_under_its_source_line():
    assert [line for line in to_listing(nudge).splitlines() if "#" not in line] == [
        "take model: float32[2]@SERVER",
        "take data: {float32[2]}@CLIENTS",
        "v0: float32[2]@CLIENTS = federated_broadcast(model)",
        "v1: {float32[2]}@CLIENTS = federated_map(v0, data)",
        "  body:",
        "    take v2: float32[2]",
        "    take v3: float32[2]",
        "    v4: float32 = constant(value=0.5)",
        "    v5: float32[2] = multiply(v4, v3)",
        "    v6: float32[2] = add(v2, v5)",
        "    return v6",
        "v7: <float32[2]>*@SERVER = federated_collect(v1)",
        "return v7",
    ]
    assert f'# test_pictures.py:{FIRST + 3}  return {{"best"' in to_listing(nudge)


def test_a_long_function_is_folded_unless_all_is_asked_for():
    def deep(x):
        for _ in range(20):
            x = np.tanh(x)
        return x

    computation = ft.federated_computation(lambda x: ft.federated_map(deep, x), "float32@SERVER")
    assert "body: 20 operations" in to_listing(computation)
    assert to_listing(computation, full=True).count("= tanh(") == 20


def test_mermaid_draws_the_work_and_the_messages_in_order():
    assert [line.strip() for line in to_mermaid(nudge).splitlines()] == [
        "sequenceDiagram",
        "title nudge: 8 B down, 8 B up, 1 round trip",
        "participant S as Server",
        "participant C as Clients",
        "Note over S: takes model",
        "Note over C: takes data",
        f"S->>C: federated_broadcast: 8 B down<br/>test_pictures.py:{FIRST + 2}",
        f"Note over C: 3 operations<br/>test_pictures.py:{FIRST + 2}",
        f"C->>S: federated_collect: 8 B up<br/>test_pictures.py:{FIRST + 3}",
        "Note over S: returns best",
    ]


def test_messages_of_one_round_trip_are_drawn_together():
    def two_sums(x):
        return [ft.federated_sum(ft.federated_broadcast(x)) for _ in range(2)]

    lines = to_mermaid(ft.federated_computation(two_sums, "float32@SERVER")).splitlines()
    assert [line.split(":")[0].strip() for line in lines if "->>" in line] == ["S->>C"] * 2 + ["C->>S"] * 2


def test_computations_and_processes_draw_themselves_in_a_notebook():
    assert "federated_collect: 8 B up" in texts(nudge._repr_svg_())
    start = ft.numpy_computation(lambda: 0)
    process = ft.IterativeProcess(start, ft.numpy_computation(lambda n: n + 1, np.int32))
    assert "(int32 -> int32)" in texts(process._repr_svg_())


def test_names_cannot_break_a_picture():
    odd = ft.federated_computation(lambda x: {"<a&b>;\n\0": x}, "int32@SERVER")
    assert "returns <a&b>;??" in texts(odd._repr_svg_())
    assert to_mermaid(odd).endswith("returns #60;a#38;b#62;#59;#10;#0;")
