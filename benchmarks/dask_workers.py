"""The speed of two one-thread Dask workers, as a share of that of two local devices.

Usage: python benchmarks/dask_workers.py [WORKLOAD ...] [--seconds 1.5] [--rounds 5]
"""

import argparse
import math
import statistics
import time

import distributed
import models
import numpy as np
from workloads import WORKLOADS

import fedtypes as ft


def timed_round(executor, process, state, cohort):
    started = time.perf_counter()
    with executor:
        weights = process.get_model_weights(process.next(state, cohort).state)
    return time.perf_counter() - started, weights


def compare(client, workload, seconds, rounds):
    """Each client trains for as many epochs as make a local round last `seconds`."""
    local, cluster = ft.LocalExecutor(devices=2), ft.DaskExecutor(client)
    cohort = models.datasets(workload)
    process = models.fed_avg(workload, cohort)
    state = models.first_state(process, workload)
    epochs = math.ceil(seconds / min(timed_round(local, process, state, cohort)[0] for _ in range(3)))
    cohort = [dataset.repeat(epochs) for dataset in cohort]
    pairs = []
    for _ in range(1 + rounds):  # The first round sends the data.
        (here, expected), (there, found) = (timed_round(x, process, state, cohort) for x in (local, cluster))
        ft.tree_map(np.testing.assert_array_equal, found, expected)
        pairs.append((here, there))
    here, there = map(statistics.median, zip(*pairs[1:]))
    print(f"{workload.name:10}{epochs:7}{here:9.3f}{there:9.3f}{pairs[0][1]:14.3f}{here / there:7.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "cnn", "lstm"])
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            processes=True,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        print(f"{'workload':10}{'epochs':>7}{'local s':>9}{'Dask s':>9}{'first Dask s':>14}{'ratio':>7}")
        for name in args.workloads:
            compare(client, WORKLOADS[name], args.seconds, args.rounds)


if __name__ == "__main__":
    main()
