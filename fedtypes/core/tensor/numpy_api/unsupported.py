"""The functions that people often try on traced arrays, with what to write instead."""

from typing import Any

import numpy as np

from fedtypes.core.tensor.array import implements
from fedtypes.core.tensor.refusals import refusal

_SIZE_DEPENDS_ON_VALUES: dict[Any, str] = {
    np.nonzero: "keep the mask, and choose with `np.where(mask, x, 0)`",
    np.flatnonzero: "keep the mask, and choose with `np.where(mask, x, 0)`",
    np.argwhere: "keep the mask, and choose with `np.where(mask, x, 0)`",
    np.unique: "count each of `n` possible values with `ft.ops.scatter_add(ft.ops.zeros(n), x, 1)`",
    np.bincount: "write `ft.ops.scatter_add(ft.ops.zeros(n, np.int32), x, 1)`",
}
_WRITES_IN_PLACE: dict[Any, str] = {
    np.copyto: "use the value itself, or spread it with `ft.ops.full(shape, value)`",
    np.put: "write `x = ft.ops.index_update(x, index, value)`",
    np.put_along_axis: "write `x = ft.ops.index_update(x, (rows, columns), value)`",
    np.putmask: "write `x = np.where(mask, value, x)`",
    np.fill_diagonal: "write `x = np.where(np.eye(n, dtype=bool), value, x)`",
}

for _function, _hint in _SIZE_DEPENDS_ON_VALUES.items():
    _message = f"np.{_function.__name__} gives a number of elements that is unknown while tracing"
    implements(_function)(refusal(_message, _hint))
for _function, _hint in _WRITES_IN_PLACE.items():
    implements(_function)(refusal(f"np.{_function.__name__} writes in place, and tracing cannot", _hint))
implements((np.add, "at"))(
    refusal(
        "np.add.at writes in place, and tracing cannot", "write `x = ft.ops.scatter_add(x, index, values)`"
    )
)
