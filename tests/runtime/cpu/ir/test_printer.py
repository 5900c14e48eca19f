"""`ft.explain(...).ir()`."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.runtime.cpu.pipeline import PASSES
from tests.runtime.rounds import centered, train

NAMES = ["input", *(each.name for each in PASSES)]


def test_it_prints_graphs_until_the_lowering_and_loops_from_there_on():
    explanation = ft.explain(train)
    for position, name in enumerate(NAMES):
        ir, is_graph = explanation.ir(after=name), position < NAMES.index("lowering")
        assert "at each client" in ir and "at the server" in ir
        assert ("= sequence_reduce(" in ir, "loop 3:" in ir) == (is_graph, not is_graph), name
    assert explanation.ir() == explanation.ir(NAMES[-1])


def test_a_loop_reads_as_its_formula():
    ir = ft.explain(
        ft.numpy_computation(lambda x, y: np.tanh(x) * 2 - y.T, "float32[3,5]", "float32[5,3]")
    ).ir()
    assert "(tanh(b0[15]) * 2.0) - b1[3, 5:3]" in ir


def test_an_unknown_pass_is_refused_with_the_known_ones():
    with pytest.raises(ft.FedtypesError, match="did you mean 'fusion'") as error:
        ft.explain(train).ir("fuson")
    assert ", ".join(NAMES) in str(error.value)


def test_it_prints_each_stage():
    explanation = ft.explain(centered)
    assert explanation.ir().count("Stage ") == explanation.count("Stage ") > 2


def test_it_prints_an_aggregation_whose_state_stays_in_python():
    total = ft.federated_computation(
        lambda x: ft.federated_sum(ft.federated_map(np.tanh, x)), "{float16}@CLIENTS"
    )
    assert all("tanh(" in ft.explain(total).ir(name) for name in NAMES)


@pytest.mark.parametrize("name", ["input", "lowering", None])
def test_equal_programs_print_alike(name):
    def define():
        return ft.numpy_computation(
            lambda x, y: np.concatenate([x[1:], y]) @ x.T, "float32[?,4]", "float32[?,4]"
        )

    assert ft.explain(define()).ir(name) == ft.explain(define()).ir(name)
