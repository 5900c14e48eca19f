"""Experiments: client data, partitioners, samplers and the training loop."""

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
    "EpochSampler",
    "PoissonSampler",
    "TableSchema",
    "UniformSampler",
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
