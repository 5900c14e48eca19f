import numpy as np
import pytest

import fedtypes as ft
from fedtypes import simulation
from fedtypes.learning.optimizers import build_sgdm
from tests.algorithms.linear import MODEL, assert_same

pytestmark = pytest.mark.usefixtures("evaluator")


@ft.numpy_computation("int64*")
def preprocess(numbers):
    return (
        numbers.map(lambda n: {"x": [n.astype(np.float32), 1.0, 0.0], "y": [2.0, 3.0]})
        .repeat()
        .batch(2)
        .take(3)
    )


RAW = [ft.Dataset.range(3), ft.Dataset.range(2)]


@pytest.mark.parametrize("kind", ["iterative", "learning"])
def test_a_process_keeps_its_names_and_its_results(kind):
    process = ft.algorithms.build_weighted_fed_avg_with_optimizer_schedule(MODEL, 0.1)
    composed = getattr(simulation, f"compose_dataset_computation_with_{kind}_process")(preprocess, process)
    parameter = composed.next.type_signature.parameter
    assert parameter == ft.to_type(
        {"server_state": process.state_type, "federated_dataset": "{int64*}@CLIENTS"}
    )
    state, _ = composed.next(server_state=composed.initialize(), federated_dataset=RAW)
    expected, _ = process.next(process.initialize(), [preprocess(numbers) for numbers in RAW])
    assert_same(composed.get_model_weights(state), process.get_model_weights(expected))


def test_stateful_clients_and_plain_processes():
    scaffold = ft.algorithms.build_scaffold(MODEL, build_sgdm(0.1))
    composed = simulation.compose_dataset_computation_with_learning_process(preprocess, scaffold)
    output = composed.next(composed.initialize(), RAW, [composed.initialize_client()] * 2)
    assert (output.metrics["train"]["num_examples"], len(output.client_states)) == (12, 2)
    assert {flow.destination for flow in ft.analyze_flow(composed.next)} == {"server", "client"}
    simple = ft.algorithms.simple_fedavg.build_federated_averaging_process(MODEL)
    composed = simulation.compose_dataset_computation_with_iterative_process(preprocess, simple)
    assert composed.next(composed.initialize(), RAW)[1]["num_examples"] == 12


def test_a_computation_whose_only_parameter_is_the_data():
    total = ft.federated_computation(lambda data: ft.federated_sum(ft.sequence_sum(data)), "{int64*}@CLIENTS")
    count_up = ft.numpy_computation(lambda n: ft.Dataset.range(n), np.int32)
    composed = simulation.compose_dataset_computation_with_computation(count_up, total)
    assert str(composed.type_signature) == "({int32}@CLIENTS -> int64@SERVER)"
    assert composed([3, 5]) == 13


@pytest.mark.parametrize(
    ("step", "parameter", "text"),
    [
        (lambda data: data, "{int32*}@CLIENTS", "no parameter takes"),
        (lambda data: data, "<a={int64*}@CLIENTS,b={int64*}@CLIENTS>", "unclear"),
        (lambda data: 1, "{int64*}@CLIENTS", "into a sequence"),
    ],
)
def test_a_mismatch_is_a_type_error_at_once(step, parameter, text):
    parts = ft.numpy_computation(step, "int64*"), ft.federated_computation(lambda x: x, parameter)
    with pytest.raises(TypeError, match=text):
        simulation.compose_dataset_computation_with_computation(*parts)
