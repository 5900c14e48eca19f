"""How the state in an earlier release's checkpoint becomes that of the same program today."""

import itertools
from collections.abc import Sequence

import numpy as np

from fedtypes.core.types import StructType, TensorType, Type
from fedtypes.core.types.leaves import count_leaves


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
