"""The privacy that DP-SGD has spent of each client's examples."""

import collections
import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from fedtypes.algorithms import PoissonSampling
from fedtypes.algorithms.privacy.accounting import least_noise
from fedtypes.algorithms.privacy.bounds import epsilon_of
from fedtypes.algorithms.privacy.dp_sgd import ExampleMechanism
from fedtypes.algorithms.privacy.phases import Queries, no_epsilon
from fedtypes.core.checks import check_instance, check_integer, check_number
from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.simulation.data.selection import ClientSelection

_VERSION = 1
# For each noise multiplier and sampling probability, the steps that a client has taken with them.
Steps = collections.Counter[tuple[float, float]]


def _steps_of_a_visit(selection: ClientSelection, position: int, noise: float, passes: int) -> Steps:
    """Using one batch `k` times is as private as using it once, with the noise divided by `sqrt(k)`."""
    if selection.client_data._grows_in_preprocessing(position):
        raise no_epsilon(
            "`preprocess` gives more elements than it gets, so a batch may hold an example several times",
            "in place of `repeat`, give the `ClientSelection` `epochs`",
        )
    probability, batches = selection._poisson_plan(position)
    settings, uses = selection._settings_of(position), passes
    if "steps" in settings:
        uses *= -(-settings["steps"] // max(batches, 1))
        batches = min(batches, passes * settings["steps"])
    elif "epochs" in settings:
        uses *= settings["epochs"]
    return Steps({(noise / uses**0.5, probability): batches} if uses > 0 and batches > 0 else {})


def _largest_epsilon(accounts: Iterable[Steps], delta: float, accountant: str) -> float:
    distinct = {tuple(sorted(steps.items())) for steps in accounts}
    return max((_epsilon(x, delta, accountant) for x in _without_the_cheaper(distinct)), default=0.0)


def _without_the_cheaper(accounts: set[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """Leaves out each account that has the noise of another, no higher probability and no more steps."""
    yield from (account for account in accounts if len(account) != 1)
    most_steps: dict[float, int] = {}
    for (((noise, probability), steps),) in sorted((x for x in accounts if len(x) == 1), reverse=True):
        if steps > most_steps.get(noise, 0):
            most_steps[noise] = steps
            yield (((noise, probability), steps),)


@functools.lru_cache(maxsize=4096)
def _epsilon(account: tuple[Any, ...], delta: float, accountant: str) -> float:
    queries = (Queries(noise, PoissonSampling(rate), steps) for (noise, rate), steps in account)
    return epsilon_of(queries, delta, accountant)


def _check_selection(selection: object) -> None:
    # A subclass could make its batches in any way.
    if type(selection) is not ClientSelection or not selection._has_poisson_batches:
        raise no_epsilon(
            "DP-SGD is accounted for only on batches that take each example independently",
            "select clients by a `ClientSelection` with `poisson_batches=True`",
        )


def calibrate_dp_sgd(
    target_epsilon: float,
    delta: float,
    selection: ClientSelection,
    rounds: int,
    *,
    passes: int = 1,
    accountant: str = "rdp",
) -> float:
    """The least noise multiplier, within 0.1%, at which no client spends more than `target_epsilon`.

    It follows the cohorts that `selection` will draw in rounds 1 to `rounds`. `passes` is how often the
    algorithm goes over a client's batches in a round: twice for Ditto.
    """
    check_instance("selection", selection, ClientSelection)
    _check_selection(selection)
    check_integer("passes", passes, 1)
    numbers = range(1, check_integer("rounds", rounds, 1) + 1)
    visits = collections.Counter(int(i) for number in numbers for i in selection.sampler.sample(number))

    def epsilon_at(noise: float) -> float:
        each = ((_steps_of_a_visit(selection, i, noise, passes), count) for i, count in visits.items())
        accounts = (Steps({terms: n * count for terms, n in steps.items()}) for steps, count in each)
        return _largest_epsilon(accounts, delta, accountant)

    return least_noise(epsilon_at, target_epsilon, delta)


class ExampleAccounts:
    """The noisy steps of each client. They are part of the checkpoint, whether or not epsilon is reported."""

    field = "example_accounts"

    def __init__(self, mechanism: ExampleMechanism, select: Any) -> None:
        self._mechanism, self._select = mechanism, select
        self._steps: dict[str, Steps] = collections.defaultdict(Steps)
        self._flaw: str | None = None  # Why no epsilon holds for the rounds so far.
        self._changed: set[str] = set()  # The clients whose epsilon has not been worked out since.
        size, expected = getattr(select, "_batch_size", None), mechanism.dp_sgd.batch_size
        if size not in (None, expected):
            raise FedtypesValueError(
                f"DP-SGD divides by a `batch_size` of {expected}, and the selection's is {size}"
            )

    def check(self) -> None:
        """Raises unless an epsilon holds for the rounds so far, and for those of this run."""
        if flaws := self._mechanism.flaws or self._flaw:
            raise no_epsilon(flaws if isinstance(flaws, str) else "; ".join(flaws))
        _check_selection(self._select)

    def record(self, round_num: int, cohort: Any) -> None:
        """Notes that this cohort has trained."""
        try:
            self.check()
            after = self._after(cohort._positions)
        except FedtypesValueError as error:
            self._flaw = self._flaw or f"in earlier rounds, {error.message.partition(': ')[2]}"
            return
        self._steps.update(after)
        self._changed.update(after)

    def of_changed_clients(self) -> list[Steps]:
        changed, self._changed = self._changed, set()
        return [self._steps[client_id] for client_id in changed]

    def after_round(self, round_num: int) -> Iterable[Steps]:
        """The accounts that the round's clients would have after it."""
        return self._after(self._select.sampler.sample(round_num)).values()

    def _after(self, positions: Iterable[int]) -> dict[str, Steps]:
        after: dict[str, Steps] = {}
        noise, passes = self._mechanism.dp_sgd.noise_multiplier, self._mechanism.passes
        for position in map(int, positions):
            client_id = self._select.client_data.client_ids[position]
            before = after.get(client_id, self._steps[client_id])
            after[client_id] = before + _steps_of_a_visit(self._select, position, noise, passes)
        return after

    def snapshot(self) -> str:
        """The accounts as JSON, whose type is the same however long it grows."""
        clients = {name: [[*terms, n] for terms, n in steps.items()] for name, steps in self._steps.items()}
        return json.dumps({"version": _VERSION, "flaw": self._flaw, "clients": clients})

    def restore(self, snapshot: str) -> None:
        """Takes over the accounts of a snapshot."""
        stored = json.loads(snapshot)
        if stored["version"] > _VERSION:
            message = f"the checkpoint's accounts of DP-SGD have version {stored['version']}"
            raise FedtypesValueError(message, Code.FORMAT, hint="upgrade fedtypes")
        self._steps.clear()
        for name, rows in stored["clients"].items():
            self._steps[name] = Steps({(noise, rate): steps for noise, rate, steps in rows})
        self._flaw, self._changed = stored["flaw"], set(self._steps)


@attrs.define
class ExampleBudget:
    """Reports the largest epsilon of any client, and says when one more round would exceed the target."""

    account: ExampleAccounts
    delta: float
    target_epsilon: float | None
    accountant: str
    uncovered: Sequence[str]
    _largest: float = 0.0

    def __attrs_post_init__(self) -> None:
        check_number("delta", self.delta, "(0, 1)")
        epsilon_of([], self.delta, self.accountant)  # A wrong name or a missing extra shows at once.
        self.account.check()

    def totals(self, rounds: int) -> dict[str, Any]:
        """Epsilon, delta, the unit that they protect, and the releases that they do not cover."""
        self.account.check()
        changed = _largest_epsilon(self.account.of_changed_clients(), self.delta, self.accountant)
        self._largest = max(self._largest, changed)  # A client's epsilon never falls.
        return {
            "epsilon": self._largest,
            "delta": self.delta,
            "unit": "example",
            "not_covered": ", ".join(self.uncovered),
        }

    def allows(self, rounds: int) -> bool:
        self.account.check()
        if self.target_epsilon is None:
            return True
        after = _largest_epsilon(self.account.after_round(rounds), self.delta, self.accountant)
        return max(after, self.totals(rounds)["epsilon"]) <= self.target_epsilon
