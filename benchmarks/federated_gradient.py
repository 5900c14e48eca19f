"""Time and peak memory of the gradient of a round of FedAvg, beside those of the round alone.

The function is the loss of the averaged model, and the gradient is for the first weights and the clients'
rate. Each line runs in a process of its own.
"""

import dataclasses
import json
import sys
import time

import models
from cohorts import Slices
from peers import run
from workloads import WORKLOADS, peak_mb

import fedtypes as ft
from fedtypes.learning import ModelWeights, optimizers


def loss_after_round(model):
    def train(trainable, rate, dataset):
        optimizer = optimizers.build_sgdm(rate)

        def step(state, batch):
            return optimizer.next(*state, model.loss_and_gradients(ModelWeights(state[1], ()), batch)[1])

        return dataset.reduce((optimizer.initialize(ft.type_from_tensors(trainable)), trainable), step)[1]

    def total_loss(trainable, dataset):
        weights = ModelWeights(trainable, ())
        return dataset.reduce(0.0, lambda total, x: total + model.evaluate(weights, x, training=False).loss)

    def function(parameters, datasets):
        averaged = ft.federated_mean(ft.federated_map(train, (*ft.federated_broadcast(parameters), datasets)))
        return ft.federated_mean(ft.federated_map(total_loss, (ft.federated_broadcast(averaged), datasets)))

    return function


def one_call(workload, count, is_gradient):
    workload = dataclasses.replace(
        workload, mean_examples=3 * workload.batch_size
    )  # Each client takes three steps.
    clients, parameters = Slices(workload, count), (tuple(workload.initial_weights()), workload.learning_rate)
    function = loss_after_round(models.model(workload, clients[0].element_type))
    computation = ft.federated_computation(
        ft.value_and_grad(function) if is_gradient else function,
        ft.type_at_server(ft.type_from_tensors(parameters)),
        ft.type_at_clients(clients[0].type_signature),
    )
    computation(parameters, [clients[0]])
    start = time.perf_counter()
    computation(parameters, clients)
    print(json.dumps({"seconds": time.perf_counter() - start, "peak_mb": peak_mb()}))


def main():
    print("| model | clients | computes | time | peak memory |\n|---|---|---|---|---|")
    for name in ("softmax", "mlp"):
        for what in ("value", "gradient"):
            run(
                "fedtypes", "federated_gradient.py", name, 1, what
            )  # Fills the cache, since compiling takes memory too.
            for count in (100, 10_000):
                (found,) = run("fedtypes", "federated_gradient.py", name, count, what)
                print(
                    f"| `{name}` | {count:,} | {what} | {found['seconds']:.2f} s | {found['peak_mb']} MB |",
                    flush=True,
                )


if __name__ == "__main__":
    one_call(WORKLOADS[sys.argv[1]], int(sys.argv[2]), sys.argv[3] == "gradient") if sys.argv[1:] else main()
