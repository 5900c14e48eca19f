"""The privacy that rounds of a process spend. The protected unit is a client."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedtypes.algorithms.privacy.bounds import epsilon_of
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, mechanism_of
from fedtypes.algorithms.privacy.phases import Phase
from fedtypes.algorithms.privacy.sampling import DisjointSampling, Sampling
from fedtypes.core.checks import check_integer, check_number
from fedtypes.core.errors import Code, FedtypesValueError

_NOISE_RANGE = (1e-2, 1e4)


@attrs.frozen
class PrivacyReport:
    """An (ε, δ) guarantee for the models, and the metrics that are released without it."""

    epsilon: float
    delta: float
    uncovered: tuple[str, ...]

    def __str__(self) -> str:
        uncovered = f"; not covered: {', '.join(self.uncovered)}" if self.uncovered else ""
        return f"epsilon = {self.epsilon:.4g} at delta = {self.delta:g}{uncovered}"


def privacy_spent(
    process: Any, sampling: Sampling, rounds: int, delta: float, *, accountant: str = "rdp"
) -> PrivacyReport:
    """What `rounds` rounds of a private process or aggregator have spent. Empty rounds count.

    `sampling` must be how the cohorts were really drawn. Where the analysis does not hold for that sampling
    or for the process, this raises a `ValueError` that says why. The `accountant` is "rdp" (Rényi
    divergences), or "pld" (privacy loss distributions), which is slower and gives a lower epsilon.
    """
    mechanism = require_mechanism(process)
    phase = Phase(mechanism, sampling, 0, check_integer("rounds", rounds, 0))
    return PrivacyReport(composed_epsilon([phase], delta, accountant), delta, mechanism.uncovered)


def calibrate_noise(
    target_epsilon: float,
    delta: float,
    sampling: Sampling,
    rounds: int,
    restart_every: int | None = None,
    *,
    accountant: str = "rdp",
) -> float:
    """The least noise multiplier, within 0.1%, at which `rounds` rounds spend at most `target_epsilon`.

    `DisjointSampling` means tree aggregation, with its `restart_every`.
    """
    rounds = check_integer("rounds", rounds, 1)
    if restart_every is not None:
        check_integer("restart_every", restart_every, 1)
    is_tree = isinstance(sampling, DisjointSampling) or restart_every is not None

    def epsilon_at(noise: float) -> float:
        phase = Phase(PrivacyMechanism(noise, is_tree, restart_every), sampling, 0, rounds)
        return composed_epsilon([phase], delta, accountant)

    return least_noise(epsilon_at, target_epsilon, delta)


def least_noise(epsilon_at: Callable[[float], float], target_epsilon: float, delta: float) -> float:
    """The least noise multiplier, within 0.1%, whose epsilon meets the target."""
    check_number("target_epsilon", target_epsilon, "(0, inf)")
    check_number("delta", delta, "(0, 1)")
    # The library's own search is to an absolute tolerance, over a range that spans six orders of magnitude.
    low, high = _NOISE_RANGE
    if epsilon_at(high) > target_epsilon:
        message = f"no noise multiplier up to {high:g} keeps epsilon within {target_epsilon} at delta {delta}"
        raise FedtypesValueError(message, Code.PRIVACY)
    while high > 1.001 * low:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if epsilon_at(middle) <= target_epsilon else (middle, high)
    return high


def require_mechanism(process: Any) -> PrivacyMechanism:
    """The mechanism of a process that must be private."""
    if hasattr(process, "epsilon"):
        message = f"a {type(process).__name__} needs no accountant: read its `epsilon` and `delta`"
        raise FedtypesValueError(message, Code.PRIVACY)
    if (mechanism := mechanism_of(process)) is None:
        hint = "aggregate with a `DifferentiallyPrivateFactory`. The training loop accounts for `dp_sgd=`"
        raise FedtypesValueError(
            "this is not differentially private, so it has no epsilon", Code.PRIVACY, hint=hint
        )
    return mechanism


def composed_epsilon(phases: Sequence[Phase], delta: float, accountant: str) -> float:
    """The epsilon of one phase after another.

    Each sampling's guarantee includes that for neighbours that replace one client's values by zeros. So
    phases with different samplings compose, for those neighbours.
    """
    check_number("delta", delta, "(0, 1)")
    for phase in phases:
        phase.check()
    return epsilon_of([phase.queries() for phase in phases], delta, accountant)
