"""Chooses the sizes at which a module is exported, and makes sure that the export holds at the others."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import fedtypes as ft
from fedtypes.core.containers import tree_like
from fedtypes.core.types.leaves import tensor_types
from fedtypes.learning.frameworks import samples, trials
from fedtypes.learning.frameworks.aten.guards import Breach
from fedtypes.learning.frameworks.source import Unconvertible

# A longer axis, or more elements, cost too much for a trial.
_LONGEST_TRIAL, _LARGEST_TRIAL = 2100, 2**22
# No batch has so many rows. A guard against that is about 32-bit indices.
_MOST_ROWS = 2**20


def export_samples(x_type: ft.Type) -> Iterator[Any]:
    """An export takes a size of 1, or two equal sizes, for the rule. So large, oblong inputs come first."""

    def excess(type_: ft.Type) -> int:
        return max(0, _count(leaf.shape for leaf in tensor_types(type_)) - _LARGEST_TRIAL)

    lengths = [lambda axis: 32 * (axis + 1), *(lambda _, n=n: n for n in (48, 32, 12, 5, 3))]
    types = [samples.sized(x_type, rows, length) for rows in trials.SIZES for length in lengths]
    return map(samples.made_up, sorted(dict.fromkeys(types), key=excess))


def limits_among(breaches: Sequence[Breach]) -> list[Breach]:
    """Those that are too large to try, from whose sizes on data must be refused."""
    limits = [breach for breach in breaches if not _can_try(breach)]
    for limit in limits:
        if limit.axis == 0 and limit.size < _MOST_ROWS:
            raise Unconvertible(f"its Python code branches on a size, at {limit.size} rows")
    return limits


def check_limits(limits: Sequence[Breach], x: Any, title: str) -> None:
    """Raises, when the data arrives, if `x` reaches a limit."""
    for limit in limits:
        size = ft.ops.asarray(ft.tree_leaves(x)[limit.inputs[0]].shape[limit.axis], np.int64)
        message = f"{title} was converted for sizes below {limit.size} on axis {limit.axis}"
        ft.ops.check(size < limit.size, f"{message}: pass `convert=False` for larger ones")


def check_breaches(trial: trials.Trial, breaches: Sequence[Breach], like: Any) -> None:
    """Raises `Unconvertible` if the conversion differs from the module at one of the small breaches."""
    for breach in filter(_can_try, breaches):
        trial.trace()  # A failure here has nothing to do with the size.
        try:
            # The module may take only round sizes, as a U-Net does.
            any(trial.compare(_made_up(like, breach.shapes_at(size))) for size in _sizes_from(breach))
        except Unconvertible as error:
            # An error will do for inputs that do not fit each other, such as a mask shorter than its text.
            if not (breach.is_partial and isinstance(error, trials.TrialRefused)):
                raise Unconvertible(f"its Python code branches on a size: {error.message}") from error


def _sizes_from(breach: Breach) -> list[int]:
    """Its size, and then the next multiples of 8 and of 32 away from the exported size."""
    sign = 1 if breach.is_below else -1
    rounded = [sign * (sign * breach.size // unit) * unit for unit in (8, 32)]
    return [size for size in dict.fromkeys([breach.size, *rounded]) if size]


def _made_up(like: Any, shapes: Iterable[Any]) -> Any:
    types = [ft.TensorType(leaf.dtype, shape) for leaf, shape in zip(ft.tree_leaves(like), shapes)]
    return tree_like(like, map(samples.made_up, types))


def _can_try(breach: Breach) -> bool:
    is_small = breach.size <= _LONGEST_TRIAL and _count(breach.shapes_at(breach.size)) <= _LARGEST_TRIAL
    return is_small or breach.is_below


def _count(shapes: Iterable[Any]) -> int:
    return sum(map(math.prod, shapes))
