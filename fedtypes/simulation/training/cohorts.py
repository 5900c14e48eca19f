"""Who the clients of a round are, so that what the loop tells of them has their ids."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fedtypes.core.containers import fields_of
from fedtypes.core.errors import Code, FedtypesError, name_client, warn
from fedtypes.core.language.dataset import Dataset


def ids_of(cohort: Any) -> list[Any] | None:
    """The ids of a selected cohort, if it tells them."""
    return list(cohort) if isinstance(cohort, Mapping) else getattr(cohort, "client_ids", None)


def datasets_of(cohort: Any) -> Any:
    """A selected cohort as a process takes it."""
    return list(cohort.values()) if isinstance(cohort, Mapping) else cohort


@contextlib.contextmanager
def naming_clients(ids: Sequence[Any] | None) -> Iterator[None]:
    """Makes an error name its client by id."""
    try:
        yield
    except FedtypesError as error:
        name_client(error, ids or ())
        raise


def keyed_by_client(metrics: dict[str, Any], ids: Sequence[Any] | None) -> dict[str, Any]:
    """`metrics` in which each dataset called `per_client` has become a dict by id, or else by position."""
    keyed = {name: keyed_by_client(x, ids) if type(x) is dict else x for name, x in metrics.items()}
    if isinstance(each := metrics.get("per_client"), Dataset):
        rows = list(each)
        names = ids if ids is not None and len(ids) == len(rows) else range(len(rows))
        if len(set(map(str, names))) == len(rows) and all(fields_of(row) for row in rows):
            keyed["per_client"] = dict(zip(map(str, names), rows))
    return keyed


def warn_of_strangers(stored: Collection[Any], client_ids: Collection[Any], *, are_all: bool) -> bool:
    """Whether some `stored` ids are no client's. Unless the ids `are_all`, only near misses tell."""
    known = set(client_ids)
    alike = {str(name): name for name in known}
    strangers = [name for name in stored if name not in known and (are_all or str(name) in alike)]
    if strangers:
        first, count = min(strangers, key=str), len(strangers)
        warn(
            f"states are stored under {count} id{'s' * (count > 1)} that no client has, such as {first!r}",
            Code.UNUSED,
            hint=f"did you mean {alike[str(first)]!r}?" if str(first) in alike else None,
        )
    return bool(strangers)
