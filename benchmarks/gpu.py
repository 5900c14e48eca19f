"""fedtypes on a GPU, beside a PyTorch loop and a hand-vmapped JAX round. It needs the extras gpu and torch.

It also runs the CIFAR-10 set-up of pfl-research whole. All data is generated. Each system has a process of
its own, since JAX takes most of a GPU's memory. One that outlasts its share of ten minutes has failed.
"""

import argparse
import dataclasses
import json
import math
import statistics
import subprocess
import sys
import time

import numpy as np
import torch
from paper_models import TASKS
from run_paper_models import timed

MODELS = ("cifar_cnn", "resnet18_gn", "transformer", "char_lstm")
SECONDS, ROUNDS = 580, 4
SETUP = {"clients": 1000, "examples": 50, "batch_size": 10}


def distance(trained, initial):
    """How far the weights have moved. Equal distances show that the systems did the same work."""
    return math.sqrt(sum(np.sum(np.square(np.asarray(a, np.float64) - b)) for a, b in zip(trained, initial)))


def fed_avg(task, batch_type):
    import fedtypes as ft

    model = ft.learning.from_torch_module(task.build(), batch_type, torch.nn.CrossEntropyLoss())
    return ft.algorithms.build_weighted_fed_avg(model, ft.learning.optimizers.build_sgdm(task.learning_rate))


def run_fedtypes(name, task, options):
    import fedtypes as ft

    examples = task.client_examples()
    clients = [ft.Dataset.from_tensor_slices({"x": x, "y": y}).batch(task.batch_size) for x, y in examples]
    process = fed_avg(task, clients[0].element_type)
    with ft.LocalExecutor(1, backend="xla", precision=options.precision) as executor:
        states = [process.initialize()]
        initial = process.get_model_weights(states[0]).trainable
        # A call returns once the device has finished it.
        seconds = timed(lambda: states.append(process.next(states.pop(), clients).state), ROUNDS)
        trained = process.get_model_weights(states[0]).trainable
    return seconds, distance(*map(ft.tree_leaves, (trained, initial))), executor.hardware


def run_jax(name, task, options):
    import gpu_jax
    import jax

    jax.config.update("jax_default_matmul_precision", "highest" if options.precision == "highest" else "high")
    initial = gpu_jax.from_torch(task.build())
    states, data = [jax.device_put(initial)], jax.device_put(gpu_jax.padded(task))
    next_round = gpu_jax.fed_avg_round(gpu_jax.MODELS[name], task.learning_rate)
    seconds = timed(lambda: states.append(jax.block_until_ready(next_round(states.pop(), data))), ROUNDS)
    return seconds, distance(*map(jax.tree.leaves, (states[0], initial))), jax.devices()[0].device_kind


def run_torch(name, task, options):
    """One client after the other, with all data and weights on the device, and no wait inside a round."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = options.precision == "tf32"
    module = task.build().to(device)
    own = [p.data for p in module.parameters()]
    server, initial = [p.clone() for p in own], [p.cpu().numpy().copy() for p in own]
    sgd = torch.optim.SGD(module.parameters(), task.learning_rate, foreach=True)
    clients = [
        list(zip(*(torch.from_numpy(column).to(device).split(task.batch_size) for column in client)))
        for client in task.client_examples()
    ]

    def next_round():
        total = [torch.zeros_like(p) for p in own]
        for batches in clients:
            torch._foreach_copy_(own, server)
            for x, y in batches:
                sgd.zero_grad()
                torch.nn.functional.cross_entropy(module(x), y).backward()
                sgd.step()
            torch._foreach_add_(total, own)
        server[:] = torch._foreach_div(total, len(clients))  # All clients are of one size.
        if device.type == "cuda":
            torch.cuda.synchronize()

    seconds = timed(next_round, ROUNDS)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
    return seconds, distance([p.cpu() for p in server], initial), hardware


def run_setup(name, task, options):
    """All counts: conversion, compilation, the upload, and each round's sampling and shuffling."""
    import fedtypes as ft

    rng, count = np.random.default_rng(0), SETUP["clients"] * SETUP["examples"]
    labels = rng.integers(task.classes, size=count)
    images = rng.standard_normal((count, *task.input_shape), "f")
    images += rng.standard_normal((task.classes, *task.input_shape), "f")[labels] / 4
    start = time.perf_counter()
    data = ft.simulation.ClientData.from_arrays(
        {"x": images, "y": labels}, np.arange(count) // SETUP["examples"]
    )
    sampler = ft.simulation.UniformSampler(SETUP["clients"], task.clients)
    selection = ft.simulation.ClientSelection(data, sampler, batch_size=SETUP["batch_size"], shuffle=True)
    process = fed_avg(task, selection.element_type)
    with ft.LocalExecutor(1, backend="xla", precision=options.precision) as executor:
        state = process.initialize()
        for number in range(1, options.setup_rounds + 1):
            state, metrics = process.next(state, selection(number))
    return time.perf_counter() - start, float(metrics["train"]["loss"]), executor.hardware


RUNS = {"fedtypes": run_fedtypes, "torch": run_torch, "jax": run_jax, "setup": run_setup}


def measure(system, name, seconds):
    """What the system's run gives, or None if it fails or takes longer."""
    command = [sys.executable, __file__, *sys.argv[1:], "--only", system, name]
    try:
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=seconds).stdout
    except subprocess.SubprocessError as error:
        print(f"{system} on {name}: {error}", file=sys.stderr)
        return None
    return json.loads(output.splitlines()[-1])


def compare(name, results):
    """The table's row, and whether all systems ran and did the same work."""
    seconds = {system: statistics.median(found[0][1:]) for system, found in results.items() if found}
    moved = [found[1] for found in results.values() if found]
    is_fair = len(moved) == len(results) and math.isclose(min(moved), max(moved), rel_tol=5e-2)
    cells = [f"{1e3 * seconds[system]:.1f} ms" if system in seconds else "failed" for system in results]
    cells += [f"{seconds[peer] / seconds['fedtypes']:.2f}" if is_fair else "" for peer in ("torch", "jax")]
    cells.append(f"{results['fedtypes'][0][0]:.1f} s" if results["fedtypes"] else "")
    return f"| {name} | {' | '.join(cells)} | {', '.join(f'{x:.4g}' for x in moved)} |", is_fair


def main(options):
    deadline, hardware, is_sound = time.monotonic() + SECONDS, {}, True

    def share(parts):
        return max(1, (deadline - time.monotonic()) / parts)

    if setup := measure("setup", "cifar_cnn", share(4)):
        seconds, loss, hardware["fedtypes"] = setup
        print(
            f"CIFAR-10 set-up: {options.setup_rounds} rounds in {seconds:.1f} s, to a loss of {loss:.3f}.\n"
        )
    print("| model | fedtypes | PyTorch | JAX | times as fast as PyTorch | as JAX | first round | moved |")
    print("|---" * 8 + "|")
    for left, name in zip(range(len(options.models), 0, -1), options.models):
        limit = share(left)  # The three systems seldom need it each, and the deadline still holds.
        results = {
            system: measure(system, name, min(limit, share(1))) for system in ("fedtypes", "torch", "jax")
        }
        hardware |= {system: found[2] for system, found in results.items() if found}
        row, is_fair = compare(name, results)
        print(row, flush=True)
        is_sound &= is_fair
    print("", *(f"{system} ran on {where}." for system, where in hardware.items()), sep="\n")
    if not (setup and is_sound):
        sys.exit("a system failed, or did other work than the rest")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precision", choices=["highest", "tf32"], default="highest", help="for all systems")
    parser.add_argument("--clients", type=int, default=50, help="in a cohort")
    parser.add_argument("--setup-rounds", type=int, default=1500)
    parser.add_argument("--only", nargs=2, metavar=("SYSTEM", "MODEL"), help="run this alone, and print JSON")
    options = parser.parse_args()
    if options.only is None:
        main(options)
    else:
        system, name = options.only
        print(
            json.dumps(RUNS[system](name, dataclasses.replace(TASKS[name], clients=options.clients), options))
        )
