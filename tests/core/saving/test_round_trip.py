import collections
import inspect
import os
from pathlib import Path
from typing import NamedTuple

import attrs
import numpy as np
import pytest
from hypothesis import given, settings

import fedtypes as ft
from fedtypes.core.graph.builder import note
from fedtypes.core.graph.nodes import OPS
from fedtypes.core.saving.params import CODECS, FUNCTIONS
from tests.core.federated.programs import arguments, bits, programs


@pytest.fixture
def reloaded(tmp_path):
    def reloaded(computation):
        ft.save(computation, tmp_path / "saved.ftc")
        return ft.load(tmp_path / "saved.ftc")

    with ft.LocalExecutor(backend="numpy"):
        yield reloaded


@settings(max_examples=40)
@given(program=programs)
def test_a_random_program_gives_the_same_bits(reloaded, program):
    original = program.computation()
    loaded = reloaded(original)
    ft.testing.assert_types_identical(original.type_signature, loaded.type_signature)
    assert bits(loaded(arguments(3))) == bits(original(arguments(3)))
    assert ft.analyze_traffic(loaded).upload == ft.analyze_traffic(original).upload


def test_averaging_a_convolutional_network_gives_the_same_bits(reloaded, backend):
    layers = ft.learning.layers
    model = ft.learning.from_layers(
        [layers.Conv2D(2, 3), layers.MaxPool2D(), layers.Flatten(), layers.Dropout(0.5), layers.Dense(3)],
        {"x": "float32[?,6,6,1]", "y": "int32[?]"},
        loss=ft.learning.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    process = ft.algorithms.build_weighted_fed_avg(model, ft.learning.optimizers.build_sgdm(0.1))
    images = np.random.default_rng(0).random((5, 6, 6, 1), np.float32)
    data = [ft.Dataset.from_tensor_slices({"x": images, "y": np.arange(5) % 3}).batch(2)] * 2
    found = reloaded(process.next)(reloaded(process.initialize)(), data)
    expected = process.next(process.initialize(), data)
    assert bits(found) == bits(expected)
    assert type(found.state) is type(expected.state)


def test_unknown_sizes_and_control_flow_survive(reloaded):
    @ft.numpy_computation("float32[?,?]", "float32[...]")
    def busy(x, anything):
        _, sums = ft.ops.scan(lambda total, row: (total + row, total[::2]), np.zeros_like(x[0]), x[1:])
        grown = ft.ops.while_loop(lambda y: np.sum(y) < 100, lambda y: 2 * y, x)
        rows = ft.Dataset.from_tensor_slices(x).map(lambda row: row * x[0]).batch(2)
        return sums, ft.ops.cond(x[0, 0] > 0, lambda: grown, lambda: x), np.ravel(anything), rows

    for shape in ((3, 5), (4, 1)):
        given = np.ones(shape, np.float32), np.ones((2, 1, 2), np.float32)
        assert bits(reloaded(busy)(*given)) == bits(busy(*given))


def test_constants_of_every_kind_survive(reloaded):
    table = ft.Dataset.from_tensor_slices({"name": ["a", "béé", ""], "flag": [True, False, True]})
    constants = [
        np.float16([-0.0, np.nan]),
        np.uint64(2**64 - 1),
        "",
        np.zeros((0, 2)),
        table.batch(2),
        table,
    ]
    original = ft.numpy_computation(lambda: [*constants, table.take(0)])
    found, expected = reloaded(original)(), original()
    assert repr(ft.tree_map(lambda x: list(x) if isinstance(x, ft.Dataset) else x, found)) == repr(
        ft.tree_map(lambda x: list(x) if isinstance(x, ft.Dataset) else x, expected)
    )


def test_a_loaded_computation_keeps_its_name_and_can_be_called_while_tracing(reloaded):
    @ft.numpy_computation("float32[?]")
    def halve(values):
        """Halves."""
        note("a remark")
        ft.ops.debug_print("first {:.1f}", values[0])
        return values / 2

    loaded = reloaded(halve)
    assert (loaded.__name__, loaded.__doc__, loaded(values=[3.0])) == ("halve", "Halves.", [1.5])
    outer = ft.federated_computation(lambda x: ft.federated_map(loaded, x), "{float32[1]}@CLIENTS")
    assert outer([[2.0], [4.0]]) == [[1.0], [2.0]]
    with pytest.raises(ValueError, match=r"<test_round_trip.py>:\d+"):
        loaded([])


@attrs.frozen
class State:
    total: object


class Pair(NamedTuple):
    left: object
    right: object


def test_classes_that_are_imported_come_back(reloaded):
    value = [State(1.0), Pair((1,), None), collections.OrderedDict(b=1, a={"c": 2})]
    original = ft.numpy_computation(lambda: ft.MeasuredProcessOutput(*value))
    assert repr(reloaded(original)()) == repr(original())


def test_other_classes_come_back_as_structs_that_read_alike(reloaded):
    @attrs.frozen
    class Local:
        total: object

    point = collections.namedtuple("Point", "x y")
    first, second = reloaded(ft.numpy_computation(lambda: (Local(1), point(2, 3))))()
    assert (first.total, second.y, second._asdict()) == (1, 3, {"x": 2, "y": 3})


def test_a_file_depends_on_the_computation_alone(tmp_path):
    def make():
        return ft.numpy_computation(lambda x: np.ravel(x[1:]), "float32[?,?]")

    for name, computation in (("a", make()), ("b", make())):
        ft.save(computation, tmp_path / name)
    ft.save(ft.load(tmp_path / "a"), tmp_path / "c")
    (content,) = {path.read_bytes() for path in tmp_path.iterdir()}
    assert str(Path(__file__).parent).encode() not in content


def test_a_file_of_version_1_still_opens(backend):
    """It holds one round of averaging on a least-squares loss, with a rate of 0.1."""
    step = ft.load(Path(__file__).with_name("least_squares_v1.ftc"))
    x, y = np.float32([[1, 2], [3, 4], [5, 6]]), np.float32([1, 0, 2])
    weights = np.float32([0.5, -0.5])
    found = step(weights, [[{"x": x[:2], "y": y[:2]}], [{"x": x[2:], "y": y[2:]}]])
    np.testing.assert_allclose(found, weights - 0.1 * 2 * (x @ weights - y) @ x / 3, rtol=1e-6)


def test_every_param_of_every_op_can_be_stored():
    for op in OPS.values():
        if op.infer.__module__.startswith("fedtypes.core."):
            params = inspect.signature(op.infer).parameters.values()
            assert {p.name for p in params if p.kind is p.KEYWORD_ONLY} <= {*CODECS, *FUNCTIONS}, op


def test_opaque_code_is_refused_by_name(tmp_path):
    @ft.python_computation("float32", returns="float32")
    def secret_sauce(x):
        return x

    outer = ft.federated_computation(lambda x: ft.federated_map(secret_sauce, x), "{float32}@CLIENTS")
    with pytest.raises(ft.FedtypesError, match="opaque code: `secret_sauce`"):
        ft.save(outer, tmp_path / "saved.ftc")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dataset", [ft.Dataset.range(3).repeat(), ft.Dataset.range(3).shuffle(0)])
def test_a_constant_dataset_without_one_fixed_list_of_elements_is_refused(dataset, tmp_path):
    with pytest.raises(ft.FedtypesError, match="shuffled or endless"):
        ft.save(ft.numpy_computation(lambda: dataset.take(2)), tmp_path / "saved.ftc")


def test_a_failed_write_keeps_the_earlier_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "saved.ftc"
    ft.save(ft.numpy_computation(lambda: 1), path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ft.FedtypesError, match="No space left"):
        ft.save(ft.numpy_computation(lambda: 2), path)
    assert (list(tmp_path.iterdir()), ft.load(path)()) == ([path], 1)


def test_wrong_arguments_are_refused(tmp_path):
    one = ft.numpy_computation(lambda: 1)
    for call in (
        lambda: ft.save(tmp_path / "a", one),
        lambda: ft.save(ft.numpy_computation(np.tanh), tmp_path / "a"),
        lambda: ft.save(one, ""),
        lambda: ft.load(tmp_path / "missing"),
        lambda: ft.load(tmp_path),
    ):
        with pytest.raises(ft.FedtypesError):
            call()
