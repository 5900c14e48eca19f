"""FedRecon (Singhal et al. 2021): clients keep nothing, and fit their own weights anew each time."""

from collections.abc import Iterable
from typing import Unpack

import attrs

import fedtypes as ft
from fedtypes.algorithms import (
    BuilderOptions,
    ClientRule,
    ClientTask,
    LearningProcess,
    LocalResult,
    build_algorithm,
    checks,
    takes_options,
)
from fedtypes.learning import Model, ModelWeights
from fedtypes.learning.optimizers import Optimizer


def _every_other(dataset: ft.Dataset, first: int) -> ft.Dataset:
    return dataset.enumerate().filter(lambda index, _: index % 2 == first).map(lambda _, batch: batch)


@attrs.frozen
class _FedReconRule(ClientRule):
    client_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    head_optimizer: Optimizer = attrs.field(validator=checks.optimizer)
    head: tuple[str, ...]
    head_epochs: int = attrs.field(validator=checks.integer_in(1))
    split_batches: bool

    supports_local_weights = False

    def personal_weights(self, task: ClientTask) -> ModelWeights:
        return task.train(self.head_optimizer, trainable=self.head, passes=self.head_epochs)[0].weights

    def run(self, task: ClientTask) -> LocalResult:
        support = query = task
        if self.split_batches:
            support, query = (attrs.evolve(task, dataset=_every_other(task.dataset, i)) for i in (0, 1))
        result, _ = query.train(
            self.client_optimizer, weights=self.personal_weights(support), frozen=self.head
        )
        names, start, end = task.model.weight_names, task.weights, result.weights
        shared = ft.tree_map(lambda name, old, new: old if name in self.head else new, names, start, end)
        update = ft.tree_map(
            lambda name, old, new: () if name in self.head else old - new,
            names.trainable,
            start.trainable,
            end.trainable,
        )
        return result._replace(weights=shared, update=update, num_examples=query.num_examples())


@takes_options
def build_fed_recon(
    model: Model,
    client_optimizer: Optimizer,
    server_optimizer: Optimizer | None = None,
    *,
    head: Iterable[str] | None = None,
    head_optimizer: Optimizer | None = None,
    head_epochs: int = 1,
    split_batches: bool = False,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """A client fits the `head` from its initial values on a support set, and the rest on a query set.

    It uploads the rest, and weighs by the query set. Its personal model has the head fitted to all its
    training data, so clients that never trained have one too. `build_algorithm` describes the options.

    Args:
        head: Names of weights or layers, or globs. By default the last layer.
        head_optimizer: By default `client_optimizer`, at its own rate.
        split_batches: Whether the even batches are the support set and the odd ones the query set, in which
            case a client with one batch does not count. Otherwise all data is both.
    """
    checks.require(
        isinstance(split_batches, bool), f"`split_batches` must be a bool, found {split_batches!r}"
    )
    fitter = client_optimizer if head_optimizer is None else head_optimizer
    rule = _FedReconRule(client_optimizer, fitter, checks.head_of(model, head), head_epochs, split_batches)
    return build_algorithm(model, rule, server_optimizer, **options)
