"""Random well-typed federated programs, with arguments for them."""

import attrs
import numpy as np
from hypothesis import strategies as st

import fedtypes as ft

# Few shapes, so that the compiled backend meets the same kernels again.
VECTOR, COUNT = ft.to_type("float32[3]"), ft.to_type("int32")
SERVER_VECTOR, CLIENT_VECTORS = ft.type_at_server(VECTOR), ft.type_at_clients(VECTOR)
SERVER_COUNT, CLIENT_COUNTS = ft.type_at_server(COUNT), ft.type_at_clients(COUNT)
SERVER_DATA, CLIENT_DATA = (
    place(ft.SequenceType(VECTOR)) for place in (ft.type_at_server, ft.type_at_clients)
)
CLIENT_ROWS = ft.type_at_clients("float32[?,3]")
PARAMETERS = (
    SERVER_VECTOR,
    SERVER_COUNT,
    SERVER_DATA,
    CLIENT_VECTORS,
    CLIENT_COUNTS,
    CLIENT_DATA,
    CLIENT_ROWS,
)


def mapped(function):
    return lambda *values: ft.federated_map(function, values if len(values) > 1 else values[0])


def decayed_sum(values):
    """An aggregation that is associative, and depends on the order of the clients."""
    return ft.federated_aggregate(
        values,
        (np.zeros(3, np.float32), 1.0),
        lambda state, x: (state[0] * 0.9 + x, state[1] * 0.9),
        lambda a, b: (a[0] * b[1] + b[0], a[1] * b[1]),
        lambda state: state[0],
    )


def selected(counts, table):
    keys = ft.federated_map(lambda n: np.stack([n % 3, 2 - n % 3]), counts)
    return ft.federated_select(keys, ft.federated_value(2, ft.SERVER), table, lambda x, key: x * x[key] / 9)


def gossiped(values):
    first = ft.federated_value(np.zeros(2, np.int32), ft.CLIENTS)
    return ft.federated_gossip(values, first, ft.federated_map(lambda x: np.tanh(x[:2]), values))


def noisy(count, values):
    keys = ft.federated_split_key(ft.federated_map(ft.ops.random.key, count))
    return ft.federated_map(lambda key, x: x + ft.ops.random.uniform(key, (3,)), (keys, values))


def small(counts):
    return ft.federated_map(lambda n: n % 8, counts)


def via_struct(values, counts):
    return ft.federated_sum({"values": values, "inner": (small(counts), ())})["values"]


# Each is a function, and the types of its operands.
STEPS = [
    (ft.federated_broadcast, SERVER_VECTOR),
    (ft.federated_broadcast, SERVER_COUNT),
    (ft.federated_broadcast, SERVER_DATA),
    (lambda: ft.federated_value(np.ones(3, np.float32), ft.CLIENTS),),
    (lambda: ft.federated_eval(lambda: 3, ft.CLIENTS),),
    (mapped(np.tanh), CLIENT_VECTORS),
    (mapped(lambda a, b: a - b), CLIENT_VECTORS, CLIENT_VECTORS),
    (mapped(lambda a, b: a - b), SERVER_VECTOR, SERVER_VECTOR),
    (mapped(lambda x, rows: rows * np.tanh(x)), CLIENT_VECTORS, CLIENT_ROWS),
    (mapped(lambda rows: np.sum(rows, axis=0)), CLIENT_ROWS),
    (mapped(lambda rows: ft.Dataset.from_tensor_slices(rows)), CLIENT_ROWS),
    (ft.federated_sum, CLIENT_VECTORS),
    (ft.federated_mean, CLIENT_VECTORS),
    (ft.federated_mean, CLIENT_VECTORS, CLIENT_COUNTS),
    (ft.federated_min, CLIENT_VECTORS),
    (ft.federated_max, CLIENT_COUNTS),
    (decayed_sum, CLIENT_VECTORS),
    (via_struct, CLIENT_VECTORS, CLIENT_COUNTS),
    (lambda n: ft.federated_secure_sum(small(n), 7), CLIENT_COUNTS),
    (lambda n: ft.federated_secure_sum_bitwidth(small(n), 3), CLIENT_COUNTS),
    (lambda n: ft.federated_secure_modular_sum(small(n), 8), CLIENT_COUNTS),
    (ft.federated_collect, CLIENT_VECTORS),
    (selected, CLIENT_COUNTS, SERVER_VECTOR),
    (gossiped, CLIENT_VECTORS),
    (noisy, SERVER_COUNT, CLIENT_VECTORS),
    (ft.sequence_sum, CLIENT_DATA),
    (ft.sequence_sum, SERVER_DATA),
    (lambda data: ft.sequence_map(np.tanh, data), CLIENT_DATA),
    (lambda data, x: ft.sequence_reduce(data, x, lambda a, b: a / 2 + b), CLIENT_DATA, CLIENT_VECTORS),
]


@attrs.frozen
class Program:
    """Steps, each with numbers that pick its operands among the values of the right type, latest first."""

    steps: list

    def computation(self):
        def run(arguments):
            values = list(arguments)
            for index, picks in self.steps:
                function, *wanted = STEPS[index]
                options = [[v for v in values if t.is_assignable_from(v.type_signature)] for t in wanted]
                values.append(function(*(own[-1 - pick % len(own)] for own, pick in zip(options, picks))))
            return values[len(PARAMETERS) :][-4:]

        return ft.federated_computation(run, ft.StructType(PARAMETERS))


# Uniform, since Hypothesis would favour the first steps of the table.
programs = (
    st.integers(0, 2**32)
    .map(np.random.default_rng)
    .map(
        lambda rng: Program(
            [(int(rng.integers(len(STEPS))), rng.integers(2, size=2).tolist()) for _ in range(8)]
        )
    )
)


def arguments(clients):
    rng = np.random.default_rng(clients)

    def floats(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def ragged():
        return [floats(position % 4, 3) for position in range(clients)]

    datasets = [ft.Dataset.from_tensor_slices(rows) for rows in ragged()]
    counts = rng.integers(8, size=clients, dtype=np.int32)
    return [floats(3), 5, list(floats(2, 3)), list(floats(clients, 3)), list(counts), datasets, ragged()]


def arrays_in(result):
    """The arrays of a result in order, those in its datasets too."""
    leaves = ft.tree_leaves(result)
    return [x for leaf in leaves for x in (arrays_in(list(leaf)) if isinstance(leaf, ft.Dataset) else [leaf])]


def bits(result):
    return [(x.dtype, x.shape, np.where(x != x, np.nan, x).tobytes()) for x in arrays_in(result)]
