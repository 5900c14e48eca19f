"""The time of a round of other algorithms, and of a hand-written FedAvg, over that of the built-in FedAvg."""

import models
import numpy as np
from timing import alternate
from workloads import WORKLOADS

import fedtypes as ft
from fedtypes.algorithms import aggregators
from fedtypes.learning import optimizers


def one_round(process, workload, *arguments):
    state = models.first_state(process, workload)
    return lambda: process.next(state, *arguments)


def hand_written(workload, clients):
    """The program of the README."""
    weights = dict(zip("wb", workload.initial_weights()))
    weights_type, batch_type = ft.type_from_tensors(weights), clients[0].element_type

    def loss(weights, batch):
        log_p = ft.ops.log_softmax(batch["x"] @ weights["w"] + weights["b"])
        return -np.mean(np.sum(ft.ops.one_hot(batch["y"], workload.classes) * log_p, axis=1))

    @ft.numpy_computation(weights_type, batch_type)
    def sgd_step(weights, batch):
        return ft.tree_map(
            lambda w, g: w - workload.learning_rate * g, weights, ft.grad(loss)(weights, batch)
        )

    @ft.federated_computation(weights_type, ft.SequenceType(batch_type))
    def train(weights, dataset):
        return ft.sequence_reduce(dataset, weights, sgd_step)

    @ft.federated_computation(
        ft.type_at_server(weights_type), ft.type_at_clients(ft.SequenceType(batch_type))
    )
    def fed_avg(weights, datasets):
        return ft.federated_mean(ft.federated_map(train, (ft.federated_broadcast(weights), datasets)))

    return {"FedAvg by hand": lambda: fed_avg(weights, clients)}


def baselines(workload, clients):
    model, sgd = models.model(workload, clients[0].element_type), models.client_optimizer(workload)
    norm = aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.8, 0.2)
    clipping = aggregators.clipping_factory(norm, aggregators.MeanFactory())
    fed_adam = ft.algorithms.build_weighted_fed_avg(
        model, sgd, optimizers.build_adam(0.01), model_aggregator=clipping
    )
    scaffold = ft.algorithms.build_scaffold(model, sgd)
    return {
        "FedAdam with adaptive clipping": one_round(fed_adam, workload, clients),
        "FedProx": one_round(ft.algorithms.build_weighted_fed_prox(model, 0.01, sgd), workload, clients),
        "SCAFFOLD": one_round(scaffold, workload, clients, [scaffold.initialize_client() for _ in clients]),
    }


print("| algorithm | workload | round | times FedAvg's |\n|---|---|---|---|")
for name, others in (("softmax", hand_written), ("mlp", baselines)):
    workload = WORKLOADS[name]
    clients = models.datasets(workload)
    fed_avg = one_round(models.fed_avg(workload, clients), workload, clients)
    seconds = alternate({"FedAvg": fed_avg, **others(workload, clients)})
    for algorithm, time in seconds.items():
        print(f"| {algorithm} | `{name}` | {1e3 * time:.1f} ms | {time / seconds['FedAvg']:.2f} |")
