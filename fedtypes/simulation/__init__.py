"""Experiments: client data, partitioners, samplers and the training loop."""

from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.composition import (
    compose_dataset_computation_with_computation,
    compose_dataset_computation_with_iterative_process,
    compose_dataset_computation_with_learning_process,
)
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.images import load_digits, load_fashion_mnist, load_mnist
from fedtypes.simulation.data.partitioners import (
    partition_by_labels,
    partition_dirichlet,
    partition_iid,
    partition_power_law,
    partition_shards,
)
from fedtypes.simulation.data.readers.idx import read_idx
from fedtypes.simulation.data.samplers import EpochSampler, PoissonSampler, UniformSampler
from fedtypes.simulation.data.tables.schema import TableSchema

__all__ = [
    "ClientData",
    "ClientStateStore",
    "EpochSampler",
    "PoissonSampler",
    "TableSchema",
    "UniformSampler",
    "compose_dataset_computation_with_computation",
    "compose_dataset_computation_with_iterative_process",
    "compose_dataset_computation_with_learning_process",
    "load_digits",
    "load_fashion_mnist",
    "load_mnist",
    "partition_by_labels",
    "partition_dirichlet",
    "partition_iid",
    "partition_power_law",
    "partition_shards",
    "read_idx",
]
