import tracemalloc

import numpy as np

import fedtypes as ft


def test_the_evaluator_frees_a_value_after_its_last_use():
    @ft.numpy_computation("float32[250000]")
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    zeros = np.zeros(250_000, np.float32)
    with ft.LocalExecutor(backend="numpy"):
        tracemalloc.start()
        result = chain(zeros)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result == 20).all() and peak < 4 * zeros.nbytes
