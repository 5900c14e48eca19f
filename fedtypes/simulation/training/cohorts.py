"""Who the clients of a round are, so that what the loop tells of them has their ids."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from fedtypes.algorithms.rounds.settings import ClientInput, declared_settings
from fedtypes.core.containers import fields_of
from fedtypes.core.errors import Code, FedtypesError, FedtypesTypeError, name_client, warn
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.types import SequenceType
from fedtypes.simulation.data.selection import ClientSelection


def ids_of(cohort: Any) -> list[Any] | None:
    """The ids of a selected cohort, if it tells them."""
    return list(cohort) if isinstance(cohort, Mapping) else getattr(cohort, "client_ids", None)


def datasets_of(cohort: Any) -> Any:
    """A selected cohort as a process takes it."""
    return list(cohort.values()) if isinstance(cohort, Mapping) else cohort


def shortened(member: Any, batches: int) -> Any:
    """A member of a cohort with at most so many batches, and with its settings if it has any."""
    if isinstance(member, ClientInput):
        return member._replace(dataset=shortened(member.dataset, batches))
    return member.take(batches) if batches else []


def check_settings(data_type: Any, select: object) -> None:
    """Raises unless a selection fills just the settings that a process takes with each client's data."""
    wanted = declared_settings(data_type)
    takes_batches = isinstance(getattr(data_type, "member", data_type), SequenceType)
    if not isinstance(select, ClientSelection) or not (wanted or takes_batches):
        return
    for name in sorted(wanted.keys() - select.settings_type.keys()):
        hint = f"give the `ClientSelection` `settings={{{name!r}: ...}}`"
        raise FedtypesTypeError(f"the process needs the setting {name!r} of each client", hint=hint)
    for name in sorted(select.settings_type.keys() - wanted.keys()):
        hint = "give its builder `client_settings=selection.settings_type`"
        raise FedtypesTypeError(f"the process does not take the clients' setting {name!r}", hint=hint)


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
