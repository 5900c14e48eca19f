"""A client's task under DP-SGD, and the proof that a rule learns of the examples in no other way."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.algorithms.privacy.dp_sgd import DPSGD, ExampleMechanism, noisy_gradients
from fedtypes.algorithms.rounds.settings import AMOUNTS_OF_WORK
from fedtypes.algorithms.rounds.task import ClientTask, LocalResult, key_of_next_pass
from fedtypes.core.analysis.dependence import sources_in
from fedtypes.core.graph.builder import innermost_scope
from fedtypes.learning import BatchOutput, ModelWeights


def _fields(task: ClientTask) -> dict[str, Any]:
    return {field.name: getattr(task, field.name) for field in attrs.fields(ClientTask)}


@attrs.frozen
class PrivateTask(ClientTask):
    """All its gradients are those of DP-SGD."""

    dp_sgd: DPSGD = attrs.field(kw_only=True)

    @staticmethod
    def of(dp_sgd: DPSGD, task: ClientTask) -> "PrivateTask":
        return PrivateTask(**_fields(task), dp_sgd=dp_sgd)

    def gradients(
        self, weights: ModelWeights, batch: Any, key: Any, **options: Any
    ) -> tuple[BatchOutput, Any]:
        def plain(batch: Any, key: Any) -> tuple[BatchOutput, Any]:
            return ClientTask.gradients(self, weights, batch, key, **options)

        return noisy_gradients(self.dp_sgd, plain, self.model, weights, batch, key)

    def full_gradient(self) -> LocalResult:
        # If two passes had the same noise, their difference would have none.
        return ClientTask.full_gradient(attrs.evolve(self, key=key_of_next_pass(self.key)))

    def _count_rows(self, batch: Any) -> Any:
        return self.dp_sgd.batch_size


@attrs.define
class _Audit:
    """What a rule has done with the task `given`. `protected` stands for the data behind DP-SGD's noise."""

    given: ClientTask
    protected: ft.Dataset
    scope: Any = attrs.field(factory=innermost_scope)
    passes: int = 0
    flaws: list[str] = attrs.field(factory=list)


@attrs.frozen
class _AuditedTask(ClientTask):
    """Trains on other data than it shows. So whatever depends on `dataset` has gone around the noise."""

    audit: _Audit = attrs.field(kw_only=True)

    def train(
        self, *args: Any, passes: Any = 1, steps: Any = None, **options: Any
    ) -> tuple[LocalResult, Any]:
        task = self._protected(passes if steps is None else None)
        result, state = task.train(*args, passes=passes, steps=steps, **options)
        return self._with_exact_metrics(result), state

    def full_gradient(self) -> LocalResult:
        return self._with_exact_metrics(self._protected(1).full_gradient())

    def num_examples(self) -> Any:
        return ft.ops.asarray(1, np.int64)

    def _protected(self, passes: Any) -> ClientTask:
        audit = self.audit
        if isinstance(passes, int | np.integer) and innermost_scope() is audit.scope:
            audit.passes += int(passes)
        else:
            audit.flaws.append("the rule's passes over the data cannot be counted before it runs")
        if self.key is not audit.given.key:
            audit.flaws.append("the rule trains with a key of its own, so its noise may repeat")
        if any(self.settings.get(name) is not audit.given.settings.get(name) for name in AMOUNTS_OF_WORK):
            audit.flaws.append("the rule changes the client's `epochs` or `steps`, by which it is accounted")
        dataset = audit.protected if self.dataset is audit.given.dataset else self.dataset
        return attrs.evolve(ClientTask(**_fields(self)), dataset=dataset)

    def _with_exact_metrics(self, result: LocalResult) -> LocalResult:
        return result._replace(metrics=self.evaluate() | {"num_examples": self.num_examples()})


def audit(
    dp_sgd: DPSGD, work: Callable[..., Any], batches_type: ft.Type, *types: ft.Type
) -> ExampleMechanism:
    """The mechanism of a client's `work(*arguments, adapt)`, which gives all that steers training.

    `adapt` must get the client's task before the rule does.
    """
    audits: list[_Audit] = []

    def traced(batches: ft.Dataset, arguments: Any) -> Any:
        def adapt(task: ClientTask) -> ClientTask:
            audits.append(_Audit(attrs.evolve(task, dataset=batches), task.dataset))
            return _AuditedTask(**_fields(audits[-1].given), audit=audits[-1])

        return work(*arguments, adapt)

    graph = ft.numpy_computation(traced, batches_type, types)._graph
    (done,) = audits
    if any(sources_in(graph, [1] + [0] * (len(graph.params) - 1))):
        done.flaws.append("the rule also learns from the clients' examples or losses without noise")
    return ExampleMechanism(dp_sgd, done.passes, tuple(dict.fromkeys(done.flaws)))
