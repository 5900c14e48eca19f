import numpy as np
import pytest

import fedtypes as ft

Output = ft.MeasuredProcessOutput
COUNT, VALUES = "int32@SERVER", "{float32}@CLIENTS"
start = ft.federated_computation(lambda: ft.federated_value(0, ft.SERVER))


def counted(state):
    return ft.federated_map(lambda n: n + 1, state)


def scaling(factor):
    def step(state, value):
        return Output(counted(state), ft.federated_map(lambda x: x * factor, value), ft.federated_max(value))

    return ft.MeasuredProcess(start, ft.federated_computation(step, COUNT, VALUES))


def summing():
    def step(state, value):
        return Output(counted(state), ft.federated_sum(value), ft.federated_value((), ft.SERVER))

    return ft.AggregationProcess(start, ft.federated_computation(step, COUNT, VALUES))


@pytest.mark.parametrize(
    ("step", "types"),
    [
        (lambda state: state, [COUNT]),
        (lambda state: (state, state), [COUNT]),
        (lambda state, data: state, [COUNT, VALUES]),
        (lambda state, data: (state, data), [COUNT, VALUES]),
    ],
)
def test_the_state_stands_alone_or_first(step, types):
    assert str(ft.IterativeProcess(start, ft.federated_computation(step, *types)).state_type) == COUNT


@pytest.mark.parametrize("has_others", [False, True])
def test_a_state_that_drifts_is_reported_by_its_path(has_others):
    first = ft.numpy_computation(lambda: {"round": 0, "model": {"w": np.zeros(2, np.float32)}})
    good, bad = first.type_signature.result, ft.to_type({"round": "int32", "model": {"w": "float32[3]"}})

    def process(takes, returns):
        state = ft.python_computation(lambda: None, returns=returns)
        if has_others:
            return ft.IterativeProcess(first, ft.numpy_computation(lambda s, x: (state(), x), takes, "int32"))
        return ft.IterativeProcess(first, ft.numpy_computation(lambda s: state(), takes))

    with pytest.raises(
        TypeError, match=r"(?s)does not take.*model\.w: expected float32\[3\], found float32\[2\]"
    ):
        process(bad, bad)
    with pytest.raises(
        TypeError, match=r"(?s)not return.*model\.w: expected float32\[2\], found float32\[3\]"
    ):
        process(good, bad)


def test_the_output_reads_by_attribute_key_index_and_unpacking():
    process = scaling(2)
    output = process.next(process.initialize(), [1.0, 3.0])
    state, result, measurements = output
    assert (state, result, measurements) == (1, [2.0, 6.0], 3.0)
    assert output.result is output["result"] is output[1] is result
    with pytest.raises(KeyError, match="did you mean 'result'"):
        output["results"]


def on_state(step, *others):
    return ft.federated_computation(step, COUNT, *others)


@pytest.mark.parametrize(
    ("template", "initialize", "step", "message"),
    [
        (ft.IterativeProcess, lambda: 0, on_state(counted), "`initialize_fn` must be a computation"),
        (ft.IterativeProcess, start, ft.federated_computation(counted), "`next_fn` must be a computation"),
        (ft.IterativeProcess, on_state(counted), on_state(counted), "must take no argument"),
        (ft.IterativeProcess, start, start, "must take the state"),
        (ft.MeasuredProcess, start, on_state(lambda s: (s, s, s)), "must return a MeasuredProcessOutput"),
        (ft.MeasuredProcess, start, on_state(lambda s: Output((), s, s)), "does not return the state"),
        (ft.AggregationProcess, start, on_state(lambda s: Output(s, s, s)), "the state and a value"),
        (ft.AggregationProcess, start, on_state(lambda s, v: Output(s, v, s), COUNT), "must be at CLIENTS"),
        (ft.AggregationProcess, start, on_state(lambda s, v: Output(s, v, s), VALUES), "result .* at SERVER"),
        (ft.AggregationProcess, start, on_state(lambda s, v: Output(s, s, ()), VALUES), "measurements .* at"),
        (
            ft.AggregationProcess,
            ft.numpy_computation(lambda: 0),
            ft.federated_computation(lambda s, v: Output(s, s, s), "int32", VALUES),
            "state .* at SERVER",
        ),
        (
            ft.AggregationProcess,
            ft.federated_computation(lambda: (start(), start())),
            ft.federated_computation(lambda s, v: Output(s, s[0], s[0]), (COUNT, COUNT), VALUES),
            "one value at SERVER",
        ),
        (ft.AggregationProcess, start, on_state(lambda s, v, w: Output(s, s, s), VALUES, "int32"), "placed"),
    ],
)
def test_a_template_checks_its_signatures(template, initialize, step, message):
    with pytest.raises(ft.FedtypesError, match=message) as caught:
        template(initialize, step)
    assert isinstance(caught.value, TypeError)
    assert len(caught.traceback) <= 2


def test_an_aggregation_knows_whether_it_is_weighted():
    step = on_state(lambda s, v, w: Output(s, ft.federated_mean(v, w), s), VALUES, VALUES)
    assert ft.AggregationProcess(start, step).is_weighted
    assert not summing().is_weighted


def test_an_estimate_is_reported_and_mapped():
    process = ft.EstimationProcess(start, on_state(counted), on_state(lambda state: state))
    halved = process.map(on_state(counted)).map(ft.numpy_computation(lambda n: n / 2, np.int32))
    state = halved.next(halved.next(halved.initialize()))
    assert (process.report(state), halved.report(state)) == (2, 1.5)
    with pytest.raises(TypeError, match="`report` does not take the state"):
        ft.EstimationProcess(start, process.next, ft.numpy_computation(lambda n: n, np.int32))


def test_a_chain_hands_each_result_on():
    chain = ft.chain_measured_processes({"double": scaling(2), "triple": scaling(3), "sum": summing()})
    assert str(chain.state_type) == "<double=int32,triple=int32,sum=int32>@SERVER"
    assert chain.next(chain.initialize(), [1.0, 2.0]) == (
        {"double": 1, "triple": 1, "sum": 1},
        18.0,
        {"double": 2.0, "triple": 4.0, "sum": ()},
    )


def test_a_concatenation_runs_its_parts_side_by_side():
    both = ft.concatenate_measured_processes({"double": scaling(2), "sum": summing()})
    output = both.next(both.initialize(), {"double": [1.0, 2.0], "sum": [3.0, 4.0]})
    assert output == ({"double": 1, "sum": 1}, {"double": [2.0, 4.0], "sum": 7.0}, {"double": 2.0, "sum": ()})


@pytest.mark.parametrize(
    ("processes", "message"),
    [
        ({}, "expected a dict"),
        ({"a": start}, "'a' must be a MeasuredProcess"),
        ({"a": ft.MeasuredProcess(start, on_state(lambda s: Output(s, s, s)))}, "its state and one value"),
        ({"sum": summing(), "double": scaling(2)}, "'double' does not take the result before it"),
    ],
)
def test_what_cannot_be_chained_is_refused_by_name(processes, message):
    with pytest.raises(TypeError, match=message):
        ft.chain_measured_processes(processes)


def test_a_state_that_is_not_zipped_gets_that_hint():
    first = ft.federated_computation(lambda: ft.federated_value({"a": 0, "b": 1.0}, ft.SERVER))
    step = ft.federated_computation(lambda s: {"a": s.a, "b": s.b}, first.type_signature.result)
    with pytest.raises(ft.FedtypesError, match=r"hint: .*`federated_zip`"):
        ft.IterativeProcess(first, step)
