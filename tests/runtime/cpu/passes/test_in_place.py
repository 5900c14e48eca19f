"""Tables that a loop changes in place, and neighbours that it must copy."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes import ops
from tests.runtime.comparing import check, integers


def embedding_gradient(table, tokens):
    return ft.grad(lambda table: np.sum(ops.gather(table, tokens) * tokens[:, None].astype(np.float32)))(
        table
    )


TABLE_STEPS = {
    "a sparse update": lambda table, i: (table - 0.5 * embedding_gradient(table, i), None),
    "a sparse sum": lambda table, i: (table + embedding_gradient(table, i) * 2, None),
    "a gradient minus the table": lambda table, i: (2 * embedding_gradient(table, i) - table, None),
    "a scatter into ones": lambda table, i: (table - 2 * ops.scatter_add(np.ones_like(table), i, 1.0), None),
    "rows that change": lambda table, i: (ops.index_update(table, i[0], table[i[1]] + 1), None),
    "old rows read late": lambda table, i: (ops.scatter_add(table, i, 1.0), table[i] + np.sum(table)),
    "new rows read": lambda table, i: ((new := ops.scatter_add(table, i, 1.0)), new[i]),
    "an inner loop": lambda table, i: (
        ops.scan(lambda t, k: (ops.index_update(t, k, t[k] + 1), None), table, i)[0],
        table[0],
    ),
}


@pytest.mark.parametrize("step", TABLE_STEPS.values(), ids=TABLE_STEPS)
def test_a_table_in_a_loop(step):
    tokens = integers(4, 5, low=0, high=7, dtype=np.int32)
    check(lambda table, tokens: ops.scan(step, table, tokens), integers(200, 3), tokens, unknown=[1])
