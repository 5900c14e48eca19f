"""A user's correct code, which runs. mypy and pyright must flag no line of it."""

import collections
import dataclasses
from typing import Annotated, Any, NamedTuple, TypedDict, assert_type

import attrs
import numpy as np

import fedtypes as ft

Scalar = Annotated[ft.Array, "float32"]
Vector = Annotated[ft.Array, "float32[?]"]


class Pair(NamedTuple):
    low: Scalar
    high: Scalar


class Batch(TypedDict):
    x: Vector
    y: np.float32


@dataclasses.dataclass
class Data:
    value: Scalar


@attrs.frozen
class State:
    value: Scalar


@ft.numpy_computation
def norm(x: Vector) -> Scalar:
    return np.sqrt(np.sum(x * x) + 0.0 * x.astype(np.float32).sum())


@ft.numpy_computation(np.float32)
def halve(x: Any) -> Any:
    return x / 2


@ft.numpy_computation(ft.type_from_tensors(1.0), halve.type_signature.result)
def add(a: Any, b: Any) -> Any:
    return a + b


@ft.numpy_computation(returns="float32")
def total(batches: ft.Dataset[Batch]) -> ft.Array:
    return batches.reduce(np.float32(0), lambda state, batch: state + batch["y"])


@ft.federated_computation
def initialize() -> ft.AtServer[np.float32]:
    return ft.federated_value(0.0, ft.SERVER)


@ft.federated_computation
def pull(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> ft.AtServer[Scalar]:
    deltas = ft.federated_map(np.subtract, (x, ft.federated_broadcast(w)))
    return ft.federated_map(add, [w, ft.federated_mean(deltas, ft.federated_value(2.0, ft.CLIENTS))])


@ft.federated_computation
def spread(ends: ft.AtClients[Pair], scale: np.float32) -> ft.AtServer[Scalar]:
    assert_type(ft.federated_max(ends), ft.AtServer[Pair])
    low, high = ft.federated_min(ends.low), ft.federated_max(ends["high"])
    return ft.federated_map(lambda a, b: (b - a) * scale, (low, high))


@ft.federated_computation
def calls_others(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> tuple[ft.AtServer, ft.AtClients]:
    moved = pull(pull(initialize(), x), x=x)
    width = spread(Pair(x, x), 0.5)
    return pull((moved, x)), ft.federated_broadcast(ft.federated_map(add, (w, width)))


@ft.federated_computation
def zips_each_struct(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> Any:
    nested = {"all": {"w": w}, "one": w}
    at_server = [
        ft.federated_broadcast(ft.federated_zip(nested)),
        ft.federated_broadcast(nested),
        ft.federated_broadcast(ft.federated_zip({"all": (w, [w]), "one": w})),
        ft.federated_broadcast(ft.federated_zip(collections.OrderedDict(a=w, b=w))),
        ft.federated_broadcast(ft.federated_zip(Pair(w, w))),
        ft.federated_broadcast(ft.federated_map(lambda pair: pair, (State(w), w))),
        ft.federated_broadcast(Data(w)),
    ]
    return at_server, ft.federated_sum(State(x)), ft.federated_sum({"a": (x, x), "b": Data(x)})


@ft.federated_computation("float32@SERVER", ft.type_at_clients("int32*"))
def knows_no_placement(w: Any, data: Any) -> Any:
    doubled = ft.federated_map(add, (w, w))
    named = ft.federated_zip({"w": w})
    count = ft.federated_secure_sum(ft.sequence_sum(data), 1000)
    return ft.federated_broadcast(doubled), ft.federated_broadcast(named), count


@ft.federated_computation
def reduces(data: ft.AtClients[ft.Dataset[Scalar]]) -> ft.AtServer[Scalar]:
    sums = ft.sequence_reduce(ft.sequence_map(halve, data), 0.0, add)
    return ft.sequence_sum(ft.federated_collect(sums))


@ft.federated_computation(ft.AtClients[Scalar])
def slopes(x: ft.AtClients[Scalar]) -> ft.AtServer[Scalar]:
    def loss(w: ft.Array) -> ft.Array:
        return w * w

    return ft.federated_mean(ft.federated_map(ft.grad(loss), x))


@ft.numpy_computation
def norms(rows: Annotated[ft.Array, "float32[?,2]"]) -> Vector:
    return ft.vmap(norm)(rows)


@ft.federated_computation
def polymorphic(*values: Any, scale: float = 1.0) -> Any:
    return ft.federated_sum(values)


@ft.federated_computation
def takes_four(a: ft.AtServer, b: ft.AtClients, c: ft.Array, d: ft.AtClients | None = None) -> ft.AtServer:
    return pull(a, b)


@ft.federated_computation
def calls_loosely(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> Any:
    step = ft.federated_computation(ft.federated_sum, x.type_signature)
    step = ft.federated_computation(lambda a, b: b, w.type_signature, x.type_signature)
    chosen = [pull, step][0]
    return polymorphic(x, x), takes_four(w, x, 1, x), takes_four(w, c=2, b=x), chosen(w, x)


@ft.federated_computation
def descends(w: ft.AtServer[Scalar], x: ft.AtClients[Scalar]) -> ft.AtServer[Scalar]:
    def loss(w: ft.AtServer[Scalar]) -> ft.AtServer[Scalar]:
        return pull(ft.federated_map(halve, w), ft.federated_map(np.multiply, (x, ft.federated_broadcast(w))))

    gradient = ft.grad(loss)(w)
    ft.federated_zip(ft.value_and_grad(pull)(w, x))
    assert ft.grad(lambda a: a * a)(1.0).shape == ft.grad(np.sum)(np.ones(())).shape
    return ft.federated_map(np.subtract, (w, gradient))


def build(model: ft.learning.Model) -> ft.algorithms.LearningProcess:
    mean = ft.algorithms.aggregators.clipping_factory(1.0, ft.algorithms.aggregators.MeanFactory())
    return ft.algorithms.build_fed_sgd(model, model_aggregator=mean, client_weighting="uniform", seed=1)


def run() -> list[float]:
    process = ft.IterativeProcess(initialize, pull)
    assert pull.type_signature.parameter[1].member.shape == initialize.type_signature.result.member.shape
    assert norms([[3, 4]]).tolist() == [5]
    assert descends(5.0, [1.0, 3.0]) == 3
    state = process.next(initialize(), [1.0, 3.0])
    return [float(state), pull(state, x=np.ones(2)) + 1, norm([3, 4]), reduces([[2.0], [4.0]]), slopes([1.0])]
