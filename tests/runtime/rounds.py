"""Computations and cohorts that the runtime's tests share, so that they compile few kernels."""

import tracemalloc
from collections.abc import Sequence

import numpy as np

import fedtypes as ft

ROWS = np.random.default_rng(0).normal(size=(4000, 3)).astype(np.float32)
WEIGHTS = np.array([0.5, -1, 2], np.float32)
WIDE = 50_000


def local_steps(weights, rate, dataset):
    """Gradient steps on the squares of `rows @ weights`. It also runs on ordinary arrays."""
    return dataset.reduce(weights, lambda w, rows: w - rate * np.mean(rows * (rows @ w)[:, None], axis=0))


@ft.federated_computation("float32[3]@SERVER", "float32@SERVER", "{float32[?,3]*}@CLIENTS")
def train(weights, rate, datasets):
    sent = ft.federated_broadcast(weights), ft.federated_broadcast(rate)
    return ft.federated_mean(ft.federated_map(ft.numpy_computation(local_steps), (*sent, datasets)))


@ft.federated_computation("{float32[?]}@CLIENTS")
def centered(values):
    """Each client's doubled values are kept across a broadcast, and then returned."""
    doubled = ft.federated_map(ft.numpy_computation(lambda x: 2 * x), values)
    totals = ft.federated_map(ft.numpy_computation(lambda x: np.sum(x)), doubled)
    mean = ft.federated_broadcast(ft.federated_mean(totals))
    return ft.federated_map(ft.numpy_computation(lambda x, mean: x - mean), (doubled, mean)), totals


def dataset(position, batch_size=4, rows=ROWS):
    start = position % 3000
    return ft.Dataset.from_tensor_slices(rows[start : start + position % 11]).batch(batch_size)


def datasets(count, batch_size=4, rows=ROWS):
    return [dataset(position, batch_size, rows) for position in range(count)]


class Lazy(Sequence):
    """A cohort whose items `make` gives. It takes no slices."""

    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        return self.make(range(self.count).index(position))


def summed(function, member="int32"):
    """The sum over the clients of a Python function."""
    opaque = ft.python_computation(function, member, returns="int32")
    return ft.federated_computation(
        lambda values: ft.federated_sum(ft.federated_map(opaque, values)), f"{{{member}}}@CLIENTS"
    )


def bits(value):
    return [
        (np.asarray(leaf).dtype, np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in ft.tree_leaves(value)
    ]


def peak_bytes(function, *args):
    tracemalloc.start()
    try:
        with ft.LocalExecutor(devices=2):
            function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def spread(x):
    return x * ft.ops.arange(WIDE).astype(np.float32)
