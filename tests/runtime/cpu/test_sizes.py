"""Sizes that are known only at run time: of arrays that kernels cannot hold, and too large for any memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops

VALUES = {"str": ["a", "bc", "d"], "float16": [1.0, 2.0, 4.0]}
USES = {
    "size": lambda v: v.shape[0],
    "range": lambda v: np.sum(ops.arange(v.shape[0])),
    "of a slice": lambda v: v[1:].shape[0],
    "of a concatenation": lambda v: np.concatenate([v, v]).shape[0],
    "lookup": lambda v: v[np.argmax(ops.arange(v.shape[0]))],
    "in a loop": lambda v: ops.scan(lambda n, _: (n + v.shape[0], None), np.int64(0), length=2)[0],
    "in a branch": lambda v: ops.cond(v.shape[0] > 2, lambda: v.shape[0], lambda: 2 * v.shape[0]),
}


def uses(v):
    return tuple(use(v) for use in USES.values())


@pytest.mark.parametrize("dtype", VALUES)
def test_the_size_of_an_array_that_stays_in_python(dtype):
    long, short = VALUES[dtype], VALUES[dtype][:2]
    of_long, of_short = (3, 3, 2, 6, long[-1], 6, 3), (2, 1, 1, 4, short[-1], 4, 4)

    def mapped(type_, send=lambda v: v):
        return ft.federated_computation(lambda v: ft.federated_map(uses, send(v)), type_)

    assert ft.numpy_computation(uses, f"{dtype}[?]")(long) == of_long
    assert mapped(f"{dtype}[?]@SERVER")(long) == of_long
    assert mapped(f"{{{dtype}[?]}}@CLIENTS")([long, short]) == [of_long, of_short]
    with ft.LocalExecutor(num_clients=2):
        assert mapped(f"{dtype}[?]@SERVER", ft.federated_broadcast)(short) == [of_short] * 2


@pytest.mark.parametrize("dtype", VALUES)
def test_such_sizes_in_aggregations_and_datasets(dtype):
    values = [np.array(VALUES[dtype][:n], dtype) for n in (3, 0, 1)]

    @ft.federated_computation(f"{{{dtype}[?]}}@CLIENTS")
    def totals(v):
        summed = ft.federated_sum(ft.federated_map(lambda v: v.shape[0], v))
        add = ft.federated_aggregate(
            v, np.int64(0), lambda n, v: n + v.shape[0], lambda a, b: a + b, lambda n: n
        )
        return summed, add

    rows = ft.numpy_computation(lambda d: d.reduce(np.int64(0), lambda n, v: n + v.shape[0]), f"{dtype}[?]*")
    assert totals(values) == (4, 4)
    assert rows(ft.Dataset.from_tensor_slices(values[0]).batch(2)) == 3


OVERFLOWS = """
import numpy as np
import fedtypes as ft

def first(shape):
    return lambda x: np.cumsum(ft.ops.ones(shape(x.shape[0])) * x[0], -1)[(0,) * len(shape(1))]

shapes = {
    "2**64 elements": lambda n: (n,) * 4,
    "2**64 bytes": lambda n: (n, n, n, 2**14),
    "2**63 bytes": lambda n: (n, n, n, 2**13),
    "a few more than 2**64": lambda n: (n * n + 1, n * n),
    "2**80 elements": lambda n: (n,) * 5,
}
x = np.ones(65536, np.int8)
for name, shape in shapes.items():
    for type_ in ("int8[?]", "int8[65536]"):
        local = lambda: ft.numpy_computation(first(shape), type_)
        mapped = lambda values: ft.federated_map(local(), values)
        placed = lambda: ft.federated_computation(mapped, ft.type_at_clients(type_))
        for call in (lambda: local()(x), lambda: placed()([x, x])):
            print(name, type_, flush=True)
            try:
                raise SystemExit(f"gave {call()}")
            except (MemoryError, ft.FedtypesError):
                pass
"""


def test_a_size_that_overflows_raises():
    """In a process of its own, which a wrong address would end."""
    root = Path(ft.__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", OVERFLOWS], cwd=root, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
