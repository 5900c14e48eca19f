"""Time and peak memory of one round as the cohort grows. Each size runs in a process of its own."""

import collections.abc
import dataclasses
import json
import sys
import time

import models
from peers import run
from workloads import WORKLOADS, peak_mb

import fedtypes as ft


class Slices(collections.abc.Sequence):
    """Clients that are made on demand, as slices of one shared array."""

    def __init__(self, workload, count):
        pool = dataclasses.replace(workload, clients=1, mean_examples=10 * workload.mean_examples)
        ((self.x, self.y),) = pool.client_examples()
        self.workload, self.count = workload, count

    def __len__(self):
        return self.count

    def __getitem__(self, position):
        size = self.workload.mean_examples
        rows = slice(start := position % (len(self.y) - size), start + size)
        return ft.Dataset.from_tensor_slices({"x": self.x[rows], "y": self.y[rows]}).batch(
            self.workload.batch_size
        )


def one_round(workload, count):
    clients = Slices(workload, count)
    process = models.fed_avg(workload, clients)
    state = models.first_state(process, workload)
    process.next(state, [clients[0]])
    start = time.perf_counter()
    process.next(state, clients)
    print(json.dumps({"seconds": time.perf_counter() - start, "peak_mb": peak_mb()}))


def main():
    print("| model | clients | round | peak memory |\n|---|---|---|---|")
    for name, counts in (("swarm", (100_000, 1_000_000)), ("mlp", (20, 2000))):
        run("fedtypes", "cohorts.py", name, 1)  # Fills the cache, since compiling takes memory too.
        for count in counts:
            (found,) = run("fedtypes", "cohorts.py", name, count)
            print(f"| `{name}` | {count:,} | {found['seconds']:.2f} s | {found['peak_mb']} MB |", flush=True)


if __name__ == "__main__":
    one_round(WORKLOADS[sys.argv[1]], int(sys.argv[2])) if sys.argv[1:] else main()
