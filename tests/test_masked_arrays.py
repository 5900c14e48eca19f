"""A masked array is refused wherever arrays enter, since its hidden cells would count as data."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.learning import layers, losses
from fedtypes.simulation import ClientData

ONES = np.ones(3, np.float32)


def first(type_):
    return ft.federated_computation(lambda x: x, type_)


def predict(x):
    batch_type = {"x": "float32[?,1]", "y": "float32[?]"}
    model = ft.learning.from_layers([layers.Dense(1)], batch_type, losses.MeanSquaredError())
    return model.predict(model.initial_weights, x[:, None])


ENTRANCES = {
    "argument": lambda x: first("float32[?]")(x),
    "untyped argument": lambda x: ft.numpy_computation(lambda x: x + 1)(x),
    "rows in a list": lambda x: first("float32[?,?]")([ONES, x]),
    "cells in a list": lambda x: first("float32[?]")(list(x)),
    "cohort": lambda x: first("{float32}@CLIENTS")(x),
    "client": lambda x: first("{<a=float32[?]>}@CLIENTS")([{"a": x}]),
    "sequence": lambda x: first("float32*")(x),
    "dataset": lambda x: ft.Dataset.from_tensor_slices({"x": x}),
    "constant": lambda x: ft.numpy_computation(lambda y: y + x, "float32"),
    "placed constant": lambda x: ft.federated_computation(lambda: ft.federated_value(x, ft.SERVER)),
    "result": lambda x: ft.python_computation(lambda y: x, "float32", returns="float32[3]")(0.0),
    "op": ft.ops.softmax,
    "gradient": ft.grad(np.sum),
    "loss": lambda x: losses.MeanSquaredError()(x, ONES),
    "model": predict,
    "weights": lambda x: ft.learning.Model(
        x,
        ("float32[?,3]", "float32[?]"),
        lambda w, batch, **_: batch[0] @ w.trainable,
        losses.MeanSquaredError(),
    ),
    "client data": lambda x: ClientData.from_arrays({"x": x}, ["a", "a", "b"]),
    "client ids": lambda x: ClientData.from_arrays({"x": ONES}, x.astype(int)),
    "partition": lambda x: ClientData.from_partition({"x": ONES}, [x.astype(int)]),
    "labels": lambda x: ft.simulation.partition_dirichlet(x.astype(int), 1, 1.0, min_size=1),
}


@pytest.mark.parametrize("entrance", ENTRANCES)
def test_masked_cells_are_refused_and_a_mask_that_hides_nothing_is_not(entrance):
    with ft.LocalExecutor(backend="numpy"):
        ENTRANCES[entrance](np.ma.masked_equal(np.float32([0, 1, 2]), 9))
        with pytest.raises(ft.FedtypesError, match="masked array"):
            ENTRANCES[entrance](np.ma.masked_equal(np.float32([0, 1, 2]), 2))
