"""From a client rule to a learning process, with the options that all gradient algorithms share."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, Unpack, overload

import attrs
import numpy as np

import fedtypes as ft
from fedtypes.algorithms import structs
from fedtypes.algorithms.aggregators import MeanFactory
from fedtypes.algorithms.aggregators.factory import check_factory, is_weighted, stateless_aggregator
from fedtypes.algorithms.aggregators.private import weighted_privacy_error
from fedtypes.algorithms.attacks import Attack
from fedtypes.algorithms.privacy.dp_sgd import DPSGD
from fedtypes.algorithms.privacy.mechanism import mechanism_of
from fedtypes.algorithms.rounds.client_work import build_client_work
from fedtypes.algorithms.rounds.composition import compose_learning_process, is_robust
from fedtypes.algorithms.rounds.finalizers import build_apply_optimizer_finalizer
from fedtypes.algorithms.rounds.frozen import FrozenWeights
from fedtypes.algorithms.rounds.options import BuilderOptions
from fedtypes.algorithms.rounds.parts import (
    ClientWorkProcess,
    DistributionProcess,
    FinalizerProcess,
    stateless_distributor,
)
from fedtypes.algorithms.rounds.process import LearningProcess
from fedtypes.algorithms.rounds.rules import ClientRule
from fedtypes.algorithms.rounds.weighting import ClientWeighting, Weighting
from fedtypes.core.checks import choices, look_up
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError, warn
from fedtypes.core.signatures import signature_of
from fedtypes.learning import Model, weights_type_from_model
from fedtypes.learning.optimizers import Optimizer, build_sgdm, check_optimizer

P = ParamSpec("P")
MakeFinalizer = Callable[[ft.Type, ft.Type, ft.Type], FinalizerProcess]
"""Makes a finalizer for the types of the weights, the update and the training metrics."""

RESEARCH_NAMES = ("server_state", "federated_dataset")
"""The parameters of `next` in the algorithms that first appeared in Google's federated research code."""


@attrs.frozen(kw_only=True)
class Options:
    """The keyword arguments that `build_algorithm` describes."""

    client_weighting: Weighting = ClientWeighting.NUM_EXAMPLES
    model_distributor: DistributionProcess | None = None
    model_aggregator: Any = None
    metrics_aggregator: Any = None
    non_trainable: str | None = None
    local_weights: Iterable[str] = ()
    seed: int = 0
    per_client: bool = False
    client_settings: Mapping[str, Any] | None = None
    client_learning_rate_fn: Callable[[Any], Any] | None = None
    attack: Attack | None = None
    dp_sgd: DPSGD | None = None
    dataset_preprocess_comp: ft.Computation | None = None


@overload
def takes_options(builder: Callable[P, LearningProcess], /) -> Callable[P, LearningProcess]: ...
@overload
def takes_options(
    **defaults: Unpack[BuilderOptions],
) -> Callable[[Callable[P, LearningProcess]], Callable[P, LearningProcess]]: ...
def takes_options(builder: Any = None, /, **defaults: Any) -> Any:
    """Decorates a builder that passes `**options` on to `build_algorithm`.

    Its signature then spells them out, so configs can set them, and any other keyword is refused.
    `@takes_options(client_weighting="uniform")` also changes an option's default.
    """
    if builder is None:
        return functools.partial(takes_options, **defaults)
    signature = signature_of(builder)
    own = {name: p for name, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
    shared = {name: p for name, p in signature_of(Options).parameters.items() if name not in own}
    for name, default in defaults.items():
        shared[name] = look_up(shared, name, "option").replace(default=default)
    known = own | shared

    @functools.wraps(builder)
    def checked(*args: Any, **kwargs: Any) -> LearningProcess:
        for name in sorted(kwargs.keys() - known.keys()):
            raise FedtypesTypeError(
                f"`{builder.__name__}` has no argument `{name}`", Code.SIGNATURE, hint=choices(name, known)
            )
        process: LearningProcess = builder(*args, **defaults | kwargs)
        return process

    checked.__dict__["__signature__"] = signature.replace(parameters=list(known.values()))
    return checked


@takes_options
def build_algorithm(
    model: Model,
    rule: ClientRule,
    server_optimizer: Optimizer | None = None,
    **options: Unpack[BuilderOptions],
) -> LearningProcess:
    """The process in which clients follow `rule`, and `server_optimizer` steps on their mean update.

    Args:
        server_optimizer: By default SGD at rate 1, which takes the mean update as it is.
        client_weighting: `"num_examples"`, `"uniform"`, or a function from a client's finalized metrics
            to its weight.
        model_distributor: By default a broadcast.
        model_aggregator: A factory, an `AggregationProcess`, or a computation such as the masked mean, for
            the updates; by default `MeanFactory()`. One that takes no weights needs uniform weighting.
        metrics_aggregator: A factory for the sums of metrics and reports; by default `SumFactory()`.
        non_trainable: `"average"` takes their weighted mean, apart from the aggregator and the optimizer.
            `"frozen"` never changes them. The default is to average, except under differential privacy.
            Those that training does not change, such as a frozen layer's, are never uploaded.
        local_weights: Names of weights or layers, or globs, that stay on the clients. `next` then takes and
            returns `client_states`.
        seed: Of the clients' random keys, as for dropout.
        per_client: Adds `per_client` to the training metrics: a dataset of each client's own, in the cohort's
            order. They reach the server through `federated_collect`, and not through `metrics_aggregator`.
        client_settings: The type of each setting in which clients differ, by name, such as a
            `ClientSelection`'s `settings_type`. Each client of a cohort is then a `ClientInput`. Rules read
            `task.settings`, and all training obeys `epochs` and `steps`.
        client_learning_rate_fn: The clients' rate for each `state.round_num`, which starts at 0, in place of
            their optimizer's own. It is traced, so it branches with `np.where`.
        attack: One of `attacks`. The clients whose setting `hostile` is true carry it out.
        dp_sgd: Clips each example's gradient and adds noise, in every step of the clients.
        dataset_preprocess_comp: A computation from a client's data to the model's batches. `next` then takes
            that data. A second parameter of type `uint64` gets a key of the client and the round.
    """
    if isinstance(attack := options.get("attack"), Attack):
        options["attack"] = attack._against(server_optimizer_or_default(server_optimizer))
    return assemble(model, rule, optimizer_finalizer(server_optimizer), Options(**options))


def server_optimizer_or_default(server_optimizer: Optimizer | None) -> Optimizer:
    """The default is SGD at rate 1, which takes the mean update as it is."""
    optimizer = build_sgdm(1.0) if server_optimizer is None else server_optimizer
    check_optimizer("server_optimizer", optimizer)
    return optimizer


def optimizer_finalizer(
    server_optimizer: Optimizer | None, learning_rate_fn: Callable[[Any], Any] | None = None
) -> MakeFinalizer:
    """The usual finalizer."""
    optimizer = server_optimizer_or_default(server_optimizer)
    return lambda weights_type, update_type, _: build_apply_optimizer_finalizer(
        optimizer, weights_type, update_type, learning_rate_fn=learning_rate_fn
    )


def assemble(
    model: Model,
    rule: ClientRule,
    make_finalizer: MakeFinalizer,
    options: Options,
    parameter_names: tuple[str, str] = ("state", "client_data"),
) -> LearningProcess:
    """`build_algorithm` with any finalizer."""
    weights_type = weights_type_from_model(model)
    default_policy = "frozen" if mechanism_of(options.model_aggregator) else "average"
    client_work = build_client_work(
        model,
        rule,
        options.client_weighting,
        non_trainable=default_policy if options.non_trainable is None else options.non_trainable,
        local_weights=options.local_weights,
        metrics_aggregator=options.metrics_aggregator,
        seed=options.seed,
        per_client=options.per_client,
        client_settings=options.client_settings,
        client_learning_rate_fn=options.client_learning_rate_fn,
        attack=options.attack,
        dp_sgd=options.dp_sgd,
        dataset_preprocess_comp=options.dataset_preprocess_comp,
    )
    output: Any = client_work.next.type_signature.result
    update_type = output.result.member.update
    aggregator = _create_aggregator(options, update_type)
    if not rule.supports_robust_aggregation and is_robust(aggregator):
        raise FedtypesValueError(
            "this algorithm needs the mean of the updates, so its aggregator cannot be robust"
        )
    if client_work._server_step is not None:
        step_signature: Any = client_work._server_step.type_signature
        update_type = step_signature.result[1]
    _warn_of_bypasses(options, client_work, aggregator)
    if mechanism_of(aggregator) and options.non_trainable is None:
        _warn_of_unfitted_statistics(model, options)
    frozen = FrozenWeights.of(model, output.result.member.non_trainable_update)
    process = compose_learning_process(
        ft.numpy_computation(lambda: model.initial_weights),
        options.model_distributor or stateless_distributor(frozen.broadcast, weights_type),
        client_work,
        aggregator,
        make_finalizer(weights_type, update_type, output.measurements.member),
        parameter_names=parameter_names,
    )
    frozen.share_in(process.next, process.set_model_weights)
    return process


def _create_aggregator(options: Options, update_type: ft.Type) -> Any:
    given: Any = MeanFactory() if options.model_aggregator is None else options.model_aggregator
    if isinstance(given, ft.Computation):
        given = stateless_aggregator(given)
    is_process = isinstance(given, ft.AggregationProcess)
    if not is_process:
        check_factory("model_aggregator", given)
    if not is_weighted(given) and options.client_weighting != ClientWeighting.UNIFORM:
        if mechanism_of(given):
            raise weighted_privacy_error()
        hint = 'give a sum to `MeanFactory(value_sum_factory=...)`, or use `client_weighting="uniform"`'
        raise FedtypesTypeError(f"the clients are weighted, and {given!r} takes no weights", hint=hint)
    return (
        given if is_process else given.create(update_type, *[ft.TensorType(np.float32)] * is_weighted(given))
    )


def _warn_of_bypasses(options: Options, client_work: ClientWorkProcess, aggregator: Any) -> None:
    """A secure or robust aggregator guards the updates alone, so a default must not quietly go around it."""
    intrinsics = {transfer.intrinsic for transfer in ft.analyze_traffic(aggregator.next).transfers}
    if not (is_robust(aggregator) or any(name.startswith("federated_secure") for name in intrinsics)):
        return
    output: Any = client_work.next.type_signature.result
    if options.non_trainable is None and not structs.is_empty(output.result.member.non_trainable_update):
        warn(
            "the non-trainable weights bypass `model_aggregator`, and are averaged plainly: "
            'pass `non_trainable="frozen"`, or `"average"` if that is meant',
            Code.UNPROTECTED,
        )
    if options.metrics_aggregator is None and client_work.learns_from_clients:
        warn(
            "what clients report beside their update bypasses `model_aggregator`, and steers later rounds: "
            "choose its sum with `metrics_aggregator=`",
            Code.UNPROTECTED,
        )


def _warn_of_unfitted_statistics(model: Model, options: Options) -> None:
    """Privacy freezes BatchNorm's statistics, so the model would train by other ones than it predicts by."""
    if not options.local_weights and (names := model.statistics):
        warn(
            f"under differential privacy, non-trainable weights like {names[0]!r} keep their first values, "
            "so a model with BatchNorm's statistics predicts far worse than it trains",
            Code.UNPROTECTED,
            hint='use `GroupNormalization`, or pass `non_trainable="frozen"` if they are fitted already',
        )
