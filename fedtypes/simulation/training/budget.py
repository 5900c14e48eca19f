"""The privacy that a run has spent, for the sampling that it really uses."""

from typing import Any

import attrs

from fedtypes import algorithms
from fedtypes.core.checks import check_number
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.simulation.clock.settings import VirtualClock, loses_clients
from fedtypes.simulation.data.samplers import EpochSampler, PoissonSampler, UniformSampler


def sampling_of(sampler: object, rounds: int, restart_every: int | None = None) -> Any:
    """What the accountant may assume of `sampler` over that many rounds, with trees of that length."""
    # A subclass could sample in any way, so only these very classes are trusted.
    if type(sampler) is PoissonSampler:
        return algorithms.PoissonSampling(sampler.rate)
    if type(sampler) is UniformSampler:
        return algorithms.FixedSizeSampling(sampler.population, sampler.size)
    if type(sampler) is not EpochSampler:
        raise FedtypesValueError(
            "epsilon depends on how clients are sampled, and that is not known here",
            Code.PRIVACY,
            hint="select them by a `ClientSelection` with a Poisson, uniform or epoch sampler",
        )
    epoch = sampler.population // sampler.size
    if rounds > epoch and (restart_every is None or epoch % restart_every):
        raise FedtypesValueError(
            f"a client may take part twice in one tree, since the sampler starts again after {epoch} rounds",
            Code.PRIVACY,
            hint=f"use tree aggregation with `restart_every={epoch}`",
        )
    return algorithms.DisjointSampling()


@attrs.frozen
class Budget:
    """Accounts for a private process, and says when one more round would exceed `target_epsilon`."""

    process: Any
    sampling: Any
    delta: float
    target_epsilon: float | None
    evaluation_name: str | None

    @staticmethod
    def of(
        process: Any,
        sampler: object,
        rounds: int,
        delta: float,
        target_epsilon: float | None,
        evaluation_name: str | None,
        clock: VirtualClock | None,
    ) -> "Budget":
        """Raises at once if no epsilon would hold."""
        if clock is not None and loses_clients(clock):
            message = "epsilon holds for the sampler's cohorts, and this clock loses some of their clients"
            raise FedtypesValueError(
                message, Code.PRIVACY, hint="remove its dropouts, time-out and over-selection"
            )
        restart_every = getattr(getattr(process, "mechanism", None), "restart_every", None)
        if target_epsilon is not None:
            check_number("target_epsilon", target_epsilon, "(0, inf)")
        sampling = sampling_of(sampler, rounds, restart_every)
        budget = Budget(process, sampling, delta, target_epsilon, evaluation_name)
        budget.totals(0)
        return budget

    def totals(self, rounds: int) -> dict[str, Any]:
        """Epsilon, delta, and the releases that they do not cover, the loop's own among them."""
        report = algorithms.privacy_spent(self.process, self.sampling, rounds, self.delta)
        own = [
            "uploads",
            "epochs",
            "timings",
            *([f"{self.evaluation_name}/*"] if self.evaluation_name else []),
        ]
        return {
            "epsilon": report.epsilon,
            "delta": report.delta,
            "not_covered": ", ".join([*report.uncovered, *own]).replace(".", "/"),
        }

    def allows(self, rounds: int) -> bool:
        return self.target_epsilon is None or self.totals(rounds)["epsilon"] <= self.target_epsilon
