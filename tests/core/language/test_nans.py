import inspect

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, optimizers
from tests.algorithms import linear


def root_of_log(x):
    logs = np.log(x)
    return np.sum(np.sqrt(logs)) + 1


def raised(function, *args):
    with pytest.raises(ft.FedtypesError, match="FT109") as caught, ft.debug_nans():
        function(*args)
    return caught.value


@pytest.mark.parametrize(("value", "op", "line"), [(-1, "log", 1), (0.5, "sqrt", 2)])
def test_it_names_the_op_the_line_and_the_client(value, op, line):
    total = ft.federated_computation(
        lambda xs: ft.federated_sum(ft.federated_map(root_of_log, xs)), "{float32[?]}@CLIENTS"
    )
    error = raised(total, [[2.0], [3.0, value], [-5.0]])
    assert (error.client, error.message) == (1, f"`{op}` made a NaN")
    assert (error.span.file, error.span.line) == (__file__, inspect.getsourcelines(root_of_log)[1] + line)


def test_it_looks_inside_gradients_loops_and_opaque_code():
    slope = ft.numpy_computation(ft.grad(lambda x: np.sqrt(x * x)), "float32")
    assert raised(slope, 0.0).message.endswith("of an infinite value")
    looped = ft.numpy_computation(lambda xs: xs.reduce(np.float32(0), lambda a, x: a + x / x), "float32*")
    assert "`divide`" in raised(looped, [1.0, 0.0]).message

    def unknown(x):
        return np.float32("nan")

    assert "`unknown`" in raised(ft.python_computation(unknown, "float32", returns="float32"), 1.0).message


def test_a_nan_that_becomes_an_integer_is_found():
    assert (
        "`log`" in raised(ft.numpy_computation(lambda x: np.log(x).astype(np.int32), "float32"), -1).message
    )


def test_a_nan_without_effect_or_written_on_purpose_is_none():
    guarded = ft.numpy_computation(
        lambda x: (np.where(x > 0, np.log(x), 0), np.where(x > 0, x, np.nan)), "float32"
    )
    with ft.debug_nans():
        np.testing.assert_equal(guarded(-1.0), (0, np.nan))
        assert ft.numpy_computation(np.nan_to_num, "float32")(np.nan) == 0


def test_sound_rounds_pass_with_the_evaluators_results():
    process = ft.algorithms.build_weighted_fed_avg(linear.counting_model(), optimizers.build_sgdm(0.1))
    with ft.debug_nans():
        found = linear.run(process, [*linear.CLIENTS, []], [[]])
    with ft.LocalExecutor(backend="numpy"):
        linear.assert_same(found, linear.run(process, [*linear.CLIENTS, []], [[]]))


def test_training_stops_at_a_nan_that_would_only_drop_its_client():
    sgd = optimizers.build_sgdm(0.1)
    process = ft.algorithms.build_weighted_fed_avg(linear.MODEL, sgd)
    error = raised(linear.run, process, [linear.CLIENTS[0], linear.DIVERGING])
    assert error.client == 1 and "read a NaN" in error.message and "data" in error.hint
    model = linear.build_model(layers.Sequential([layers.Activation(np.sqrt, name="root")], name="block"))
    error = raised(linear.run, ft.algorithms.build_fed_sgd(model, sgd), linear.CLIENTS)
    assert error.message == "layer 'block/root': `sqrt` made a NaN"
