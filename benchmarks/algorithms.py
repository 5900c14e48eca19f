"""The time of a round of other algorithms, and of a hand-written FedAvg, over that of the built-in FedAvg.

An algorithm that makes more passes over the data is also held to the time of those passes alone: so many
rounds of FedAvg for the ones that train, and so many evaluations for the ones that only predict.
"""

import functools

import models
import numpy as np
from timing import alternate
from workloads import WORKLOADS

import fedtypes as ft
from fedtypes import algorithms
from fedtypes.algorithms import aggregators, attacks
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


def clipped_fed_adam(model, sgd):
    norm = aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.8, 0.2)
    clipping = aggregators.clipping_factory(norm, aggregators.MeanFactory())
    return algorithms.build_weighted_fed_avg(
        model, sgd, optimizers.build_adam(0.01), model_aggregator=clipping
    )


def fed_avg_with(**options):
    return functools.partial(algorithms.build_weighted_fed_avg, **options)


def with_settings(process, clients):
    """The cohort, in which every fifth client is hostile, or is on the same edge."""
    wanted = process.next.type_signature.parameter[1].member
    if isinstance(wanted, ft.SequenceType):
        return clients
    ((name, type_),) = wanted["settings"].items()
    values = np.arange(len(clients)) % 5 if name == "edge" else np.arange(len(clients)) % 5 == 0
    return [
        algorithms.ClientInput(data, {name: value.astype(type_.dtype)})
        for data, value in zip(clients, values)
    ]


# Each builder, with its passes that train and those that only predict.
BASELINES = {
    "FedAdam with adaptive clipping": (clipped_fed_adam, 1, 0),
    "FedProx": (lambda model, sgd: algorithms.build_weighted_fed_prox(model, 0.01, sgd), 1, 0),
    "SCAFFOLD": (algorithms.build_scaffold, 1, 0),
    "FedNova": (algorithms.build_fed_nova, 1, 0),
    "FedDyn": (lambda model, sgd: algorithms.build_fed_dyn(model, sgd, num_clients=100), 1, 0),
    "q-FedAvg": (lambda model, sgd: algorithms.build_q_fed_avg(model, 0.01), 1, 1),
    "MOON": (algorithms.build_moon, 1, 2),
    "Ditto": (algorithms.build_ditto, 2, 0),
    "FedRep": (algorithms.build_fed_rep, 2, 0),
    "FedRecon": (algorithms.build_fed_recon, 2, 0),
    "Per-FedAvg": (algorithms.build_per_fed_avg, 1, 0),
    "pFedMe": (algorithms.build_pfedme, 5, 0),
    "IFCA": (algorithms.build_ifca, 1, 4),
    "FedSAM": (algorithms.build_fed_sam, 2, 0),
    "FedLC": (algorithms.build_fed_lc, 1, 0),
    "Top-k with error feedback": (functools.partial(algorithms.build_top_k_fed_avg, fraction=0.01), 1, 0),
    "Hierarchical FedAvg": (
        functools.partial(algorithms.build_hierarchical_fed_avg, num_edges=5, edge_rounds=2),
        2,
        0,
    ),
    "A Little Is Enough": (fed_avg_with(attack=attacks.ALittleIsEnough()), 1, 0),
    "Model replacement": (fed_avg_with(attack=attacks.ModelReplacement(target=0)), 1, 0),
    "Geometric median": (fed_avg_with(model_aggregator=aggregators.GeometricMedianFactory()), 1, 0),
    "Centered clipping": (fed_avg_with(model_aggregator=aggregators.CenteredClippingFactory(1.0)), 1, 0),
    "Local training": (algorithms.build_local_training, 1, 0),
}


def baselines(workload, clients):
    model, sgd = models.model(workload, clients[0].element_type), models.client_optimizer(workload)
    evaluate = algorithms.build_fed_eval(model)
    rounds = {"Evaluation": lambda: evaluate(model.initial_weights, clients)}
    for name, (build, *_) in BASELINES.items():
        process = build(model, sgd)
        kept = [[process.initialize_client() for _ in clients]] if process.initialize_client else []
        rounds[name] = one_round(process, workload, with_settings(process, clients), *kept)
    return rounds


def main():
    print("| algorithm | workload | round | times FedAvg's | times its passes' |\n|---|---|---|---|---|")
    for name, others in (("softmax", hand_written), ("mlp", baselines)):
        workload = WORKLOADS[name]
        clients = models.datasets(workload)
        fed_avg = one_round(models.fed_avg(workload, clients), workload, clients)
        seconds = alternate({"FedAvg": fed_avg, **others(workload, clients)})
        base, evaluation = seconds["FedAvg"], seconds.pop("Evaluation", 0)
        for algorithm, time in seconds.items():
            _, training, predicting = BASELINES.get(algorithm, (None, 1, 0))
            ratios = time / base, time / (training * base + predicting * evaluation)
            print(f"| {algorithm} | `{name}` | {1e3 * time:.1f} ms | {ratios[0]:.2f} | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
