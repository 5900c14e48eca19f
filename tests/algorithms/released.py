"""The programs whose files, written by release 0.1.0, lie in `stored`. They use only what it had."""

import numpy as np

import fedtypes as ft
from fedtypes import algorithms, simulation
from fedtypes.learning import layers, losses, optimizers

_RNG = np.random.default_rng(0)
ROWS = {"x": _RNG.normal(size=(24, 16)).astype(np.float32), "y": _RNG.integers(0, 2, 24, np.int32)}
POPULATION = simulation.ClientData.from_arrays(ROWS, list("abc" * 8))
SELECTION = simulation.ClientSelection(POPULATION, batch_size=4)
BATCH = {"x": "float32[?,16]", "y": "int32[?]"}
LOSS = losses.SparseCategoricalCrossentropy(from_logits=True)
SGD, RING = optimizers.build_sgdm(0.1), algorithms.topologies.ring(3)


def dense():
    return ft.learning.from_layers([layers.Dense(2)], BATCH, LOSS)


def cnn():
    stack = [layers.Reshape((4, 4, 1)), layers.Conv2D(2, 3, padding="same", activation="relu")]
    stack += [layers.BatchNormalization(), layers.MaxPool2D(2), layers.Flatten(), layers.Dense(2)]
    return ft.learning.from_layers(stack, BATCH, LOSS)


def partly_frozen():
    stack = [layers.Dense(3, trainable=False), layers.BatchNormalization(), layers.Dense(2)]
    return ft.learning.from_layers(stack, BATCH, LOSS)


def partly_frozen_module(convert=True):
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(16, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2))
    rng = np.random.default_rng(1)
    for parameter in module.parameters():
        parameter.data = torch.from_numpy(rng.uniform(-1, 1, parameter.shape).astype(np.float32))
    module[0].requires_grad_(False)
    return ft.learning.from_torch_module(module, BATCH, LOSS, convert=convert)


def float16_module():
    import torch

    module = torch.nn.Linear(16, 2).half()
    for parameter in module.parameters():
        parameter.data.fill_(0.25)
    return ft.learning.from_torch_module(module, {"x": "float16[4,16]", "y": "int32[4]"}, LOSS)


def train_in_float16(rounds, folder):
    rows = ft.Dataset.from_tensor_slices({"x": ROWS["x"].astype(np.float16), "y": ROWS["y"]})
    process = algorithms.build_weighted_fed_avg(float16_module(), SGD, optimizers.build_sgdm(1.0, 0.5))
    return simulation.run_training_process(
        process,
        lambda round_num: [rows.batch(4, drop_remainder=True)],
        rounds,
        program_state_manager=ft.program.FileProgramStateManager(folder, keep_total=1),
    ).global_model_weights


def clipped_fed_avg(model):
    clipping = algorithms.aggregators.build_fixed_clip_norm_mean_process(
        clip_norm=0.1, model_update_type=ft.learning.weights_type_from_model(model).trainable
    )
    return algorithms.build_weighted_fed_avg(model, SGD, model_aggregator=clipping)


def adaptive_fed_avg(model):
    plateau = algorithms.create_reduce_lr_on_plateau(0.1, window_size=2, patience=1)
    return algorithms.build_adaptive_fed_avg(model, plateau, plateau)


PROCESSES = {
    "fed_avg": lambda: algorithms.build_weighted_fed_avg(dense(), SGD, optimizers.build_adam(0.01)),
    "clipped_fed_avg": lambda: clipped_fed_avg(dense()),
    "adaptive_fed_avg": lambda: adaptive_fed_avg(dense()),
    "fed_per": lambda: algorithms.build_weighted_fed_avg(dense(), SGD, local_weights=["dense/bias"]),
    "scaffold": lambda: algorithms.build_scaffold(dense(), SGD, num_clients=3),
    "simple_fedavg": lambda: algorithms.simple_fedavg.build_federated_averaging_process(dense()),
    "cnn": lambda: algorithms.build_weighted_fed_avg(cnn(), SGD),
    "fed_buff": lambda: algorithms.build_fed_buff(partly_frozen(), SGD, buffer_size=2),
    "decentralized": lambda: algorithms.build_decentralized_sgd(partly_frozen(), SGD, RING),
    "torch": lambda: algorithms.build_weighted_fed_avg(partly_frozen_module(), SGD),
    "opaque_torch": lambda: algorithms.build_fed_buff(partly_frozen_module(False), SGD, buffer_size=2),
}


def first_round(process, initialize, next_round):
    """What the two computations of `process` give, or those from its files."""
    more = []
    if isinstance(process, algorithms.AsynchronousProcess):
        more.append([1, 2, 3])
    elif getattr(process, "initialize_client", None) is not None:
        more.append([process.initialize_client()] * 3)
    if isinstance(process, algorithms.DecentralizedProcess):
        more.append(RING.mixing(0))
    return next_round(initialize(), SELECTION(1), *more)


def train(process, rounds, folder):
    """The state after that many rounds, from the checkpoint in `folder` if there is one."""
    manager = ft.program.FileProgramStateManager(folder, keep_total=1)
    return simulation.run_training_process(process, SELECTION, rounds, program_state_manager=manager)


def weights_of(state):
    return state.model if hasattr(state, "model") else state.global_model_weights


def numbers(value):
    """All numbers in a struct, as one list."""
    leaves = [np.asarray(leaf) for leaf in ft.tree_leaves(value)]
    return [float(x) for leaf in leaves if leaf.dtype.kind in "fib" for x in leaf.ravel()]
