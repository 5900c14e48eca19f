"""The keyword arguments that all builders share, as mypy and pyright see them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypedDict

import fedtypes as ft
from fedtypes.algorithms.attacks import Attack
from fedtypes.algorithms.privacy.dp_sgd import DPSGD
from fedtypes.algorithms.rounds.parts import DistributionProcess
from fedtypes.algorithms.rounds.weighting import Weighting


class _Factory(Protocol):
    """A factory need not derive from the library's classes."""

    @property
    def create(self) -> Callable[..., ft.AggregationProcess]: ...


class _CommonOptions(TypedDict, total=False):
    model_distributor: DistributionProcess | None
    model_aggregator: _Factory | ft.AggregationProcess | None
    metrics_aggregator: _Factory | None
    non_trainable: str | None
    local_weights: Iterable[str]
    seed: int
    per_client: bool
    client_settings: Mapping[str, Any] | None
    attack: Attack | None
    dp_sgd: DPSGD | None
    dataset_preprocess_comp: ft.Computation | None


class OptionsButWeighting(_CommonOptions, total=False):
    """For a builder that has `client_weighting` as a parameter of its own."""

    client_learning_rate_fn: Callable[[Any], Any] | None


class OptionsButRate(_CommonOptions, total=False):
    """For a builder that has `client_learning_rate_fn` as a parameter of its own."""

    client_weighting: Weighting


class BuilderOptions(OptionsButWeighting, OptionsButRate):
    """The keywords of `build_algorithm`, for a builder's `**options: Unpack[BuilderOptions]`."""
