"""CPU time to trace and to compile as a program grows. Both should grow in proportion to its size.

The kernels are in the cache, so this times the planner, the passes and the assembler, and not LLVM.
"""

import time

import numpy as np

import fedtypes as ft
from fedtypes.learning import layers, losses, optimizers


def fed_avg(tensors):
    batch = ft.parse_type("<x=float32[?,8],y=float32[?,8]>")
    stack = [layers.Dense(8, activation="relu") for _ in range(tensors // 2)]
    model = ft.learning.from_layers(stack, batch, losses.MeanSquaredError())
    return ft.algorithms.build_weighted_fed_avg(model, optimizers.build_sgdm(0.1))


def stack(values):
    return ft.numpy_computation(lambda x: np.stack([x * i for i in range(values)]), "float32[4]")


def seconds(define, size):
    start = time.process_time()
    computation = define(size)
    traced = time.process_time()
    ft.explain(computation)
    return traced - start, time.process_time() - traced


def main():
    print("| program | size | tracing | compiling |\n|---|---|---|---|")
    for define, sizes in ((fed_avg, (100, 300, 1000)), (stack, (300, 1200))):
        for size in sizes:
            seconds(define, size)  # Fills the cache.
            tracing, compiling = seconds(define, size)
            print(f"| `{define.__name__}` | {size:,} | {tracing:.2f} s | {compiling:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
