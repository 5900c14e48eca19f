"""IFCA (Ghosh et al. 2020): several models, of which each client trains the one that fits it best."""

from collections.abc import Sequence
from typing import Any, Unpack

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    ClientWeighting,
    LearningProcess,
    LocalResult,
    aggregators,
    build_algorithm,
    checks,
    takes_options,
)
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer, build_sgdm


@attrs.frozen(eq=False)
class _IfcaRule(ClientRule):
    """The first model is the process's own. The server's state holds the trainable weights of the others."""

    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    server_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    others: tuple[Any, ...]

    supports_local_weights = False
    supports_robust_aggregation = False  # Most clients give zeros for any one model.

    def initial_server_state(self, model: Model) -> Any:
        optimizer_state = self.server_optimizer.initialize(ft.type_from_tensors(self.others))
        return {"models": self.others, "optimizer": optimizer_state}

    def message(self, server_state: Any, round_num: Any) -> Any:
        return server_state["models"]

    def _choose(self, task: ClientTask) -> tuple[Any, ModelWeights]:
        """A flag for each model, and the weights of the first that has the least loss."""
        models = [task.weights, *(ModelWeights(other, task.weights.non_trainable) for other in task.message)]
        losses = np.stack([task.model.finalize_metrics(task.evaluate(each))["loss"] for each in models])
        is_chosen = np.arange(len(models)) == np.argmin(np.where(np.isnan(losses), np.inf, losses))
        chosen = models[0]
        for index in range(1, len(models)):
            chosen = trees.where(is_chosen[index], models[index], chosen)
        return is_chosen, chosen

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        return self._choose(task)[1]

    def run(self, task: ClientTask) -> LocalResult:
        is_chosen, start = self._choose(task)
        result, _ = task.train(self.client_optimizer, weights=start)
        fall = trees.subtract(start.trainable, result.weights.trainable)
        update = tuple(trees.zero_unless(is_chosen[index], fall) for index in range(len(self.others) + 1))
        report = {"sizes": is_chosen.astype(np.int32), "weights": is_chosen * task.weight_of(result)}
        return result._replace(update=update, report=report)

    def conclude(
        self, model: Model, server_state: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, dict[str, Any]]:
        return server_state, {"cluster_sizes": report["sizes"]}

    def server_step(
        self, model: Model, server_state: Any, update: Any, report: Any, weights: ModelWeights
    ) -> tuple[Any, Any]:
        shares = ft.ops.divide_no_nan(report["weights"], np.sum(report["weights"]))
        first, *rest = (trees.divide_no_nan(mean, shares[index]) for index, mean in enumerate(update))
        stepped = self.server_optimizer.next(server_state["optimizer"], server_state["models"], tuple(rest))
        return {"models": stepped[1], "optimizer": stepped[0]}, first


@attrs.frozen
class _Clusters:
    num_clusters: int = attrs.field(validator=checks.integer_in(2))

    def shuffled(self, trainable: Any, seed: int) -> list[Any]:
        """Weights for the other clusters. Shuffled entries are another draw of their initializer."""
        random = np.random.default_rng([abs(seed), self.num_clusters])
        return [
            ft.tree_map(lambda x: random.permutation(x.ravel()).reshape(x.shape), trainable)
            for _ in range(self.num_clusters - 1)
        ]


@takes_options(client_weighting=ClientWeighting.UNIFORM)
def build_ifca(
    model: Model | Sequence[Model],
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    num_clusters: int | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """Each client trains the model with the least loss on its data, which is also its personal model.

    Each model becomes the mean of its clients' results, or stays if it has none. The metrics gain
    `cluster_sizes`. `get_model_weights` gives the first model, and `state.client_work.rule["models"]` holds
    the trainable weights of the others. `build_algorithm` describes the options.

    Args:
        model: A list of models that differ only in their initial weights. Or one, from which the others are
            made by shuffling each trainable tensor's entries: that suits random weights, not trained ones.
        num_clusters: How many to make of one model, by default 4.
    """
    models: Any = model if isinstance(model, Sequence) and model else [model]
    first, *rest = models
    weights_type = ft.learning.weights_type_from_model(first)
    if isinstance(model, Sequence):
        checks.require(num_clusters in (None, len(model)), f"there are {len(model)} models for the clusters")
        is_alike = all(ft.learning.weights_type_from_model(other) == weights_type for other in rest)
        checks.require(is_alike and len(rest) > 0, "IFCA needs two or more models with weights of one type")
        others = [other.initial_weights.trainable for other in rest]
    else:
        clusters = _Clusters(4 if num_clusters is None else num_clusters)
        others = clusters.shuffled(first.initial_weights.trainable, options.get("seed", 0))
    starts = {trees.to_vector(each).tobytes() for each in (first.initial_weights.trainable, *others)}
    hint = "give a list of models, each from its own seed"
    checks.require(len(starts) > len(others), "IFCA's models must start from different weights", hint)
    hint = "use `GroupNormalization` in place of batch normalization"
    checks.require(
        not first.statistics, f"IFCA's models cannot share the statistics {first.statistics}", hint
    )
    is_masked = isinstance(options.get("model_aggregator"), aggregators.MaskedMeanFactory)
    checks.require(not is_masked, "IFCA divides by each cluster's share itself, so its mean cannot be masked")
    optimizer = build_sgdm(1.0) if server_optimizer is None else server_optimizer
    rule = _IfcaRule(client_optimizer, optimizer, tuple(others))
    return build_algorithm(first, rule, optimizer, **options)
