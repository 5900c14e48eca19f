"""Hierarchical FedAvg (Liu et al. 2020): edges average their own clients several times in each round."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import algorithms, trees
from fedtypes.algorithms import (
    ClientResult,
    ClientTask,
    ClientWorkProcess,
    LearningProcess,
    LocalResult,
    checks,
)
from fedtypes.learning import Model, ModelWeights, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer, build_sgdm


@attrs.frozen
class _ClientRule(algorithms.ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)

    def run(self, task: ClientTask) -> LocalResult:
        return task.train(self.client_optimizer)[0]


@attrs.frozen
class _Edges:
    num_edges: int = attrs.field(validator=checks.integer_in(1))
    edge_rounds: int = attrs.field(validator=checks.integer_in(1, 100))  # Each is a part of the graph.

    def around(self, work: ClientWorkProcess) -> ClientWorkProcess:
        """Client work that holds all but the last mean of each edge.

        A client's update is how far its edge has fallen, plus its own in the last edge round. The weighted
        mean of those is the weighted mean of the edges.
        """

        def client_work(
            state: Any, weights: Any, client_data: Any, round_num: Any, server_weights: Any
        ) -> Any:
            edge = ft.federated_map(self._checked, client_data.settings["edge"])
            state, result, metrics = work.next(state, weights, client_data, round_num, server_weights)
            falls, total = None, result
            for _ in range(self.edge_rounds - 1):
                means = self._means(result, edge)
                falls = means if falls is None else ft.federated_map(trees.add, (falls, means))
                fall = self._row_of_own_edge(falls, edge)
                start = ft.federated_map(_fallen, (weights, fall))
                state, result, later = work.next(state, start, client_data, round_num, server_weights)
                total = ft.federated_map(_plus, (result, fall))
                metrics = ft.federated_map(_latest, (metrics, later))
            return ft.MeasuredProcessOutput(state, total, metrics)

        next_fn = ft.federated_computation(client_work, work.next.type_signature.parameter)
        return ClientWorkProcess(work.initialize, next_fn, learns_from_clients=True)

    def _checked(self, edge: Any) -> Any:
        checks.require(edge.dtype.kind in "iu" and edge.ndim == 0, "the setting `edge` must be one integer")
        ft.ops.check((edge >= 0) & (edge < self.num_edges), f"`edge` must be from 0 to {self.num_edges - 1}")
        return edge.astype(np.int32)[None]

    def _means(self, result: Any, edge: Any) -> Any:
        """A row for each edge, with its clients' mean update, or zeros if they have no weight."""

        def weigh(own: ClientResult) -> Any:
            update = ModelWeights(own.update, own.non_trainable_update)
            wide = ft.tree_map(lambda x: x.astype(np.promote_types(x.dtype, np.float32)), update)
            return trees.scale(wide, own.update_weight), own.update_weight

        def accumulate(rows: Any, upload: Any) -> Any:
            return ft.tree_map(
                lambda total, x: ft.ops.scatter_add(total, upload[1], x[None]), rows, upload[0]
            )

        def report(totals: Any, weights: Any) -> Any:
            return ft.tree_map(
                lambda x: ft.ops.divide_no_nan(x, weights.reshape(-1, *[1] * (x.ndim - 1))), totals
            )

        weighted = ft.federated_map(weigh, result)
        zero = ft.tree_map(
            lambda t: ft.ops.zeros([self.num_edges, *t.shape], t.dtype), weighted.type_signature.member
        )
        return ft.federated_aggregate((weighted, edge), zero, accumulate, trees.add, report)

    def _row_of_own_edge(self, rows: Any, edge: Any) -> Any:
        last = ft.federated_value(np.int32(self.num_edges - 1), ft.SERVER)
        own = ft.federated_select(edge, last, rows, lambda rows, i: ft.tree_map(lambda x: x[i], rows))
        return ft.federated_map(
            lambda one: one.reduce(trees.zeros_like(one.element_type), lambda _, x: x), own
        )


def _fallen(weights: ModelWeights, fall: ModelWeights) -> Any:
    def lower(w: Any, x: Any) -> Any:
        if not ft.tree_leaves(x):  # It is frozen.
            return w
        return w - (x if w.dtype.kind == "f" else np.rint(x)).astype(w.dtype)

    return ft.tree_map(lower, weights, fall)


def _plus(own: ClientResult, fall: ModelWeights) -> ClientResult:
    update = ModelWeights(own.update, own.non_trainable_update)
    total = ft.tree_map(lambda x, earlier: x + earlier.astype(x.dtype), update, fall)
    return own._replace(update=total.trainable, non_trainable_update=total.non_trainable)


def _latest(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    mishaps = later.keys() & {"non_finite_clients", "attack_skipped"}
    return {name: np.maximum(earlier[name], x) if name in mishaps else x for name, x in later.items()}


def build_hierarchical_fed_avg(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    num_edges: int,
    edge_rounds: int,
    client_weighting: algorithms.ClientWeighting | str = algorithms.ClientWeighting.NUM_EXAMPLES,
    non_trainable: str = "average",
    seed: int = 0,
    client_settings: Mapping[str, Any] | None = None,
    client_learning_rate_fn: Callable[[Any], Any] | None = None,
    attack: algorithms.attacks.Attack | None = None,
) -> LearningProcess:
    """Each edge runs `edge_rounds` of FedAvg with its clients, and the server steps on the edges' mean.

    A client's setting `edge` is a number below `num_edges`, and an edge weighs as much as its clients. The
    `train` metrics are those of the last edge round, but `non_finite_clients` is the most in any. Traffic is
    that between clients and edges, and counts frozen weights in each round. Edges take plain means, so
    there is no `model_aggregator`. `build_algorithm` describes the other options.
    """
    work = algorithms.build_client_work(
        model,
        _ClientRule(client_optimizer),
        client_weighting,
        non_trainable=non_trainable,
        seed=seed,
        client_settings={"edge": np.int32, **(client_settings or {})},
        client_learning_rate_fn=client_learning_rate_fn,
        attack=attack,
    )
    weights_type: Any = weights_type_from_model(model)
    return algorithms.compose_learning_process(
        ft.numpy_computation(lambda: model.initial_weights),
        algorithms.build_broadcast_process(weights_type),
        _Edges(num_edges, edge_rounds).around(work),
        algorithms.aggregators.MeanFactory().create(weights_type.trainable, np.float32),
        algorithms.build_apply_optimizer_finalizer(server_optimizer or build_sgdm(1.0), weights_type),
    )
