"""The privacy that a run has spent, by the mechanisms and the sampling that its rounds really had."""

import json
from collections.abc import Sequence
from typing import Any

import attrs

from fedtypes.algorithms import DisjointSampling, FixedSizeSampling, PoissonSampling
from fedtypes.algorithms.attacks.roles import HOSTILE
from fedtypes.algorithms.privacy.accounting import composed_epsilon, require_mechanism
from fedtypes.algorithms.privacy.dp_sgd import example_mechanism_of
from fedtypes.algorithms.privacy.mechanism import PrivacyMechanism, mechanism_of
from fedtypes.algorithms.privacy.phases import Phase
from fedtypes.algorithms.privacy.sampling import Sampling
from fedtypes.core.checks import check_number
from fedtypes.core.errors import Code, FedtypesValueError, warn
from fedtypes.simulation.clock.settings import VirtualClock, loses_clients
from fedtypes.simulation.data.samplers import EpochSampler, PoissonSampler, UniformSampler
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.training.example_budget import ExampleAccounts, ExampleBudget

FITTED_SCHEMA = "the schema (its vocabularies or scaling or fill values come from the clients' rows)"
_SAMPLERS = {kind.kind: kind for kind in (PoissonSampler, UniformSampler, EpochSampler)}
_ACCOUNT_VERSION = 1


def sampling_of(sampler: object) -> Sampling:
    """What the accountant may assume of `sampler`."""
    # A subclass could sample in any way, so only these very classes are trusted.
    if type(sampler) is PoissonSampler:
        return PoissonSampling(sampler.rate)
    if type(sampler) is UniformSampler:
        return FixedSizeSampling(sampler.population, sampler.size)
    if type(sampler) is EpochSampler:
        return DisjointSampling(sampler.population // sampler.size)
    raise FedtypesValueError(
        "epsilon depends on how clients are sampled, and that is not known here",
        Code.PRIVACY,
        hint="select them by a `ClientSelection` with a Poisson, uniform or epoch sampler",
    )


@attrs.frozen
class _Terms:
    """All that decides what a round costs. `sampler` is None if it is not one that the accountant knows."""

    mechanism: PrivacyMechanism
    sampler: Any
    loses_clients: bool

    def phase(self, start: int, stop: int) -> Phase:
        if self.loses_clients:
            message = "epsilon holds for the sampler's cohorts, and this clock loses some of their clients"
            raise FedtypesValueError(
                message, Code.PRIVACY, hint="remove its dropouts, time-out and over-selection"
            )
        return Phase(self.mechanism, sampling_of(self.sampler), start, stop)

    def joined(self, later: "_Terms", after: int) -> "_Terms | None":
        """Terms that hold for these rounds and for `later` ones, unless those start a phase of their own.

        A tree whose noise changes half way is one tree still, and is as private as with the lesser noise.
        """
        size = self.mechanism.restart_every
        if not self.mechanism.is_tree or (size and after % size == 0):
            return self if self == later else None
        noise = min(self.mechanism.noise_multiplier, later.mechanism.noise_multiplier)
        first, second = (
            attrs.evolve(x, mechanism=attrs.evolve(x.mechanism, noise_multiplier=noise))
            for x in (self, later)
        )
        return first if first == second else None

    def to_json(self) -> dict[str, Any]:
        sampler = self.sampler and {"kind": self.sampler.kind, **attrs.asdict(self.sampler)}
        return attrs.asdict(self) | {"sampler": sampler}

    @staticmethod
    def from_json(mechanism: dict[str, Any], sampler: dict[str, Any] | None, loses_clients: bool) -> "_Terms":
        tuples = {name: tuple(x) if isinstance(x, list) else x for name, x in mechanism.items()}
        restored = sampler and _SAMPLERS[sampler.pop("kind")](**sampler)
        return _Terms(PrivacyMechanism(**tuples), restored, loses_clients)  # type: ignore[arg-type]


class Account:
    """The terms on which each round of a private run was trained. It is part of the checkpoint.

    It is kept whether or not the run reports epsilon, since a later one that resumes it may.
    """

    field = "privacy_account"

    def __init__(self, mechanism: PrivacyMechanism, select: object, clock: VirtualClock | None) -> None:
        sampler = select.sampler if type(select) is ClientSelection else None
        self._terms = _Terms(
            attrs.evolve(mechanism, uncovered=()),
            sampler if type(sampler) in _SAMPLERS.values() else None,
            clock is not None and bool(loses_clients(clock)),
        )
        self._history: list[tuple[_Terms, int]] = []  # Each with the last round that it held for.

    @property
    def rounds(self) -> int:
        """How many rounds are on record."""
        return self._history[-1][1] if self._history else 0

    def record(self, round_num: int, cohort: object) -> None:
        """Notes that the rounds up to this one have been trained."""
        if round_num > self.rounds + 1:
            warn(
                f"the checkpoint has no privacy account of rounds {self.rounds + 1} to {round_num - 1}, so "
                "epsilon holds only if they had this run's noise and sampling",
                Code.INCOMPLETE,
            )
        self._history = self._through(round_num)

    def phases(self, rounds: int) -> list[Phase]:
        """The rounds on record, and then as many on this run's terms as make `rounds`."""
        history = self._through(rounds) or [(self._terms, 0)]
        starts = [0, *(stop for _, stop in history)]
        return [terms.phase(start, stop) for start, (terms, stop) in zip(starts, history)]

    def snapshot(self) -> str:
        """The account as JSON, whose type is the same however long it grows."""
        phases = [{"terms": terms.to_json(), "last_round": stop} for terms, stop in self._history]
        return json.dumps({"version": _ACCOUNT_VERSION, "phases": phases}, default=lambda x: x.item())

    def restore(self, snapshot: str) -> None:
        """Takes over the rounds of a snapshot."""
        stored = json.loads(snapshot)
        if stored["version"] > _ACCOUNT_VERSION:
            message = f"the checkpoint's privacy account has version {stored['version']}"
            raise FedtypesValueError(message, Code.FORMAT, hint="upgrade fedtypes")
        self._history = [(_Terms.from_json(**x["terms"]), x["last_round"]) for x in stored["phases"]]

    def _through(self, rounds: int) -> list[tuple[_Terms, int]]:
        if rounds <= self.rounds:
            return self._history
        if self._history and (joint := self._history[-1][0].joined(self._terms, self.rounds)):
            return [*self._history[:-1], (joint, rounds)]
        return [*self._history, (self._terms, rounds)]


@attrs.frozen
class Budget:
    """Reports the epsilon of an account, and says when one more round would exceed `target_epsilon`."""

    account: Account
    delta: float
    target_epsilon: float | None
    accountant: str
    uncovered: tuple[str, ...]

    def totals(self, rounds: int) -> dict[str, Any]:
        """Epsilon, delta, and the releases that they do not cover."""
        epsilon = composed_epsilon(self.account.phases(rounds), self.delta, self.accountant)
        return {"epsilon": epsilon, "delta": self.delta, "not_covered": ", ".join(self.uncovered)}

    def allows(self, rounds: int) -> bool:
        return self.target_epsilon is None or self.totals(rounds)["epsilon"] <= self.target_epsilon


AnyBudget = Budget | ExampleBudget


def accounts_of(
    process: Any, select: object, clock: VirtualClock | None, budget: AnyBudget | None
) -> list[Account | ExampleAccounts]:
    """One for each kind of privacy that the process claims. That of the budget is among them."""
    accounts: list[Account | ExampleAccounts] = []
    if (mechanism := mechanism_of(process)) is not None:
        accounts.append(Account(mechanism, select, clock))
    if (dp_sgd := example_mechanism_of(process)) is not None:
        accounts.append(ExampleAccounts(dp_sgd, select))
    return [budget.account if budget and budget.account.field == x.field else x for x in accounts]


def budget_of(
    process: Any,
    select: object,
    rounds: int,
    clock: VirtualClock | None,
    *,
    delta: float,
    target_epsilon: float | None,
    accountant: str,
    uncovered: Sequence[str],
) -> AnyBudget:
    """That of the clients if the aggregator is private, and otherwise that of their examples.

    It raises at once if no epsilon would hold. `uncovered` is what the caller releases without noise.
    """
    if target_epsilon is not None:
        check_number("target_epsilon", target_epsilon, "(0, inf)")
    names = ["uploads", "epochs", "timings", *uncovered]
    if isinstance(select, ClientSelection) and select.client_data._has_fitted_schema:
        names.append(FITTED_SCHEMA)
    if getattr(process, "has_personal_weights", False):
        names.append("any fitting of personal models for scores and exports")
    if mechanism_of(process) is None and (dp_sgd := example_mechanism_of(process)) is not None:
        names = ["train/*", "the clients' sizes", *names]
        if isinstance(select, ClientSelection) and HOSTILE in select.settings_type:
            names.append("the hostile clients' examples")  # An attack may mix them before they are clipped.
        accounts = ExampleAccounts(dp_sgd, select)
        return ExampleBudget(accounts, delta, target_epsilon, accountant, tuple(dict.fromkeys(names)))
    mechanism = require_mechanism(process)
    account = Account(mechanism, select, clock)
    account.phases(rounds)[0].check()
    names = [*(name.replace(".", "/") for name in mechanism.uncovered), *names]
    budget = Budget(account, delta, target_epsilon, accountant, tuple(dict.fromkeys(names)))
    budget.totals(0)
    return budget
