"""The linear model's clients as a population, and runs of them in virtual time."""

import numpy as np

import fedtypes as ft
from fedtypes import simulation
from tests.algorithms.linear import CLIENTS


def population(clients=CLIENTS):
    """Clients with the ids "0", "1" and so on. In batches of 4, those of `CLIENTS` are as they were."""
    batches = [batch for client in clients for batch in client]
    owners = [str(index) for index, client in enumerate(clients) for batch in client for _ in batch["x"]]
    return simulation.ClientData.from_arrays(ft.tree_map(lambda *xs: np.concatenate(xs), *batches), owners)


def select(clients=CLIENTS, size=None, **options):
    sampler = size and simulation.UniformSampler(len(clients), size)
    return simulation.ClientSelection(population(clients), sampler, batch_size=4, **options)


def fixed(*seconds, **options):
    """The clock on which each client always takes its own number of seconds."""
    trace = simulation.TraceDelay({str(index): [own] for index, own in enumerate(seconds)})
    return simulation.VirtualClock(trace, **options)


def run(process, rounds, clock=None, selection=None, **options):
    """The last state, and what each round released."""
    released = ft.program.MemoryReleaseManager()
    state = simulation.run_training_process(
        process, selection or select(), rounds, metrics_managers=[released], clock=clock, **options
    )
    return state, list(released.values().values())


def column(rows, name):
    return [np.asarray(row[name]).tolist() for row in rows]
