"""Mistakes that people make. Each must give its code and its words, at the line marked `# here`."""

import inspect
import traceback

import attrs
import numpy as np
import pytest

import fedtypes as ft

pytestmark = pytest.mark.quotes_source

MISTAKES = []


def mistake(code, *words):
    def register(function):
        MISTAKES.append(pytest.param(function, code, words, id=function.__name__))

    return register


@ft.numpy_computation("float32[3]", "float32[3]")
def add(model, data):
    return model + data


@attrs.frozen
class State:
    model: object
    round_num: object


@mistake("FT003", "found float32[3]@SERVER", "this value is at SERVER: send it with `federated_broadcast`")
def no_broadcast():
    @ft.federated_computation("float32[3]@SERVER", "{float32[3]}@CLIENTS")
    def run(model, data):
        return ft.federated_map(add, (model, data))  # here


@mistake("FT003", "needs a value at SERVER", "aggregate it")
def broadcasting_client_data():
    ft.federated_computation(lambda x: ft.federated_broadcast(x), "{float32}@CLIENTS")  # here


@mistake("FT003", "needs a value at CLIENTS")
def aggregating_twice():
    @ft.federated_computation("{float32}@CLIENTS")
    def run(x):
        total = ft.federated_sum(x)
        return ft.federated_mean(total)  # here


@mistake("FT003", "federated_value(x, ft.SERVER)")
def broadcasting_a_constant():
    ft.federated_computation(lambda: ft.federated_broadcast(1.0))  # here


@mistake("FT003", "model: expected float32[3], found float32[3]@SERVER", "federated_map")
def calling_a_local_computation_on_placed_values():
    @ft.federated_computation("float32[3]@SERVER")
    def run(model):
        return add(model, model)  # here


@mistake("FT003", "cannot be computed with directly", "numpy_computation")
def arithmetic_on_a_placed_value():
    @ft.federated_computation("{float32}@CLIENTS")
    def run(x):
        return ft.federated_sum(x) / 2  # here


@mistake("FT003", "has a placed type", "federated_computation")
def the_wrong_decorator():
    @ft.numpy_computation("{float32}@CLIENTS")  # here
    def run(x):
        return ft.federated_sum(x)


@mistake("FT003", "a local function cannot use a placed value")
def closing_over_a_placed_value():
    @ft.federated_computation("float32@SERVER", "{float32}@CLIENTS")
    def run(rate, x):
        return ft.federated_map(lambda value: (value, rate), x)  # here


@mistake("FT003", "expected int32@SERVER, found int32")
def an_initial_state_without_a_placement():
    initialize = ft.federated_computation(lambda: 0)
    step = ft.federated_computation(lambda state: state, "int32@SERVER")
    ft.IterativeProcess(initialize, step)  # here


@mistake("FT005", "`federated_mean` needs floats, found int32", "astype")
def a_mean_of_integers():
    @ft.federated_computation("{int32}@CLIENTS")
    def run(counts):
        return ft.federated_mean(counts)  # here


@mistake("FT002", "round_num: expected int32, found float32")
def a_state_that_drifts():
    initialize = ft.federated_computation(lambda: ft.federated_value(State(0.0, 0), ft.SERVER))

    @ft.federated_computation(initialize.type_signature.result)
    def step(state):
        return ft.federated_map(lambda s: State(s.model, s.model + 1), state)

    ft.IterativeProcess(initialize, step)  # here


@mistake("FT002", "model.layers[1].kernel: expected float32[3,2], found float32[2,3]")
def a_wrong_shape_three_structs_deep():
    takes = ft.numpy_computation(lambda state: state, "<model=<layers=<bool,<kernel=float32[3,2]>>>>")

    @ft.numpy_computation("float32[2,3]")
    def run(kernel):
        return takes({"model": {"layers": [True, {"kernel": kernel}]}})  # here


@mistake("FT002", "expected float32[3], found float64[3]", "widened at", "scaled = x * counts")
def a_dtype_that_widened():
    @ft.numpy_computation("float32[3]", "int32[3]")
    def run(x, counts):
        scaled = x * counts
        return add(x, scaled + 1)  # here


@mistake("FT002", "does not return the declared type", "expected float32, found float32[3]")
def another_result_than_declared():
    @ft.numpy_computation("float32[3]", returns="float32")
    def loss(x):
        squares = x * x
        return squares  # here  # noqa: RET504


@mistake("FT002", "it lacks ['y'] and should not have ['label']")
def a_misnamed_field():
    takes = ft.numpy_computation(lambda batch: batch.x, "<x=float32,y=int32>")
    ft.numpy_computation(lambda x: takes({"x": x, "label": 0}), np.float32)  # here


@mistake("FT002", "declare it as None")
def a_fixed_size_for_an_unknown_one():
    ft.numpy_computation(lambda x: add(x, x), "float32[?]")  # here


@mistake("FT002", "a loop's state must keep its type", "expected int32, found float64")
def an_integer_zero_for_a_sum_of_floats():
    @ft.numpy_computation("float32*")
    def run(data):
        return data.reduce(0, lambda total, x: total + x)  # here


@mistake("FT002", "found float32[3]*", "sequence_reduce")
def a_dataset_for_a_batch():
    @ft.federated_computation("{float32[3]}@CLIENTS", "{float32[3]*}@CLIENTS")
    def run(model, data):
        return ft.federated_map(add, (model, data))  # here


@mistake("FT004", "[?,784] and [10,784]")
def a_kernel_the_wrong_way_round():
    @ft.numpy_computation("float32[?,784]", "float32[10,784]")
    def run(x, kernel):
        return x @ kernel  # here


@mistake("FT004", "needs shapes that are known")
def summing_arrays_of_unknown_size():
    ft.federated_computation(lambda x: ft.federated_sum(x), "{float32[?]}@CLIENTS")  # here


@mistake("FT006", "no field 'modle'", "did you mean 'model'?")
def a_misspelt_field():
    @ft.federated_computation(ft.type_at_server(State(np.float32, np.int32)))
    def run(state):
        return ft.federated_broadcast(state.modle)  # here


@mistake("FT007", "`run` returned None", "add the missing `return`")
def a_forgotten_return():
    @ft.federated_computation("{float32}@CLIENTS")  # here
    def run(x):
        ft.federated_sum(x)


@mistake("FT007", "`run` takes 2 parameters, and has types for 1")
def too_few_types():
    @ft.numpy_computation(np.float32)  # here
    def run(x, y):
        return x + y


@mistake("FT007", "lacks ['data']")
def a_forgotten_argument():
    ft.numpy_computation(lambda x: add(x), "float32[3]")  # here


@mistake("FT007", "the function comes first")
def the_value_before_the_function():
    ft.federated_computation(lambda x: ft.federated_map(x, add), "{float32}@CLIENTS")  # here


@mistake("FT007", "works only inside a `federated_computation`")
def an_intrinsic_outside_a_computation():
    ft.federated_sum([1, 2, 3])  # here


@mistake("FT007", "add `returns=`")
def opaque_code_without_a_result_type():
    ft.python_computation(lambda x: x, np.float32)  # here


@mistake("FT001", "did you mean 'float32'?")
def a_misspelt_dtype():
    @ft.numpy_computation("flaot32[3]")  # here
    def run(x):
        return x


@mistake("FT001", "write None for an unknown size")
def minus_one_for_an_unknown_size():
    ft.TensorType(np.float32, [-1, 784])  # here


@mistake("FT008", "`if`", "np.where")
def if_on_a_traced_value():
    @ft.numpy_computation(np.float32)
    def run(x):
        if x > 0:  # here
            return x
        return -x


@mistake("FT008", "dataset.reduce")
def for_over_a_dataset():
    @ft.numpy_computation("float32*")
    def run(data):
        total = 0.0
        for x in data:  # here
            total += x
        return total


@mistake("FT008", "`x.shape[0]` for `len(x)`")
def len_of_a_batch():
    ft.numpy_computation(lambda x: x.sum() / len(x), "float32[?]")  # here


@mistake("FT008", "np.where")
def a_boolean_mask():
    ft.numpy_computation(lambda x: x[x > 0], "float32[3]")  # here


@mistake("FT008", "ft.ops.index_update")
def assigning_to_an_item():
    @ft.numpy_computation("float32[3]")
    def run(x):
        x[0] = 1  # here
        return x


@mistake("FT008", "astype")
def float_of_a_traced_value():
    ft.numpy_computation(lambda x: float(x), np.int32)  # here


@mistake("FT008", "ft.ops.asarray(table)[x]")
def indexing_an_ordinary_array():
    table = np.arange(3)
    ft.numpy_computation(lambda x: table[x], np.int32)  # here


@mistake("FT008", "ft.ops", "zeros")
def numpy_zeros_of_an_unknown_size():
    ft.numpy_computation(lambda x: np.zeros(x.shape[0]), "float32[?]")  # here


@mistake("FT008", "np.linalg.svd is not supported", "python_computation")
def an_unsupported_function():
    ft.numpy_computation(lambda x: np.linalg.svd(x), "float32[3,3]")  # here


@mistake("FT009", "leaked")
def keeping_a_traced_value():
    history = []
    ft.numpy_computation(lambda x: history.append(x) or x, np.float32)
    ft.numpy_computation(lambda x: x + history[0], np.float32)  # here


@mistake("FT010", "scalar")
def the_gradient_of_a_vector():
    ft.numpy_computation(lambda x: ft.grad(lambda w: w * w)(x), "float32[3]")  # here


@mistake("FT011", "must be a computation with types")
def a_process_of_plain_functions():
    ft.IterativeProcess(lambda: 0, lambda state: state)  # here


@mistake("FT105", "take")
def reducing_an_endless_dataset():
    @ft.numpy_computation("float32*")
    def run(data):
        return data.repeat().reduce(0.0, lambda total, x: total + x)  # here


@mistake("FT002", "give a list with one value for each client")
def one_dataset_for_the_whole_cohort():
    ft.federated_computation(lambda data: data, "{int64*}@CLIENTS")(ft.Dataset.range(3))  # here


@mistake("FT002", "client 0: x: expected float32[?,3], found float32[3]", "dataset.batch(n)")
def a_dataset_that_is_not_batched():
    run = ft.federated_computation(lambda data: data, "{<x=float32[?,3]>*}@CLIENTS")
    run([ft.Dataset.from_tensor_slices({"x": np.ones((5, 3), np.float32)})])  # here


@pytest.mark.parametrize(("make", "code", "words"), MISTAKES)
def test_message_and_line(make, code, words):
    lines, first = inspect.getsourcelines(make)
    [(number, line)] = [(first + i, line) for i, line in enumerate(lines) if "# here" in line]
    with ft.LocalExecutor(backend="numpy"), pytest.raises(ft.FedtypesError) as caught:
        make()
    text = str(caught.value)
    assert text.startswith(f"error[{code}]") and f"\n{__file__}:{number}\n{line.rstrip()}" in text, text
    assert [word for word in words if word not in text.replace(line, "")] == [], text
    assert isinstance(caught.value, TypeError if code < "FT100" else ValueError)
    frames = traceback.extract_tb(caught.value.__traceback__)
    assert sum(frame.filename != __file__ for frame in frames) <= 4
