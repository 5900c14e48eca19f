"""The examples a second that FedBuff and FedAsync train on `mlp`, clock and all, over those of FedAvg."""

import itertools
import statistics
import time

import models
import numpy as np
from workloads import WORKLOADS

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.runtime.cpu.native.target import count_cores
from fedtypes.simulation.training.trainers.kinds import trainer_for

UPLOADS, TURNS = 40, 15  # The algorithms take turns of so many uploads.

workload = WORKLOADS["mlp"]
x, y = zip(*workload.client_examples())
owners = np.repeat(range(len(y)), list(map(len, y)))
data = simulation.ClientData.from_arrays({"x": np.concatenate(x), "y": np.concatenate(y)}, owners)
selection = simulation.ClientSelection(data, batch_size=workload.batch_size)
model, sgd = models.model(workload, selection.element_type), models.client_optimizer(workload)


def fed_avg():
    """The examples of each round, with no loop or clock around it."""
    process, clients = algorithms.build_weighted_fed_avg(model, sgd), list(selection(0))
    state = process.initialize()
    while True:
        state, metrics = process.next(state, clients)
        yield metrics["train"]["num_examples"]


def on_clock(process):
    trainer = trainer_for(process, selection, simulation.VirtualClock(simulation.LogNormalDelay()))
    return (trainer.step(n)["train"]["num_examples"] for n in itertools.count(1))


def examples_a_second(rounds, count):
    start = time.perf_counter()
    return sum(itertools.islice(rounds, count)) / (time.perf_counter() - start)


print("| algorithm | devices | examples a second | of FedAvg's |\n|---|---|---|---|")
for devices in sorted({1, count_cores()}):
    with ft.LocalExecutor(devices=devices):
        runs = {
            "FedAvg": (fed_avg(), UPLOADS // workload.clients),
            "FedBuff, buffer of 10": (on_clock(algorithms.build_fed_buff(model, sgd)), UPLOADS // 10),
            "FedBuff, buffer of 5": (
                on_clock(algorithms.build_fed_buff(model, sgd, buffer_size=5)),
                UPLOADS // 5,
            ),
            "FedAsync": (on_clock(algorithms.build_fed_async(model, sgd)), UPLOADS),
        }
        turns = [{name: examples_a_second(*run) for name, run in runs.items()} for _ in range(TURNS + 1)]
    speeds = {name: statistics.median(turn[name] for turn in turns[1:]) for name in runs}
    for name, speed in speeds.items():
        print(f"| {name} | {devices} | {speed:,.0f} | {speed / speeds['FedAvg']:.0%} |")
