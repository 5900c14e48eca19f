"""Runs functions as the ops' references define them, as their expansions do, and as PyTorch does."""

import numpy as np
import pytest

import fedtypes as ft
from fedtypes.core.graph.builder import build_graph, copy_node
from fedtypes.core.graph.evaluator import evaluate
from fedtypes.core.graph.nodes import Shaped
from fedtypes.core.graph.replay import rebuild
from fedtypes.core.tensor.array import TracedArray
from fedtypes.core.tensor.backward import expand


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def with_derivatives(function, count):
    """The result of `function`, and two orders of gradients with respect to its `count` arguments."""
    every = tuple(range(count))

    def first(*args):
        return ft.grad(lambda *args: np.sum(np.sin(function(*args))), every)(*args)

    def all_orders(*args):
        second = ft.grad(lambda *args: sum(np.sum(np.sin(g)) for g in first(*args)), every)(*args)
        return [function(*args), *first(*args), *second]

    return all_orders


def in_torch(function, arrays):
    """What `with_derivatives` should give."""
    torch = pytest.importorskip("torch")
    args = [torch.tensor(x, requires_grad=True) for x in arrays]
    result = function(*args)
    first = torch.autograd.grad(result.sin().sum(), args, create_graph=True)
    second = torch.autograd.grad(sum(g.sin().sum() for g in first), args)
    return [x.detach().numpy() for x in (result, *first, *second)]


def by_expansions(function, arrays):
    def rule(node, inputs, params):
        return expand(node.op, inputs, params) if node.op.expand else copy_node(node, inputs, params)

    types = [Shaped(x.dtype, x.shape) for x in arrays]
    graph = build_graph(types, lambda *args: [y.variable for y in function(*map(TracedArray, args))]).graph
    expanded = rebuild(graph, rule)
    assert not any(node.op.expand for node in expanded.nodes)
    return evaluate(expanded, arrays)


def assert_matches_torch(ours, theirs, arrays, types=None):
    """Holds values and derivatives to PyTorch's, by references and by expansions."""
    expected, function = in_torch(theirs, arrays), with_derivatives(ours, len(arrays))
    computation = ft.numpy_computation(
        lambda *args: function(*args), *types or map(ft.type_from_tensors, arrays)
    )
    for found in (computation(*arrays), by_expansions(function, arrays)):
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-7, atol=1e-8, strict=True)
    np.testing.assert_allclose(ours(*arrays), expected[0], atol=1e-12)
