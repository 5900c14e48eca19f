"""Ways to give each client its own value of a setting."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedtypes.algorithms.attacks.roles import HOSTILE
from fedtypes.core.checks import check_instance, check_integer, check_number, choices
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError, error_prefix
from fedtypes.simulation.data.common import generator


def _to_tuple(values: Any) -> tuple[Any, ...]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise FedtypesTypeError(f"`ByShare` takes a list of values and one of shares, found {values!r}")
    return tuple(values)


@attrs.frozen
class ByShare:
    """Divides the clients at random into lasting groups, one for each of `values`.

    The groups' sizes are as near to their `shares`, which add up to 1 and are equal by default, as whole
    clients allow. The selection's seed and the setting's name fix who is in which.
    """

    values: Sequence[Any] = attrs.field(converter=_to_tuple)
    shares: Sequence[float] | None = attrs.field(default=None, converter=attrs.converters.optional(_to_tuple))

    def __attrs_post_init__(self) -> None:
        if not self.values:
            raise FedtypesValueError("`ByShare` needs at least one value")
        if self.shares is None:
            return
        if len(self.shares) != len(self.values):
            raise FedtypesValueError(f"there are {len(self.values)} values and {len(self.shares)} shares")
        total = sum(check_number("shares", share, "[0, 1]") for share in self.shares)
        if abs(total - 1) > 1e-6:
            raise FedtypesValueError(f"the shares must add up to 1, and add up to {total:g}")

    def _assign(self, ids: Sequence[str], random: np.random.Generator) -> list[Any]:
        shares = np.array(self.shares or [1] * len(self.values), float)
        exact = np.round(shares / shares.sum() * len(ids), 9)
        sizes = exact.astype(int)
        sizes[np.argsort(sizes - exact, kind="stable")[: len(ids) - sizes.sum()]] += 1
        return [self.values[group] for group in random.permutation(np.repeat(np.arange(len(sizes)), sizes))]


@attrs.frozen
class ById:
    """Gives each client its entry in `values`, or else `default`. The id 7 stands for "7"."""

    values: Mapping[Any, Any] = attrs.field(validator=lambda _, __, x: check_instance("values", x, Mapping))
    default: Any = None

    def _assign(self, ids: Sequence[str], random: np.random.Generator) -> list[Any]:
        values = {str(name): value for name, value in self.values.items()}
        for name in sorted(values.keys() - set(ids)):
            raise FedtypesValueError(f"there is no client {name!r}", hint=choices(name, ids))
        if self.default is None and len(values) < len(ids):
            name = next(name for name in ids if name not in values)
            raise FedtypesValueError(f"client {name!r} has no value", hint="give it one, or give a `default`")
        return [values.get(name, self.default) for name in ids]


def fill(settings: Any, ids: Sequence[str], seed: int) -> dict[str, np.ndarray]:
    """For each setting, the values of all clients in their order."""
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise FedtypesTypeError(f"`settings` must be a dict by name, found {settings!r}")
    columns = {}
    for name, source in settings.items():
        with error_prefix(f"the setting {name!r}"):
            columns[name] = _column(name, source, ids, generator(seed, f"setting {name}"))
    return columns


def _column(name: str, source: Any, ids: Sequence[str], random: np.random.Generator) -> np.ndarray:
    if isinstance(source, ByShare | ById):
        values = source._assign(ids, random)
    else:
        values = list(map(source, ids)) if callable(source) else [source] * len(ids)
    # The type must not depend on whether a small group happens to be empty.
    possible = [*values, *(source.values if isinstance(source, ByShare) else ())]
    if name in ("epochs", "steps"):
        for value in possible:
            check_integer(name, value, 0, 2**31 - 1)
    if name == HOSTILE and isinstance(source, ByShare) and not any(values):
        shares = source.shares or [1] * len(source.values)
        if any(share and is_hostile for is_hostile, share in zip(source.values, shares)):
            hint = "raise it, or set it to 0 for a run without attackers"
            raise FedtypesValueError(
                f"so small a share makes none of the {len(ids)} clients hostile", hint=hint
            )
    return np.array(values, _dtype(possible))


def _dtype(values: Sequence[Any]) -> Any:
    if all(isinstance(value, str) for value in values):
        return str
    is_bool = [isinstance(value, bool | np.bool_) for value in values]
    if all(is_bool):
        return bool
    if any(is_bool) or not all(isinstance(value, numbers.Real) for value in values):
        kinds = " and ".join(sorted({type(value).__name__ for value in values}))
        hint = "to give clients different values, use `ById`, `ByShare` or a function of the id"
        raise FedtypesTypeError(
            f"its values must be all numbers, booleans or texts, found {kinds}", hint=hint
        )
    if not all(isinstance(value, numbers.Integral) for value in values):
        return np.float32
    return np.int32 if max(map(abs, values)) < 2**31 else np.int64
