"""Accuracy against virtual time for FedAvg, FedAsync and FedBuff, on Fashion-MNIST with stragglers.

Usage: async_vs_sync.py [PLOT], which needs the extra `plot`. The data is taken from Debian's package
dataset-fashion-mnist, or else downloaded once.
"""

import sys

import numpy as np

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.learning import layers, losses, metrics, optimizers
from fedtypes.simulation import GroupDelay, LogNormalDelay

CLIENTS, IN_FLIGHT = 500, 26
DELAY = GroupDelay([LogNormalDelay(10, 0.5), LogNormalDelay(50, 0.5)], shares=[9, 1])
TARGETS = (0.75, 0.80)
SMOOTHING = 5

model = ft.learning.from_layers(
    [layers.Dense(64, activation="relu"), layers.Dense(10)],
    {"x": "float32[?,784]", "y": "int32[?]"},
    loss=losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[metrics.SparseCategoricalAccuracy()],
)
sgd = optimizers.build_sgdm(0.05)
fed_avg = algorithms.build_unweighted_fed_avg(model, sgd)
fed_async = algorithms.build_fed_async(model, sgd, 0.5)
fed_buff = algorithms.build_fed_buff(model, sgd, buffer_size=5)
evaluation = algorithms.build_centralized_evaluation(model)


def learning_curves():
    """For each algorithm, the virtual minutes, the uploads and the test accuracy at each evaluation."""
    train, test = simulation.load_fashion_mnist()
    parts = simulation.partition_dirichlet(train["y"], CLIENTS, 0.5)
    clients = simulation.ClientData.from_partition(train, parts)
    sampler = simulation.UniformSampler(CLIENTS, IN_FLIGHT)
    selection = simulation.ClientSelection(clients, sampler, batch_size=10, shuffle=True)
    test_batches = ft.Dataset.from_tensor_slices(test).batch(500)

    def curve(process, rounds, rounds_per_evaluation=1, over_selection=0.0):
        released = ft.program.MemoryReleaseManager()
        simulation.run_training_process(
            process,
            selection,
            rounds,
            lambda state: evaluation(process.get_model_weights(state), test_batches),
            rounds_per_evaluation=rounds_per_evaluation,
            metrics_managers=[released],
            clock=simulation.VirtualClock(DELAY, bandwidth=1e6, over_selection=over_selection),
        )
        rows = [row for row in released.values().values() if "evaluation/accuracy" in row]
        points = [(r["virtual_time_in_seconds"] / 60, r["uploads"], r["evaluation/accuracy"]) for r in rows]
        return np.array(points).T

    return {  # Each is evaluated after about as many uploads.
        "FedAvg": curve(fed_avg, 100),
        "FedAvg, 30% over-selection": curve(fed_avg, 200, over_selection=0.3),
        "FedAsync": curve(fed_async, 5000, 25),
        "FedBuff": curve(fed_buff, 1000, 5),
    }


def smoothed(accuracy):
    """The mean of the last few evaluations."""
    return np.array([accuracy[max(0, end - SMOOTHING) : end].mean() for end in range(1, len(accuracy) + 1)])


def reaching(target, minutes, uploads, accuracy):
    """The minutes and the uploads that it took, or NaN."""
    reached = np.flatnonzero(smoothed(accuracy) >= target)
    return (minutes[reached[0]], uploads[reached[0]]) if len(reached) else (np.nan, np.nan)


def print_table(curves):
    print("| Algorithm | Target | Virtual minutes | Times as fast as FedAvg | Uploads |")
    print("|---|---|---|---|---|")
    for target in TARGETS:
        baseline, _ = reaching(target, *curves["FedAvg"])
        for name, curve in curves.items():
            minutes, uploads = reaching(target, *curve)
            print(f"| {name} | {target:.0%} | {minutes:.1f} | {baseline / minutes:.1f} | {uploads:,.0f} |")


def draw(curves, axes):
    for name, (minutes, _, accuracy) in curves.items():
        (line,) = axes.plot(minutes, 100 * smoothed(accuracy), label=name)
        axes.plot(minutes, 100 * accuracy, color=line.get_color(), linewidth=0.6, alpha=0.25)
    axes.set(xlabel="virtual minutes", ylabel="test accuracy (%)", xlim=(0, 100), ylim=(60, 86))
    axes.set_title(f"Fashion-MNIST: {CLIENTS} clients, {IN_FLIGHT} in flight, a tenth of them stragglers")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right", frameon=False)


def main(path="async_vs_sync.png"):
    from matplotlib.figure import Figure

    curves, figure = learning_curves(), Figure((7.5, 4), layout="constrained")
    print_table(curves)
    draw(curves, figure.subplots())
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:2])
