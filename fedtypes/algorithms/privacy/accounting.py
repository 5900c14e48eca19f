"""The privacy that rounds of a process spend, by Google's `dp-accounting`. The protected unit is a client."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import attrs

from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, mechanism_of
from fedtypes.core.checks import check_integer, check_number, integer_in, number_in
from fedtypes.core.errors import Code, FedtypesTypeError, FedtypesValueError
from fedtypes.core.extras import require

_NOISE_RANGE = (1e-2, 1e4)


@attrs.frozen
class PoissonSampling:
    """Each client joins each round by itself, with `probability`. Neighbours add or remove one client."""

    probability: float = attrs.field(validator=number_in("[0, 1]"))


@attrs.frozen
class FixedSizeSampling:
    """Each round draws a fresh cohort uniformly, without replacement. Neighbours replace one client."""

    population: int = attrs.field(validator=integer_in(1))
    clients_per_round: int = attrs.field()

    @clients_per_round.validator
    def _check_size(self, field: Any, size: int) -> None:
        check_integer(field.name, size, 1, self.population)


@attrs.frozen
class DisjointSampling:
    """No client takes part twice in one tree. Neighbours replace one client's value by zeros."""


Sampling = PoissonSampling | FixedSizeSampling | DisjointSampling


@attrs.frozen
class PrivacyReport:
    """An (ε, δ) guarantee for the models, and the metrics that are released without it."""

    epsilon: float
    delta: float
    uncovered: tuple[str, ...]

    def __str__(self) -> str:
        uncovered = f"; not covered: {', '.join(self.uncovered)}" if self.uncovered else ""
        return f"epsilon = {self.epsilon:.4g} at delta = {self.delta:g}{uncovered}"


def privacy_spent(process: Any, sampling: Sampling, rounds: int, delta: float) -> PrivacyReport:
    """What `rounds` rounds of a private process or aggregator have spent. Empty rounds count.

    `sampling` must be how the cohorts were really drawn. Where the analysis does not hold for that sampling
    or for the process, this raises a `ValueError` that says why.
    """
    if (mechanism := mechanism_of(process)) is None:
        hint = "aggregate with a `DifferentiallyPrivateFactory`"
        raise FedtypesValueError(
            "this is not differentially private, so it has no epsilon", Code.PRIVACY, hint=hint
        )
    if mechanism.flaws:
        raise FedtypesValueError(f"no epsilon holds: {'; '.join(mechanism.flaws)}", Code.PRIVACY)
    _check_plan(mechanism, sampling, rounds, delta)
    return PrivacyReport(_epsilon(mechanism, sampling, int(rounds), delta), delta, mechanism.uncovered)


def calibrate_noise(
    target_epsilon: float, delta: float, sampling: Sampling, rounds: int, restart_every: int | None = None
) -> float:
    """The least noise multiplier, within 0.1%, at which `rounds` rounds spend at most `target_epsilon`.

    `DisjointSampling` means tree aggregation, with its `restart_every`.
    """
    check_number("target_epsilon", target_epsilon, "(0, inf)")
    check_integer("rounds", rounds, 1)
    if restart_every is not None:
        check_integer("restart_every", restart_every, 1)
    is_tree = isinstance(sampling, DisjointSampling) or restart_every is not None
    _check_plan(PrivacyMechanism(1.0, is_tree), sampling, rounds, delta)

    def is_enough(noise: float) -> bool:
        mechanism = PrivacyMechanism(noise, is_tree, restart_every)
        return _epsilon(mechanism, sampling, int(rounds), delta) <= target_epsilon

    # The library's own search is to an absolute tolerance, over a range that spans six orders of magnitude.
    low, high = _NOISE_RANGE
    if not is_enough(high):
        message = f"no noise multiplier up to {high:g} keeps epsilon within {target_epsilon} at delta {delta}"
        raise FedtypesValueError(message, Code.PRIVACY)
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def _check_plan(mechanism: PrivacyMechanism, sampling: Any, rounds: int, delta: float) -> None:
    check_integer("rounds", rounds, 0)
    check_number("delta", delta, "(0, 1)")
    if not isinstance(sampling, Sampling):
        message = (
            f"`sampling` must be a PoissonSampling, FixedSizeSampling or DisjointSampling, found {sampling!r}"
        )
        raise FedtypesTypeError(message)
    if mechanism.is_tree and not isinstance(sampling, DisjointSampling):
        message = f"no epsilon holds: under {sampling} a client may take part twice in one tree"
        raise FedtypesValueError(message, Code.PRIVACY, hint="draw cohorts that do not overlap within a tree")
    if not mechanism.is_tree and isinstance(sampling, DisjointSampling):
        message = (
            "no epsilon holds: independent noise is accounted for only with cohorts drawn afresh each round"
        )
        raise FedtypesValueError(message, Code.PRIVACY, hint="sample at random, or use `tree_aggregation`")


def _epsilon(mechanism: PrivacyMechanism, sampling: Sampling, rounds: int, delta: float) -> float:
    library, noise = require("dp_accounting", "privacy"), float(mechanism.noise_multiplier)
    if rounds == 0:
        return 0.0
    if noise == 0:
        return math.inf
    if mechanism.is_tree:
        size = mechanism.restart_every or rounds
        counted = [(size, rounds // size), (rounds % size, 1)]
    else:
        counted = [(1, rounds)]
    # Rényi divergences add up, so the costly part is done once however many rounds there are.
    curves = [(_renyi_curve(noise, sampling, size), count) for size, count in counted if size and count]
    orders = curves[0][0].orders
    total = sum(curve.rdp * count for curve, count in curves)
    return float(library.rdp.compute_epsilon(orders, total, delta)[0])


@functools.lru_cache(maxsize=64)
def _renyi_curve(noise: float, sampling: Sampling, tree_size: int) -> Any:
    """An accountant that has seen one round, or one tree."""
    library = require("dp_accounting", "privacy")
    relations = library.NeighboringRelation
    match sampling:
        case PoissonSampling(probability):
            relation = relations.ADD_OR_REMOVE_ONE
            event = library.PoissonSampledDpEvent(probability, library.GaussianDpEvent(noise))
        case FixedSizeSampling(population, size):
            # Replacing a client moves the sum by twice the bound, and the library leaves that to its caller.
            relation = relations.REPLACE_ONE
            event = library.SampledWithoutReplacementDpEvent(
                population, size, library.GaussianDpEvent(noise / 2)
            )
        case DisjointSampling():
            relation = relations.REPLACE_SPECIAL
            event = library.SingleEpochTreeAggregationDpEvent(noise, tree_size)
    with _quiet_library():
        return library.rdp.RdpAccountant(neighboring_relation=relation).compose(event)


@contextlib.contextmanager
def _quiet_library() -> Iterator[None]:
    """It warns of each order whose series does not converge, though it safely leaves that order out."""

    def keep(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    logging.getLogger("absl").addFilter(keep)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(keep)
