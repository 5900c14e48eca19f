"""`explain`, `profile` and `debug_print`."""

import inspect

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.graph.builder import note
from tests.runtime.rounds import WEIGHTS, centered, datasets, local_steps, summed, train


def sections(computation):
    parts = ft.explain(computation).split("\n\n")[1:]
    return {title.removesuffix(":"): rows for title, _, rows in (part.partition("\n") for part in parts)}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{inspect.getfile(function)}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_explain_lists_the_stages_and_their_kernels():
    found = sections(train)
    assert ft.explain(train).startswith(f"train: {train.type_signature}\n")
    assert line_of(local_steps, "reduce(") in found["Stage 1, at each client, with the aggregation streamed"]
    assert "Stage 2, at the server" in found
    assert "Outside Numba" not in found and "Client values that cannot stream" not in found


def test_an_explanation_shows_as_it_prints():
    assert repr(ft.explain(train)) == str(ft.explain(train))


def test_explain_names_the_line_that_computes_in_float64():
    def scaled(x, n):
        return x * n

    wide = sections(ft.numpy_computation(scaled, "float32[8]", "int32"))["Kernels in float64"]
    assert "multiply" in wide and line_of(scaled, "x * n") in wide
    assert "float64" not in ft.explain(ft.numpy_computation(scaled, "float32[8]", "float32"))


def test_explain_says_why_client_values_are_kept():
    kept = sections(centered)["Client values that cannot stream"]
    assert "{float32[?]}@CLIENTS: it is kept until stage" in kept
    assert "{float32}@CLIENTS: it is returned" in kept
    collect = ft.federated_computation(ft.federated_collect, "{int32}@CLIENTS")
    assert "`federated_collect` needs it" in sections(collect)["Client values that cannot stream"]


def test_explain_says_what_runs_outside_numba_and_why():
    def parse(text):
        return len(text)

    @ft.numpy_computation("str*")
    def total(lines):
        lengths = lines.map(ft.python_computation(parse, "str", returns="int32"))
        return np.sqrt(lengths.reduce(0, lambda a, b: a + b).astype(np.float16))

    outside = sections(total)["Outside Numba"]
    assert "sequence_map: it is a step of a dataset's pipeline" in outside
    assert "parse: it is a python computation" in outside
    assert "sqrt: kernels cannot hold a float16" in outside


def test_explain_takes_a_process_and_shows_its_notes():
    def step(state):
        note("this model was converted")
        return state + 1

    process = ft.IterativeProcess(ft.numpy_computation(lambda: 0), ft.numpy_computation(step, "int32"))
    assert sections(process)["Notes"] == "  this model was converted"


@pytest.mark.parametrize("thing", [abs, ft.numpy_computation(lambda x: x)], ids=["plain", "polymorphic"])
def test_explain_needs_types(thing):
    with pytest.raises(ft.FedtypesError, match="expected a computation with types"):
        ft.explain(thing)


def test_a_profile_gives_time_by_kernel_and_by_line():
    with ft.LocalExecutor(devices=2), ft.profile() as spent:
        train(WEIGHTS, 0.1, datasets(500))
    line = line_of(local_steps, "reduce(")
    assert spent.by_line[line] > 0 and line in str(spent)
    assert sum(spent.by_line.values()) == pytest.approx(sum(spent.by_kernel.values()))
    assert list(spent.by_kernel.values()) == sorted(spent.by_kernel.values(), reverse=True)
    assert all(name in ft.explain(train) for name in spent.by_kernel)


def test_a_profile_holds_the_calls_inside_its_block_alone():
    with ft.profile() as outer:
        summed(round)([1])
        with ft.profile() as inner:
            summed(abs)([1])
    summed(np.square)([1])
    assert [name for name in inner.by_kernel if "Python" in name] == ["abs (in Python)"]
    assert {name for name in outer.by_kernel if "Python" in name} == {"abs (in Python)", "round (in Python)"}


def test_debug_print_shows_each_step_with_the_clients_position(capsys):
    def step(total, x):
        ft.ops.debug_print("{} + {}", total, x)
        return total + x

    @ft.federated_computation("{int32*}@CLIENTS")
    def run(cohort):
        totals = ft.federated_sum(ft.federated_map(lambda rows: rows.reduce(0, step), cohort))
        return ft.federated_map(lambda total: step(total, 0), totals)

    with ft.LocalExecutor(devices=8):
        run([[1, 2], [], [5]])
    *clients, server = capsys.readouterr().out.splitlines()
    assert sorted(clients) == ["[client 0] 0 + 1", "[client 0] 1 + 2", "[client 2] 0 + 5"]
    assert server == "8 + 0"


def test_an_asynchronous_process_is_explained_by_the_parts_that_run():
    local = ft.numpy_computation
    process = ft.algorithms.AsynchronousProcess(
        initialize=local(lambda: np.int32(0)),
        send=local(lambda total: total, "int32"),
        work=ft.python_computation(
            lambda total, data, key: data, "int32", "int32", "uint64", returns="int32"
        ),
        receive=local(lambda total, upload, staleness: total + upload, "int32", "int32", "int32"),
        step=local(lambda total: (total, ()), "int32"),
        buffer_size=2,
    )
    text = ft.explain(process)
    assert all(ft.explain(part) in text for part in (process.work, process.receive, process.step))
    assert "it is a python computation" in text and "cannot stream" not in text
    with pytest.raises(ft.FedtypesError, match=r"pass `process\.exchange`"):
        ft.analyze_traffic(process)
