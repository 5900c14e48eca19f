"""Experiments: client data, partitioners, samplers and the training loop."""

from fedtypes.simulation.client_states import ClientStateStore
from fedtypes.simulation.clock.delays import GroupDelay, LogNormalDelay, ProportionalDelay, TraceDelay, Visit
from fedtypes.simulation.clock.settings import VirtualClock
from fedtypes.simulation.composition import (
    compose_dataset_computation_with_computation,
    compose_dataset_computation_with_iterative_process,
    compose_dataset_computation_with_learning_process,
)
from fedtypes.simulation.data.client_data import ClientData
from fedtypes.simulation.data.loaders.cifar import load_cifar10, load_cifar100
from fedtypes.simulation.data.loaders.emnist import load_emnist
from fedtypes.simulation.data.loaders.hugging_face import load_hugging_face
from fedtypes.simulation.data.loaders.image_folders import load_image_folder
from fedtypes.simulation.data.loaders.mnist import load_digits, load_fashion_mnist, load_mnist
from fedtypes.simulation.data.loaders.tff import (
    load_federated_cifar100,
    load_federated_emnist,
    load_federated_shakespeare,
)
from fedtypes.simulation.data.partitioners import (
    partition_by_labels,
    partition_dirichlet,
    partition_iid,
    partition_power_law,
    partition_shards,
)
from fedtypes.simulation.data.readers.idx import read_idx
from fedtypes.simulation.data.samplers import EpochSampler, PoissonSampler, UniformSampler
from fedtypes.simulation.data.selection import ClientSelection
from fedtypes.simulation.data.settings import ById, ByShare
from fedtypes.simulation.data.sized_partitioners import partition_by_sizes, partition_inner_dirichlet
from fedtypes.simulation.data.tables.schema import TableSchema
from fedtypes.simulation.experiments.results.plots import plot_runs
from fedtypes.simulation.experiments.results.runs import Run, load_runs
from fedtypes.simulation.experiments.results.tables import ResultTable, tabulate_runs
from fedtypes.simulation.experiments.running import run_experiment
from fedtypes.simulation.training.board import TrainingBoard
from fedtypes.simulation.training.example_budget import calibrate_dp_sgd
from fedtypes.simulation.training.export import load_weights, save_weights
from fedtypes.simulation.training.loop import run_training_process
from fedtypes.simulation.training.personal import PersonalModels
from fedtypes.simulation.training.stopping import EarlyStopping

__all__ = [
    "ById",
    "ByShare",
    "ClientData",
    "ClientSelection",
    "ClientStateStore",
    "EarlyStopping",
    "EpochSampler",
    "GroupDelay",
    "LogNormalDelay",
    "PersonalModels",
    "PoissonSampler",
    "ProportionalDelay",
    "ResultTable",
    "Run",
    "TableSchema",
    "TraceDelay",
    "TrainingBoard",
    "UniformSampler",
    "VirtualClock",
    "Visit",
    "calibrate_dp_sgd",
    "compose_dataset_computation_with_computation",
    "compose_dataset_computation_with_iterative_process",
    "compose_dataset_computation_with_learning_process",
    "load_cifar10",
    "load_cifar100",
    "load_digits",
    "load_emnist",
    "load_fashion_mnist",
    "load_federated_cifar100",
    "load_federated_emnist",
    "load_federated_shakespeare",
    "load_hugging_face",
    "load_image_folder",
    "load_mnist",
    "load_runs",
    "load_weights",
    "partition_by_labels",
    "partition_by_sizes",
    "partition_dirichlet",
    "partition_iid",
    "partition_inner_dirichlet",
    "partition_power_law",
    "partition_shards",
    "plot_runs",
    "read_idx",
    "run_experiment",
    "run_training_process",
    "save_weights",
    "tabulate_runs",
]
