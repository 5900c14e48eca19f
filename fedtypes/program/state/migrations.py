"""How the state in an earlier release's checkpoint becomes that of the same program today."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedtypes.core.types import SequenceType, StructType, TensorType, Type
from fedtypes.core.types.leaves import count_leaves

# The fields of the training loop's checkpoint that release 0.1.0 did not have, each with its section.
_ADDED_FIELDS = (("trainer", "privacy_account"), ("loop", "diverged"), ("loop", "best"))


def without_added_fields(structure: Any, found: Type) -> tuple[Any, dict[tuple[str, str], Any]]:
    """`structure` without the added fields that the stored type lacks, and the values that it has there."""
    absent = {}
    for section, name in _ADDED_FIELDS:
        if _has(structure, section, name) and not _stores(found, section, name):
            rest = dict(structure[section])
            absent[section, name] = rest.pop(name)
            structure = {**structure, section: rest}
    return structure, absent


def with_added_fields(state: Any, structure: Any, absent: Mapping[tuple[str, str], Any]) -> Any:
    """A state that was read without the `absent` fields, with them in their places in `structure`."""
    for section in {section for section, _ in absent}:
        fields = state[section] | {name: x for (place, name), x in absent.items() if place == section}
        state[section] = {name: fields[name] for name in structure[section]}
    return state


def _has(structure: Any, section: str, name: str) -> bool:
    part = structure.get(section) if isinstance(structure, dict) else None
    return isinstance(part, dict) and name in part


def _stores(found: Type, section: str, name: str) -> bool:
    part = dict(found.items()).get(section) if isinstance(found, StructType) else None
    return isinstance(part, StructType) and name in dict(part.items())


def without_frozen_updates(
    found: Type, expected: Type, leaves: Sequence[np.ndarray]
) -> tuple[Type, list[bool]]:
    """The stored type as it is today, and for each stored leaf whether it is still there.

    In release 0.1.0, the `buffer` of an asynchronous server had room for updates to frozen weights. It held
    zeros, and has `<>` in their place now.
    """
    kept: list[bool] = []

    def migrate(old: Type, new: Type, path: tuple[str | None, ...]) -> Type:
        if isinstance(old, StructType) and isinstance(new, StructType) and len(old) == len(new):
            fields = zip(old.items(), new)
            return StructType([(name, migrate(a, b, (*path, name))) for (name, a), b in fields])
        is_update = ("buffer", "non_trainable") in itertools.pairwise(path) and isinstance(old, TensorType)
        is_gone = is_update and new == StructType([]) and not leaves[len(kept)].any()
        kept.extend([not is_gone] * count_leaves(old))
        return new if is_gone else old

    return migrate(found, expected, ()), kept


def with_widened_floats(found: Type, expected: Type) -> Type:
    """The stored type with float32 for float16, wherever the program has that today. Widening is exact.

    Release 0.1.0 kept the weights of a float16 PyTorch module as they were.
    """
    if isinstance(found, StructType) and isinstance(expected, StructType) and len(found) == len(expected):
        fields = zip(found.items(), expected)
        return StructType([(name, with_widened_floats(old, new)) for (name, old), new in fields])
    if isinstance(found, SequenceType) and isinstance(expected, SequenceType):
        return SequenceType(with_widened_floats(found.element, expected.element))
    if isinstance(found, TensorType) and isinstance(expected, TensorType):
        is_widened = found.dtype == np.float16 and expected.dtype == np.float32
        return TensorType(np.float32, found.shape) if is_widened else found
    return found
