"""Upper bounds on the epsilon of Gaussian sums, by Google's `dp-accounting`."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fedtypes.algorithms.privacy.phases import Queries
from fedtypes.algorithms.privacy.sampling import (
    DisjointSampling,
    FixedSizeSampling,
    PoissonSampling,
    Sampling,
)
from fedtypes.core.checks import choices
from fedtypes.core.errors import FedtypesValueError
from fedtypes.core.extras import require

_ACCOUNTANTS = ("rdp", "pld")
# Outside these the library's arithmetic overflows. Less noise counts as none, and more as the most.
_LEAST_NOISE, _MOST_NOISE = 1e-100, 1e6
_LARGEST_PLD_EPSILON = 100  # The distribution's grid grows with epsilon, to gigabytes.


def epsilon_of(queries: Iterable[Queries], delta: float, accountant: str) -> float:
    """The least epsilon that is known to hold for all the queries together."""
    if accountant not in _ACCOUNTANTS:
        hint = choices(str(accountant), _ACCOUNTANTS)
        raise FedtypesValueError(f"`accountant` cannot be {accountant!r}", hint=hint)
    _library()  # A missing extra shows before the first round.
    made = [each._replace(noise=min(each.noise, _MOST_NOISE)) for each in queries if each.times]
    if not made:
        return 0.0
    if any(each.noise < _LEAST_NOISE for each in made):
        return math.inf
    with _quiet_library():
        epsilon = _renyi_epsilon(made, delta)
        if accountant == "pld" and 0 < epsilon <= _LARGEST_PLD_EPSILON:
            return min(epsilon, _pld_epsilon(made, delta))
    return epsilon


def _library() -> Any:
    return require("dp_accounting", "privacy")


def _renyi_epsilon(queries: Sequence[Queries], delta: float) -> float:
    # Rényi divergences add up, so the costly part is done once however many rounds there are.
    total = sum(times * _renyi_divergences(noise, sampling) for noise, sampling, times in queries)
    rdp = _library().rdp
    return float(rdp.compute_epsilon(rdp.RdpAccountant().orders, total, delta)[0])


@functools.lru_cache(maxsize=1024)
def _renyi_divergences(noise: float, sampling: Sampling) -> Any:
    """Those of one query, at each of the library's orders."""
    library = _library()
    relations, gaussian = library.NeighboringRelation, library.GaussianDpEvent(noise)
    unsampled = library.rdp.RdpAccountant().compose(gaussian).rdp
    match sampling:
        case PoissonSampling(probability):
            relation = relations.ADD_OR_REMOVE_ONE
            event = library.PoissonSampledDpEvent(probability, gaussian)
        case FixedSizeSampling(population, size):
            relation = relations.REPLACE_ONE
            event = library.SampledWithoutReplacementDpEvent(population, size, gaussian)
        case DisjointSampling():
            return unsampled
    try:
        sampled = library.rdp.RdpAccountant(neighboring_relation=relation).compose(event).rdp
    except (ArithmeticError, ValueError):
        return unsampled
    # Sampling never costs privacy, so the bound without it holds too. That also stands in where rounding
    # has left NaN or a negative number, either of which the library would turn into an epsilon of 0.
    return np.where(sampled >= 0, np.minimum(sampled, unsampled), unsampled)


def _pld_epsilon(queries: Sequence[Queries], delta: float) -> float:
    """By privacy loss distributions, which the library amplifies for Poisson sampling alone."""
    parts = [
        _privacy_loss(noise, sampling.probability).self_compose(times)
        if isinstance(sampling, PoissonSampling)
        else _privacy_loss(noise / math.sqrt(times), 1.0)
        for noise, sampling, times in queries
        if sampling != PoissonSampling(0)
    ]
    epsilon = float(functools.reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta(delta))
    return math.inf if math.isnan(epsilon) else epsilon


@functools.lru_cache(maxsize=4)
def _privacy_loss(noise: float, probability: float) -> Any:
    return _library().pld.privacy_loss_distribution.from_gaussian_mechanism(noise, sampling_prob=probability)


@contextlib.contextmanager
def _quiet_library() -> Iterator[None]:
    """It warns of each order whose series does not converge, though it safely leaves that order out."""

    def keep(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    logging.getLogger("absl").addFilter(keep)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        logging.getLogger("absl").removeFilter(keep)
