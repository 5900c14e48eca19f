"""How long a client computes. A delay is a number of seconds, or any function from a `Visit` to one."""

import bisect
import itertools
import math
import numbers
import statistics
from collections.abc import Callable, Iterable, Mapping, Set
from os import PathLike
from typing import Any

import attrs
import numpy as np

from fedtypes.core.checks import check_function, check_instance, check_number, number_in
from fedtypes.core.containers import describe
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.simulation.clock.traces import read_trace
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.marks import trimmed

_SECONDS = "[0, inf)"


@attrs.frozen
class Visit:
    """One time that a client is put to work.

    Attributes:
        count: How often the client was before.
        rank: Its lasting place among the clients, which are spread evenly over (0, 1) in a seeded order.
        random: A generator that depends only on the clock's seed, the client and `count`.
    """

    client_id: str
    count: int
    rank: float
    random: np.random.Generator
    _count_examples: Callable[[], int] = attrs.field(repr=False)

    @property
    def num_examples(self) -> int:
        """How many examples the client has, or goes through if it has the setting `epochs` or `steps`."""
        return self._count_examples()


Delay = float | Callable[[Visit], float]


def check_delay(name: str, delay: Any) -> None:
    """Raises unless `delay` is a number of seconds or a function."""
    if isinstance(delay, numbers.Real):
        check_number(name, delay, _SECONDS)
    elif isinstance(delay, type) or not callable(delay):
        hint = "pass a number of seconds, or a delay such as `LogNormalDelay(10, 1)`"
        raise FedtypesTypeError(f"`{name}` must be a delay, found {delay!r}", hint=hint)
    else:
        check_function(name, delay, "a `Visit`")


def seconds_of(delay: Delay, visit: Visit) -> float:
    """How long the visit takes."""
    seconds = delay(visit) if callable(delay) else delay
    is_array = isinstance(seconds, np.ndarray) and seconds.ndim == 0  # As `np.where` gives.
    return check_number("delay", np.asarray(seconds).item() if is_array else seconds, _SECONDS)


@attrs.frozen
class LogNormalDelay:
    """`median * exp(sigma * z)` for a standard normal `z`, new at each visit unless `per_client`."""

    median: float = attrs.field(default=1.0, validator=number_in("(0, inf)"))
    sigma: float = attrs.field(default=1.0, validator=number_in("[0, 10]"))
    per_client: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        check_instance("per_client", self.per_client, bool)

    def __call__(self, visit: Visit) -> float:
        z = statistics.NormalDist().inv_cdf(visit.rank) if self.per_client else visit.random.normal()
        return self.median * math.exp(self.sigma * z)


@attrs.frozen
class ProportionalDelay:
    """`seconds_per_example` for each of a `Visit`'s `num_examples`, and `overhead` besides."""

    seconds_per_example: float = attrs.field(validator=number_in(_SECONDS))
    overhead: float = attrs.field(default=0.0, validator=number_in(_SECONDS))

    def __call__(self, visit: Visit) -> float:
        return self.overhead + self.seconds_per_example * visit.num_examples


class GroupDelay:
    """Divides the clients at random into lasting groups, each with a delay of its own.

    Args:
        shares: The groups' relative sizes. By default they are equal.
    """

    def __init__(self, delays: Iterable[Delay], shares: Iterable[float] | None = None) -> None:
        self._delays = _listed("delays", delays)
        sizes = [1.0] * len(self._delays) if shares is None else _listed("shares", shares)
        if len(sizes) != len(self._delays):
            raise FedtypesValueError(f"there are {len(self._delays)} delays and {len(sizes)} shares")
        for delay, size in zip(self._delays, sizes):
            check_delay("delays", delay)
            check_number("shares", size, "(0, inf)")
        totals = list(itertools.accumulate(sizes, initial=0.0))
        self._bounds = [total / totals[-1] for total in totals]

    def __call__(self, visit: Visit) -> float:
        group = bisect.bisect(self._bounds, visit.rank) - 1
        low, high = self._bounds[group : group + 2]
        # A rank on a boundary would be 0, which has no normal quantile.
        rank = min(max((visit.rank - low) / (high - low), 1e-6), 1 - 1e-6)
        return seconds_of(self._delays[group], attrs.evolve(visit, rank=rank))


class TraceDelay:
    """Recorded times: for each client id, one for each visit. A client's list starts again when it ends."""

    def __init__(self, seconds: Mapping[str, Iterable[float]]) -> None:
        check_instance("seconds", seconds, Mapping, "give a dict of lists by client id, or use `from_csv`")
        self._seconds = {str(id_): _listed(f"seconds[{id_!r}]", own) for id_, own in seconds.items()}
        for client_id, own in self._seconds.items():
            for value in own:
                check_number(f"seconds[{client_id!r}]", value, _SECONDS)

    @staticmethod
    def from_csv(path: str | PathLike[str], *, encoding: str | None = None) -> "TraceDelay":
        """Reads a file with the columns `client_id` and `seconds`, and a row for each visit."""
        return TraceDelay(read_trace(path, encoding))

    def __call__(self, visit: Visit) -> float:
        own = self._seconds.get(visit.client_id) or self._seconds.get(trimmed(visit.client_id))
        if own is None:
            raise data_error(f"the trace has no times for the client {visit.client_id!r}")
        return float(own[visit.count % len(own)])


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | Mapping | Set) or not isinstance(values, Iterable):
        raise FedtypesTypeError(f"`{name}` must be a list, found {describe(values)}")
    if not (listed := list(values)):
        raise FedtypesValueError(f"`{name}` must not be empty")
    return listed
