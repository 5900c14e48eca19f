"""A rule on one client: its task, its upload and its metrics, also if it is empty or diverges."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import numpy as np

import fedtypes as ft
from fedtypes import trees
from fedtypes.algorithms import structs
from fedtypes.algorithms.attacks import Attack
from fedtypes.algorithms.attacks.roles import HOSTILE, check_reach, forged, poisoned, with_role
from fedtypes.algorithms.privacy.dp_sgd import DPSGD, ExampleMechanism, check_model
from fedtypes.algorithms.rounds.local_weights import LocalWeights
from fedtypes.algorithms.rounds.parts import ClientResult
from fedtypes.algorithms.rounds.preprocessing import Preprocessing
from fedtypes.algorithms.rounds.private_tasks import PrivateTask, audit
from fedtypes.algorithms.rounds.rules import ClientRule, defines
from fedtypes.algorithms.rounds.settings import ClientInput, Settings, to_setting_types
from fedtypes.algorithms.rounds.task import ClientTask, LocalResult, training_metrics
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.checks import check_function, check_instance
from fedtypes.core.containers import fields_of
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, error_prefix
from fedtypes.core.language.values import is_same
from fedtypes.core.spans import return_span
from fedtypes.learning import Model, ModelWeights


@attrs.frozen
class Client:
    """A rule with its options: all that happens on one client, and what the server makes of the sums."""

    model: Model
    rule: ClientRule
    weighting: Weighting
    averages_non_trainable: bool
    local: LocalWeights
    settings: Mapping[str, ft.Type]
    learning_rate_fn: Callable[[Any], Any] | None
    attack: Attack | None
    dp_sgd: DPSGD | None
    preprocessing: Preprocessing

    @staticmethod
    def of(
        model: Model,
        rule: ClientRule,
        client_weighting: Weighting,
        non_trainable: str,
        local_weights: Iterable[str] = (),
        *,
        client_settings: Mapping[str, Any] | None = None,
        client_learning_rate_fn: Callable[[Any], Any] | None = None,
        attack: Attack | None = None,
        dp_sgd: DPSGD | None = None,
        dataset_preprocess_comp: ft.Computation | None = None,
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
        if client_learning_rate_fn is not None:
            hint = "`ft.learning.optimizers` has schedules; a constant rate belongs in the optimizer"
            check_function("client_learning_rate_fn", client_learning_rate_fn, "the round's number", hint)
        settings = with_role(to_setting_types(client_settings), attack)
        if dp_sgd is not None:
            check_instance("dp_sgd", dp_sgd, DPSGD)
            check_model(model)
            if dataset_preprocess_comp is not None:
                message = "DP-SGD cannot tell how often `dataset_preprocess_comp` uses each example"
                raise FedtypesValueError(
                    message, Code.PRIVACY, hint="let a `ClientSelection` make the batches"
                )
        preprocessing = Preprocessing.of(dataset_preprocess_comp, model)
        averages = non_trainable == "average"
        return Client(
            model,
            rule,
            weighting,
            averages,
            local,
            settings,
            client_learning_rate_fn,
            attack,
            dp_sgd,
            preprocessing,
        )

    @property
    def data_type(self) -> ft.Type:
        """What a cohort holds for each client: its data, in a `ClientInput` if it has settings."""
        data = self.preprocessing.data_type
        return ft.to_type(ClientInput(data, dict(self.settings))) if self.settings else data

    @property
    def has_personal_weights(self) -> bool:
        return bool(self.local.names) or defines(self.rule, "personal_weights")

    def message(self, rule_state: Any, round_num: Any) -> Any:
        """The rule's message, in a pair with the round's rate if that has a schedule."""
        message = self.rule.message(rule_state, round_num)
        if self.learning_rate_fn is None:
            return message
        rate = ft.ops.asarray(self.learning_rate_fn(round_num), np.float32)
        ft.ops.check(rate >= 0, "`client_learning_rate_fn` must give a rate that is 0 or more")
        return message, rate

    def task(self, weights: Any, data: Any, key: Any, message: Any, client_state: Any) -> ClientTask:
        """The client's task, from the server's weights and the rule's message."""
        dataset, settings = data if self.settings else (data, {})
        dataset = self.preprocessing.batches(dataset, key)
        if self.local.names:
            weights = self.local.personalize(weights, client_state)
        own = Settings(dict(settings))
        return ClientTask(
            self.model,
            weights,
            dataset,
            key,
            message,
            client_state,
            settings=own,
            client_weighting=self.weighting,
        )

    def personal_weights(self, weights: Any, data: Any, key: Any, message: Any, client_state: Any) -> Any:
        """The client's own model, from the arguments of `task`."""
        own = self.rule.personal_weights(self.task(weights, data, key, message, client_state))
        if not isinstance(own, ModelWeights):
            raise FedtypesTypeError(
                f"`personal_weights` must return ModelWeights, found {type(own).__name__}",
                span=return_span(type(self.rule).personal_weights),
            )
        return own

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

    def work(self, weights: Any, data: Any, key: Any, message: Any, client_state: Any) -> Any:
        """The `ClientResult`, and what the server adds up besides."""

        def adapt(task: ClientTask) -> ClientTask:
            return task if self.dp_sgd is None else PrivateTask.of(self.dp_sgd, task)

        return self._work(weights, data, key, message, client_state, adapt)

    def example_mechanism(self, *types: ft.Type) -> ExampleMechanism | None:
        """That of DP-SGD, for `work` on arguments of these types."""

        def steering(*arguments: Any) -> Any:
            result, sums = self._work(*arguments)
            return result, sums["report"]

        batches = ft.SequenceType(self.model.input_type)
        return None if self.dp_sgd is None else audit(self.dp_sgd, steering, batches, *types)

    def _work(
        self,
        weights: Any,
        data: Any,
        key: Any,
        message: Any,
        client_state: Any,
        adapt: Callable[[ClientTask], ClientTask],
    ) -> Any:
        rule = self.rule
        if self.learning_rate_fn is not None:
            message, rule = message[0], rule.with_learning_rate(message[1])
        task = self.task(weights, data, key, message, client_state)
        if self.attack is not None:
            task = attrs.evolve(
                task, dataset=poisoned(self.attack, task.settings[HOSTILE], self.model, task.dataset)
            )
        task = adapt(task)
        weights, done = task.weights, rule.run(task)
        self._check_result(done, client_state)
        update = (
            trees.subtract(weights.trainable, done.weights.trainable) if done.update is None else done.update
        )
        if self.attack is not None:
            update = forged(self.attack, task.settings[HOSTILE], update, key)
        fall = ft.tree_map(self._non_trainable_update, weights.non_trainable, done.weights.non_trainable)
        shared = ModelWeights(update, fall)
        if self.local.names or not defines(rule, "server_step"):  # Otherwise it may have any structure.
            shared = self.local.leave_out(shared)
        if self.attack is not None:
            check_reach(self.attack, shared.trainable)
        new_state = self.local.state_of(done.weights) if self.local.names else done.client_state
        weight = task.weight_of(done)

        metrics: dict[Any, Any] = dict(fields_of(done.metrics) or ())
        if self.attack is not None:
            metrics["hostile_clients"] = task.settings[HOSTILE].astype(np.int32)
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
        with error_prefix("the `client_state` of the result is unlike the initial one", FedtypesTypeError):
            ft.tree_map(lambda *_: (), kept, done.client_state)

    def _non_trainable_update(self, old: Any, new: Any) -> Any:
        if not self.averages_non_trainable or old.dtype.kind not in "iuf" or is_same(old, new):
            return ()
        return structs.difference(old, new, np.promote_types(old.dtype, np.float32))
