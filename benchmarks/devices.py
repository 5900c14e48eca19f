"""What a second device gives: on many clients, and as a mesh on one large client or at the server."""

import dataclasses

import models
from timing import alternate
from workloads import WORKLOADS

import fedtypes as ft


def compare(title, call, **options):
    def on(executor):
        with executor:
            call()

    one, two = ft.LocalExecutor(1), ft.LocalExecutor(2, **options)
    seconds = alternate({"one": lambda: on(one), "two": lambda: on(two)})
    print(f"| {title} | {1e3 * seconds['one']:.1f} ms | {1e3 * seconds['two']:.1f} ms "
          f"| {seconds['one'] / seconds['two']:.2f} |", flush=True)  # fmt: skip


def one_round(workload):
    clients = models.datasets(workload)
    process = models.fed_avg(workload, clients)
    state = models.first_state(process, workload)
    return lambda: process.next(state, clients)


def evaluation(workload):
    (dataset,) = models.datasets(workload)
    evaluate = ft.algorithms.build_centralized_evaluation(models.model(workload, dataset.element_type))
    weights = ft.learning.ModelWeights(tuple(workload.initial_weights()), ())
    return lambda: evaluate(weights, dataset)


print("| work | one device | two | times as fast |\n|---|---|---|---|")
for name in ("swarm", "softmax", "mlp", "cnn", "lstm"):
    compare(f"a round of `{name}`", one_round(WORKLOADS[name]))
for name, examples in (("mlp", 10_000), ("cnn", 2000), ("lstm", 512)):
    alone = dataclasses.replace(WORKLOADS[name], clients=1, mean_examples=examples)
    for size in (alone.batch_size, 128):
        batched = dataclasses.replace(alone, batch_size=size)
        compare(
            f"one `{name}` client, batches of {size}, on a mesh", one_round(batched), client_mesh=ft.Mesh(2)
        )
    compare(f"centralized evaluation of `{name}`, on a mesh", evaluation(batched), server_mesh=ft.Mesh(2))
