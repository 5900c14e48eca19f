"""Finds what a module does besides its operators. An export would lose that, and a trial may not show it."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import fedtypes as ft
from fedtypes.core.errors import FedtypesValueError
from fedtypes.learning.frameworks.source import Unconvertible

_NUMPY_GENERATORS = (np.random.Generator, np.random.RandomState)


def check_exportable(module: Any, forward: Callable[[], Any]) -> None:
    """Raises `Unconvertible` if `forward`, a training pass of `module`, has such an effect."""
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks:
            raise Unconvertible(f"{name} has a gradient hook")
    for name, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:
            raise Unconvertible(f"{name or 'it'} has a backward hook")
    before = _python_state(module)
    for node in autograd_nodes(forward()):
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            raise Unconvertible(f"`{node.name().removesuffix('Backward')}` has a backward pass of its own")
    if (after := _python_state(module)) != before:  # A first call may fill a cache.
        forward()
        if changed := [name for name, value in _python_state(module).items() if after.get(name) != value]:
            raise Unconvertible(f"each call changes {changed[0]}, outside PyTorch")


def autograd_nodes(result: Any) -> Iterator[Any]:
    """The steps of the backward pass from a struct of tensors."""
    waiting = [leaf.grad_fn for leaf in ft.tree_leaves(result)]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [before for before, _ in node.next_functions]
            yield node


def _python_state(module: Any) -> dict[str, Any]:
    """The states of random generators, and the integers that may count calls."""
    state: dict[str, Any] = {"`random`": random.getstate(), "`np.random`": _generator_state(np.random)}
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            label = f"`{path}.{name}`" if path else f"`{name}`"
            if isinstance(value, int | float):
                state[label] = repr(value)
            elif isinstance(value, (random.Random, *_NUMPY_GENERATORS)):
                state[label] = _generator_state(value)
    return state


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_modern = isinstance(generator, np.random.Generator)
    return repr(generator.bit_generator.state if is_modern else generator.get_state())


def check_self_contained(original: Any, result: Any) -> None:
    """Raises if the copy of a module gave `result` by way of the original's parameters, which never train."""
    names = {id(parameter): name for name, parameter in original.named_parameters()}
    for node in autograd_nodes(result):
        if (name := names.get(id(getattr(node, "variable", None)))) is not None:
            raise FedtypesValueError(
                f"a hook or another function reaches {name} in your module, and not in the copy that trains",
                hint="reach it through `self`, or through the module that the hook is given",
            )
