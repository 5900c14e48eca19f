"""Release managers: how values leave a federated program."""

import abc
import collections
import datetime
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from fedtypes.core.checks import check_integer
from fedtypes.core.containers import build, container_of, describe, fields_of
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.program.execution.references import materialize_value

Path = tuple[str | int, ...]
_logger = logging.getLogger("fedtypes.program")


class ReleaseManager(abc.ABC):
    """Passes values on to somewhere outside the program. A subclass needs only `release`."""

    @abc.abstractmethod
    async def release(self, value: Any, key: Any) -> None:
        """Releases a struct, which may hold references. The key is usually the round's number."""

    async def flush(self) -> None:  # noqa: B027 (most managers have nothing to do)
        """Makes what was released durable. Call it before saving a checkpoint."""

    async def rewind(self, key: int, count: int) -> None:  # noqa: B027
        """Forgets all that came after the release of `key`, which was the `count`-th. Call it on resuming."""


def named_leaves(value: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """Each leaf of a struct, under a name such as `train/loss`."""
    fields = fields_of(value)
    if fields is None:
        yield "/".join(map(str, path)), value
    for index, (name, field) in enumerate(fields or ()):
        yield from named_leaves(field, (*path, name or index))


def _check_manager(manager: Any) -> ReleaseManager:
    if not isinstance(manager, ReleaseManager):
        raise FedtypesTypeError(f"expected a ReleaseManager, found {describe(manager)}")
    return manager


class MemoryReleaseManager(ReleaseManager):
    """Keeps the values."""

    def __init__(self) -> None:
        self._values: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    async def release(self, value: Any, key: Hashable) -> None:
        self._values[key] = await materialize_value(value)

    async def rewind(self, key: int, count: int) -> None:
        for later in [k for k in self._values if isinstance(k, int) and k > key]:
            del self._values[later]

    def remove_all(self) -> None:
        """Forgets the values."""
        self._values.clear()

    def values(self) -> collections.OrderedDict[Any, Any]:
        """The values by key, in the order of their release."""
        return self._values.copy()


class LoggingReleaseManager(ReleaseManager):
    """Logs the values at the level INFO, to the logger `fedtypes.program`."""

    async def release(self, value: Any, key: Any = None) -> None:
        _logger.info("released%s: %s", "" if key is None else f" {key}", await materialize_value(value))


class _Relay(ReleaseManager):
    """Passes each call on to other managers."""

    def __init__(self, managers: Sequence[ReleaseManager]) -> None:
        self._managers = list(map(_check_manager, managers))

    async def release(self, value: Any, key: Any) -> None:
        for manager in self._managers:
            await manager.release(value, key)

    async def flush(self) -> None:
        for manager in self._managers:
            await manager.flush()

    async def rewind(self, key: int, count: int) -> None:
        for manager in self._managers:
            await manager.rewind(key, count)


class GroupingReleaseManager(_Relay):
    """Releases to each of several managers, in order."""

    def __init__(self, release_managers: Sequence[ReleaseManager]) -> None:
        if not isinstance(release_managers, Sequence):
            raise FedtypesTypeError(
                f"expected a list of release managers, found {describe(release_managers)}"
            )
        if not release_managers:
            raise FedtypesValueError("a group needs at least one release manager")
        super().__init__(release_managers)


class FilteringReleaseManager(_Relay):
    """Releases only the leaves whose path `filter_fn` accepts. A path is a tuple of names and indices.

    What is left out is never fetched. A struct that loses fields becomes a dict, or without names a list.
    """

    def __init__(self, release_manager: ReleaseManager, filter_fn: Callable[[Path], bool]) -> None:
        super().__init__([release_manager])
        if not callable(filter_fn):
            raise FedtypesTypeError(f"`filter_fn` must be a function, found {describe(filter_fn)}")
        self._accepts = filter_fn

    async def release(self, value: Any, key: Any) -> None:
        for kept in self._filter(value, ()):
            await super().release(kept, key)

    def _filter(self, value: Any, path: Path) -> list[Any]:
        """What is left of `value`, in a list that is empty if nothing is."""
        fields = fields_of(value)
        if fields is None:
            return [value] if self._accepts(path) else []
        kept = [
            (name, left)
            for index, (name, field) in enumerate(fields)
            for left in self._filter(field, (*path, name or index))
        ]
        if not kept:
            return []
        names, values = zip(*kept)
        if len(kept) == len(fields) or type(value) is tuple:
            return [build(container_of(value), names, values)]
        return [build(dict if all(names) else None if any(names) else list, names, values)]


class PeriodicReleaseManager(_Relay):
    """Releases every n-th value or, given a `timedelta`, the first after that much time since the last."""

    def __init__(self, release_manager: ReleaseManager, periodicity: int | datetime.timedelta) -> None:
        super().__init__([release_manager])
        if not isinstance(periodicity, datetime.timedelta):
            check_integer("periodicity", periodicity, least=1)
        elif periodicity <= datetime.timedelta(0):
            raise FedtypesValueError(f"`periodicity` must be positive, found {periodicity}")
        self._period, self._count, self._last = periodicity, 0, time.monotonic()

    async def release(self, value: Any, key: Any) -> None:
        self._count += 1
        if isinstance(self._period, datetime.timedelta):
            is_due = time.monotonic() - self._last >= self._period.total_seconds()
        else:
            is_due = self._count % self._period == 0
        if is_due:
            self._last = time.monotonic()
            await super().release(value, key)

    async def rewind(self, key: int, count: int) -> None:
        self._count = count
        await super().rewind(
            key, 0 if isinstance(self._period, datetime.timedelta) else count // self._period
        )
