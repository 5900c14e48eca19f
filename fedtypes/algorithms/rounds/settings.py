"""Per-client settings: what an experiment tells each client, such as its role or its number of epochs.

They come with the client's data. So they are no state, and nothing in them depends on earlier rounds.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs

import fedtypes as ft
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError

AMOUNTS_OF_WORK = ("epochs", "steps")
"""The settings that all training obeys."""


class ClientInput(NamedTuple):
    """What stands for a client in the cohort of a process that has `client_settings`. A pair will do."""

    dataset: Any
    settings: Any


@attrs.frozen(eq=False)
class Settings(Mapping[str, Any]):
    """One client's settings by name."""

    _values: dict[str, Any] = attrs.Factory(dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            hint = f"give the builder `client_settings={{{name!r}: dtype}}`, and the selection `settings`"
            raise FedtypesValueError(f"the clients have no setting {name!r}", hint=hint)
        return self._values[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def to_setting_types(declared: Any) -> dict[str, ft.Type]:
    """The checked form of the option `client_settings`."""
    declared = {} if declared is None else declared
    if not isinstance(declared, Mapping) or not all(isinstance(name, str) for name in declared):
        hint = 'write `selection.settings_type`, or `{"epochs": np.int32}`'
        raise FedtypesTypeError(
            f"`client_settings` must give a type for each name, found {declared!r}", hint=hint
        )
    types = {name: ft.to_type(type_) for name, type_ in declared.items()}
    for name, type_ in types.items():
        if not isinstance(type_, ft.TensorType):
            raise FedtypesTypeError(f"the setting {name!r} must be a tensor, found {type_}")
        if name in AMOUNTS_OF_WORK and (type_.shape != () or type_.dtype.kind not in "iu"):
            raise FedtypesTypeError(f"the setting {name!r} must be one integer, found {type_}")
    if types.keys() >= set(AMOUNTS_OF_WORK):
        raise FedtypesValueError("clients can have the setting 'epochs' or 'steps', and not both")
    return types


def declared_settings(data_type: Any) -> dict[str, ft.Type]:
    """The types of the settings in what a process takes of each client, placed or not."""
    member = getattr(data_type, "member", data_type)
    if isinstance(member, ft.StructType) and member.python_container is ClientInput:
        return dict(member["settings"].items())
    return {}
