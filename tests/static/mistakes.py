"""A user's mistakes. mypy and pyright must flag each line that ends in `# wrong`, and no other."""

from typing import Annotated, Any

import numpy as np

import fedtypes as ft
from fedtypes.algorithms import aggregators

Scalar = Annotated[ft.Array, "float32"]


@ft.numpy_computation
def square(x: Scalar) -> Scalar:
    return x * x


@ft.federated_computation
def mean_square(x: ft.AtClients[Scalar]) -> ft.AtServer[Scalar]:
    return ft.federated_mean(ft.federated_map(square, x))


@ft.federated_computation("float32@SERVER", "{float32}@CLIENTS")
def pull(w: ft.AtServer[ft.Array], x: ft.AtClients[ft.Array]) -> ft.AtServer[ft.Array]:
    return ft.federated_mean(ft.federated_map(np.subtract, (x, ft.federated_broadcast(w))))


def misplaces_arguments(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> None:
    ft.federated_sum(w)  # wrong
    ft.federated_min(w)  # wrong
    ft.federated_max((x, w))  # wrong
    ft.federated_mean({"w": w})  # wrong
    ft.federated_mean(x, weight=w)  # wrong
    ft.federated_collect(w)  # wrong
    ft.federated_aggregate(w, 0.0, np.add, np.add, np.negative)  # wrong
    ft.federated_aggregate(x, w, np.add, np.add, np.negative)  # wrong
    ft.federated_secure_sum(x, w)  # wrong
    ft.federated_secure_sum_bitwidth(w, 8)  # wrong
    ft.federated_secure_modular_sum(w, 8)  # wrong
    ft.federated_broadcast(x)  # wrong
    ft.federated_broadcast(0.1)  # wrong
    ft.federated_split_key(x)  # wrong
    ft.federated_value(w, ft.CLIENTS)  # wrong
    ft.federated_select(w, w, w, np.take)  # wrong
    ft.federated_secure_select(x, w, x, np.take)  # wrong
    ft.federated_gossip(x, x, w)  # wrong
    ft.sequence_reduce(x, w, np.add)  # wrong


def mixes_placements(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> None:
    ft.federated_map(np.subtract, (x, w))  # wrong
    ft.federated_map(np.subtract, (x, 0.1))  # wrong
    ft.federated_zip([x, w])  # wrong
    ft.federated_zip({"x": x, "w": w})  # wrong
    ft.federated_zip((x, (x, w)))  # wrong


def misplaces_results(w: Any, x: Any) -> None:
    mean, sent = ft.federated_mean(x), ft.federated_broadcast(w)
    ft.federated_sum(mean)  # wrong
    ft.federated_broadcast(sent)  # wrong
    ft.federated_map(np.subtract, (sent, mean))  # wrong
    ft.federated_broadcast(ft.federated_map(square, sent))  # wrong
    ft.federated_broadcast(ft.federated_map(np.subtract, (x, sent)))  # wrong
    ft.federated_mean(x, weight=ft.federated_sum(x))  # wrong
    ft.federated_secure_sum(ft.federated_value(1, ft.SERVER), 1)  # wrong
    ft.federated_broadcast(ft.federated_eval(lambda: 1, ft.CLIENTS))  # wrong
    ft.federated_broadcast(ft.sequence_sum(sent))  # wrong
    ft.federated_sum(ft.federated_zip({"mean": mean}).mean)  # wrong
    ft.federated_broadcast(sent["field"])  # wrong
    first, _ = mean
    ft.federated_sum(first)  # wrong


def computes_with_placed_values(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> None:
    print(w / 2)  # wrong
    print(2 * x)  # wrong
    print(w < w)  # wrong
    print(float(w))  # wrong
    print(np.sum(x))  # wrong


def miscalls_computations(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> None:
    square(x)  # wrong
    mean_square(w)  # wrong
    pull(x, w)  # wrong
    ft.federated_sum(mean_square(x))  # wrong
    ft.federated_sum(pull(w, x=x))  # wrong


def misplaces_gradients(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> None:
    ft.grad(mean_square)(x)  # wrong
    ft.federated_sum(ft.grad(pull)(w, x))  # wrong
    ft.federated_sum(ft.value_and_grad(lambda w: pull(w, x))(w)[1])  # wrong


@ft.federated_computation
def forgets_to_aggregate(x: ft.AtClients[Scalar]) -> ft.AtServer[Scalar]:
    return ft.federated_map(square, x)  # wrong


def misspells(x: ft.Array, model: ft.learning.Model) -> None:
    print(ft.federated_summ)  # wrong
    print(ft.algorithms.build_fed_average)  # wrong
    print(square.type_signatur)  # wrong
    print(pull.type_signatur)  # wrong
    print(ft.python_computation(abs, "int32", returns="int32").type_signatur)  # wrong
    print(aggregators.clipping_factory(1.0, aggregators.SumFactory()).creat)  # wrong
    ft.algorithms.build_fed_sgd(model, sed=1)  # wrong
    ft.algorithms.build_fed_sgd(model, model_aggregator="mean")  # wrong
    print(x.shap)  # wrong
    print(ft.algorithms.build_fed_sgd(model).nxt)  # wrong
