"""Client work from a rule: keys, weighting, metrics and the handling of clients that diverge."""

import enum
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.aggregators import SumFactory
from fedtypes.algorithms.aggregators.factory import check_unweighted
from fedtypes.algorithms.placement import first_key, initializer, measured, named_fields, next_key
from fedtypes.algorithms.rounds.local_weights import LocalWeights
from fedtypes.algorithms.rounds.parts import ClientResult, ClientWorkProcess
from fedtypes.algorithms.rounds.rules import ClientRule, ClientTask, LocalResult, training_metrics
from fedtypes.core.checks import check_instance, check_integer
from fedtypes.core.containers import fields_of
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.language.values import is_same
from fedtypes.core.spans import return_span
from fedtypes.learning import Model, ModelWeights, weights_type_from_model


class ClientWeighting(enum.StrEnum):
    """How much a client counts. One without examples never does."""

    NUM_EXAMPLES = "num_examples"
    UNIFORM = "uniform"

    @classmethod
    def _missing_(cls, value: object) -> Any:
        raise FedtypesValueError(f'`client_weighting` must be "num_examples" or "uniform", found {value!r}')


Weighting = ClientWeighting | str | Callable[[dict[str, Any]], Any]


class ClientWorkState(NamedTuple):
    """What client work keeps at the server."""

    rule: Any
    key: Any
    metrics_aggregator: Any


def build_client_work(
    model: Model,
    rule: ClientRule,
    client_weighting: Weighting = ClientWeighting.NUM_EXAMPLES,
    *,
    non_trainable: str = "average",
    local_weights: Iterable[str] = (),
    metrics_aggregator: Any = None,
    seed: int = 0,
    per_client: bool = False,
) -> ClientWorkProcess:
    """Runs `rule` at each client. The options are those of `build_algorithm`.

    A client whose result is not finite gives zeros with weight 0, keeps its old state, and counts in no
    metric but `non_finite_clients`.
    """
    client = Client.of(model, rule, client_weighting, non_trainable, local_weights)
    check_integer("seed", seed)
    check_instance("per_client", per_client, bool)
    metrics_aggregator = SumFactory() if metrics_aggregator is None else metrics_aggregator
    check_unweighted("metrics_aggregator", metrics_aggregator)

    weights_type, data_type = weights_type_from_model(model), ft.SequenceType(model.input_type)
    rule_state = ft.numpy_computation(lambda: rule.initial_server_state(model))
    message = ft.numpy_computation(rule.message, rule_state.type_signature.result, np.int32)
    initialize_client = client.initializer()
    client_state_type = () if initialize_client is None else initialize_client.type_signature.result
    work = ft.numpy_computation(
        client.work, weights_type, data_type, np.uint64, message.type_signature.result, client_state_type
    )
    sums_type = work.type_signature.result[1]
    summer = metrics_aggregator.create(sums_type)

    def client_work(
        state: Any,
        weights: Any,
        client_data: Any,
        round_num: Any,
        server_weights: Any,
        client_states: Any = None,
    ) -> Any:
        key, now = next_key(state.key)
        sent = ft.federated_broadcast(ft.federated_map(message, (state.rule, round_num)))
        kept = ft.federated_value((), ft.CLIENTS) if client_states is None else client_states
        result, sums = ft.federated_map(work, (weights, client_data, ft.federated_split_key(now), sent, kept))
        summed = summer.next(state.metrics_aggregator, sums)
        rule_state, metrics = ft.federated_map(client.conclude, (state.rule, summed.result, server_weights))
        if per_client:
            each = ft.federated_collect(ft.federated_map(client.metrics, sums))
            metrics = {**named_fields(metrics), "per_client": each}
        return measured(ClientWorkState(rule_state, key, summed.state), result, metrics)

    initialize = initializer(
        lambda: ClientWorkState(rule_state(), first_key(seed, "clients"), summer.initialize())
    )
    types = [initialize.type_signature.result, *map(ft.type_at_clients, (weights_type, data_type))]
    types += map(ft.type_at_server, (np.int32, weights_type))
    if initialize_client is not None:
        types.append(ft.type_at_clients(client_state_type))
    return ClientWorkProcess(
        initialize,
        ft.federated_computation(client_work, *types),
        initialize_client=initialize_client,
        learns_from_clients=not (
            structs.is_empty(sums_type["report"]) or structs.is_empty(rule_state.type_signature.result)
        ),
    )


@attrs.frozen
class Client:
    """A rule with its options: all that happens on one client, and what the server makes of the sums."""

    model: Model
    rule: ClientRule
    weighting: Weighting
    averages_non_trainable: bool
    local: LocalWeights

    @staticmethod
    def of(
        model: Model,
        rule: ClientRule,
        client_weighting: Weighting,
        non_trainable: str,
        local_weights: Iterable[str] = (),
    ) -> "Client":
        """From the arguments of `build_client_work`, which it checks."""
        check_instance("model", model, Model)
        check_instance("rule", rule, ClientRule)
        if non_trainable not in ("average", "frozen"):
            raise FedtypesValueError(
                f'`non_trainable` must be "average" or "frozen", found {non_trainable!r}'
            )
        weighting = client_weighting if callable(client_weighting) else ClientWeighting(client_weighting)
        local = LocalWeights.select(model, local_weights)
        return Client(model, rule, weighting, non_trainable == "average", local)

    def initializer(self) -> Any:
        """The computation that gives a new client's state, or None."""
        state = self.rule.initial_client_state(self.model)
        if self.local.names:
            if not self.rule.supports_local_weights:
                raise FedtypesValueError(
                    "this algorithm needs all weights at the server, so none can be local"
                )
            if state is not None:
                raise FedtypesValueError(
                    "this algorithm keeps a state on each client, so of its weights none can be local",
                    hint="a rule that needs both keeps the personal weights in its `client_state`",
                )
            state = self.local.initial_state()
        return None if state is None else ft.numpy_computation(lambda: state)

    def work(self, weights: Any, dataset: Any, key: Any, message: Any, client_state: Any) -> Any:
        """The `ClientResult`, and what the server adds up besides."""
        if self.local.names:
            weights = self.local.personalize(weights, client_state)
        done = self.rule.run(ClientTask(self.model, weights, dataset, key, message, client_state))
        self._check_result(done, client_state)
        update = (
            trees.subtract(weights.trainable, done.weights.trainable) if done.update is None else done.update
        )
        fall = ft.tree_map(self._non_trainable_update, weights.non_trainable, done.weights.non_trainable)
        shared = self.local.leave_out(ModelWeights(update, fall))
        new_state = self.local.state_of(done.weights) if self.local.names else done.client_state
        weight = self._weight(done)

        metrics: dict[Any, Any] = dict(fields_of(done.metrics) or ())
        if done.num_examples is not None:  # A rule may withhold its metrics, and still have data.
            counted = ft.ops.asarray(metrics["num_examples"])
            metrics["num_examples"] = np.where(
                counted > 0, counted, ft.ops.asarray(done.num_examples).astype(counted.dtype)
            )

        has_data = metrics["num_examples"] > 0
        is_sound = trees.all_finite((update, fall, done.report, weight, new_state)) & (weight >= 0)
        counts = has_data & is_sound
        result = trees.zero_unless(counts, ClientResult(shared.trainable, weight, shared.non_trainable))
        result = result._replace(client_state=trees.where(counts, new_state, client_state))
        sums = trees.zero_unless(counts, {"metrics": metrics, "report": done.report})
        return result, {**sums, "non_finite": (has_data & ~is_sound).astype(np.int32)}

    def conclude(self, rule_state: Any, sums: Any, weights: Any) -> Any:
        """The rule's next state and the round's metrics, from the total of what `work` gave to add up."""
        new_state, more = self.rule.conclude(self.model, rule_state, sums["report"], weights)
        metrics = {**self.metrics(sums), **more}
        return trees.where(sums["metrics"]["num_examples"] > 0, new_state, rule_state), metrics

    def metrics(self, sums: Any) -> dict[str, Any]:
        """The metrics of one client's sums, or of a total. Those that the rule has added stay sums."""
        finalized = training_metrics(self.model, sums["metrics"])
        added = {name: total for name, total in sums["metrics"].items() if name not in finalized}
        return {**finalized, **added, "non_finite_clients": sums["non_finite"]}

    def _check_result(self, done: Any, client_state: Any) -> None:
        if not isinstance(done, LocalResult):
            raise FedtypesTypeError(f"`run` must return a LocalResult, found {type(done).__name__}")
        span, names = return_span(type(self.rule).run), dict(fields_of(done.metrics) or ())
        if missing := [name for name in self.model.zero_metrics() if name not in names]:
            hint = "to report none, give `task.model.zero_metrics()`, and set `num_examples`"
            raise FedtypesTypeError(f"the `metrics` of the result lack {missing}", hint=hint, span=span)
        kept = () if self.local.names else client_state
        if structs.is_empty(done.client_state) != structs.is_empty(kept):
            message, hint = (
                ("a `client_state`, and clients keep none", "define `initial_client_state`")
                if structs.is_empty(kept)
                else ("no `client_state`, and clients keep one", "return `result._replace(client_state=...)`")
            )
            raise FedtypesTypeError(f"the result of `run` has {message}", hint=hint, span=span)
        try:
            ft.tree_map(lambda *_: (), kept, done.client_state)
        except FedtypesTypeError as error:
            error.message = f"the `client_state` of the result is unlike the initial one: {error.message}"
            raise

    def _non_trainable_update(self, old: Any, new: Any) -> Any:
        if not self.averages_non_trainable or old.dtype.kind not in "iuf" or is_same(old, new):
            return ()
        return structs.difference(old, new, np.promote_types(old.dtype, np.float32))

    def _weight(self, done: LocalResult) -> Any:
        if callable(self.weighting):
            weight = self.weighting(self.model.finalize_metrics(done.metrics))
        elif self.weighting == ClientWeighting.UNIFORM:
            weight = 1
        else:
            weight = done.metrics["num_examples"] if done.num_examples is None else done.num_examples
        if not isinstance(found := ft.type_from_tensors(weight), ft.TensorType) or found.shape != ():
            raise FedtypesTypeError(f"`client_weighting` must return one number, found {found}")
        return ft.ops.asarray(weight, np.float32)
