"""One system's ways to clip and sum per-example gradients. Usage: run_per_example.py SYSTEM WORKLOAD BATCH

Every system may use all cores. The peers also try the batch in parts, whose gradients fit into the cache.
"""

import functools
import json
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from timing import alternate
from workloads import WORKLOADS

CLIP = 1.0
CORES = len(os.sched_getaffinity(0))


def part_sizes(size):
    return sorted({size, *(part for part in (8, 16, 64) if size % part == 0)})


def fedtypes_ways(workload, x, y):
    import models

    import fedtypes as ft

    batch_type = models.datasets(workload)[0].element_type
    model = models.model(workload, batch_type)
    weights = ft.learning.ModelWeights(tuple(workload.initial_weights()), ())

    def clipped(weights, example):
        _, gradients = model.loss_and_gradients(weights, ft.tree_map(lambda a: a[None], example))
        norm = np.sqrt(sum(np.sum(np.square(g)) for g in gradients))
        return [g * np.minimum(1, CLIP / norm) for g in gradients]

    @ft.numpy_computation(ft.type_from_tensors(weights), batch_type)
    def total(weights, batch):
        return [np.sum(g, 0) for g in ft.vmap(clipped, (None, 0))(weights, batch)]

    executor = ft.LocalExecutor(CORES, server_mesh=ft.Mesh(CORES))

    def way():
        with executor:
            return total(weights, {"x": x, "y": y})

    return {"vmap": way}


def jax_ways(workload, x, y):
    import jax
    import jax.numpy as jnp

    def loss(w, x, y):
        if workload.name == "mlp":
            x = jax.nn.relu(jax.nn.relu(x @ w[0] + w[1]) @ w[2] + w[3])
        else:
            x = jax.lax.conv_general_dilated(
                x[None], w[0], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
            x = jax.nn.relu(x + w[1]).reshape(14, 2, 14, 2, -1).max((1, 3)).ravel()
        return -jax.nn.log_softmax(x @ w[-2] + w[-1])[y]

    @jax.jit
    def total(w, x, y):
        gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(w, x, y)
        norms = jnp.sqrt(sum(jnp.sum(jnp.square(g), range(1, g.ndim)) for g in gradients))
        return [jnp.tensordot(jnp.minimum(1, CLIP / norms), g, 1) for g in gradients]

    @jax.jit
    def add(w, sums, x, y):
        return [a + b for a, b in zip(sums, total(w, x, y))]

    @jax.jit
    def scanned(w, xs, ys):
        return jax.lax.scan(lambda sums, part: (add(w, sums, *part), None), zeros, (xs, ys))[0]

    def stepped(parts):
        return jax.block_until_ready(functools.reduce(lambda sums, part: add(w, sums, *part), parts, zeros))

    def threaded(parts):
        return [
            sum(map(np.asarray, shares))
            for shares in zip(*pool.map(stepped, [parts[i::CORES] for i in range(CORES)]))
        ]

    w, pool = [jnp.asarray(a) for a in workload.initial_weights()], ThreadPoolExecutor(CORES)
    zeros, whole = [jnp.zeros_like(a) for a in w], (jnp.asarray(x), jnp.asarray(y))
    ways = {"whole": lambda: jax.block_until_ready(total(w, *whole))}
    for size in part_sizes(len(y))[:-1]:
        xs, ys = (a.reshape(-1, size, *a.shape[1:]) for a in whole)
        ways[f"scan of {size}"] = lambda xs=xs, ys=ys: jax.block_until_ready(scanned(w, xs, ys))
        ways[f"steps of {size}"] = functools.partial(stepped, list(zip(xs, ys)))
        ways[f"threads of {size}"] = functools.partial(threaded, list(zip(xs, ys)))
    return ways


def torch_module(workload):
    import torch
    from torch import nn

    if workload.name == "mlp":
        module = nn.Sequential(
            nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
        )
        weights = [a.T for a in workload.initial_weights()]
    else:
        module = nn.Sequential(
            nn.Conv2d(1, 32, 5, padding=2), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(6272, 10)
        )
        kernel, bias, dense, last = workload.initial_weights()
        weights = [kernel.transpose(3, 2, 0, 1), bias, dense.reshape(196, 32, 10).T.reshape(10, -1), last]
    with torch.no_grad():
        for parameter, value in zip(module.parameters(), weights, strict=True):
            parameter.copy_(torch.from_numpy(value))
    return module


def opacus_ways(workload, x, y):
    import torch
    from opacus.grad_sample.utils import wrap_model
    from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    warnings.filterwarnings("ignore", "Full backward hook")
    x, y = torch.from_numpy(x), torch.from_numpy(y).long()
    x = x.reshape(-1, 1, 28, 28) if x.ndim == 4 else x

    def make(mode, size, layout):
        is_ghost = mode == "ghost"
        module = torch_module(workload).to(memory_format=getattr(torch, layout))
        module = wrap_model(
            module, mode, loss_reduction="sum", **({"max_grad_norm": CLIP} if is_ghost else {})
        )
        optimizer = (DPOptimizerFastGradientClipping if is_ghost else DPOptimizer)(
            torch.optim.SGD(module.parameters()),
            noise_multiplier=0,
            max_grad_norm=CLIP,
            expected_batch_size=len(y),
            loss_reduction="sum",
        )
        loss = torch.nn.CrossEntropyLoss(reduction="sum")
        loss = DPLossFastGradientClipping(module, optimizer, loss, "sum") if is_ghost else loss

        def way():
            sums = None
            for inputs, labels in zip(x.split(size), y.split(size)):
                optimizer.zero_grad(set_to_none=True)
                loss(module(inputs), labels).backward()
                if not is_ghost:
                    optimizer.clip_and_accumulate()
                found = [p.grad if is_ghost else p.summed_grad for p in module.parameters()]
                sums = found if sums is None else torch._foreach_add(sums, found)
            return sums

        return way

    layouts = ["contiguous_format", "channels_last"][: 2 if x.ndim == 4 else 1]
    return {
        f"{mode} of {size}{', channels last' * (layout == 'channels_last')}": make(mode, size, layout)
        for mode in ("hooks", "ew", "ghost")
        for size in part_sizes(len(y))
        for layout in layouts
        if (mode, layout) != ("ew", "channels_last")  # PyTorch's expanded weights fail in that layout.
    }


def main(system, name, size):
    workload = WORKLOADS[name]
    x, y = (np.concatenate(column)[: int(size)] for column in zip(*workload.client_examples()))
    ways = {"fedtypes": fedtypes_ways, "jax": jax_ways, "opacus": opacus_ways}[system](workload, x, y)
    norms = {
        label: sum(np.sum(np.square(np.asarray(g), dtype=float)) for g in way()) ** 0.5
        for label, way in ways.items()
    }
    for label, seconds in alternate(ways, turns=2, calls=3).items():
        print(json.dumps({"system": f"{system} {label}", "seconds": seconds, "norm": norms[label]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
