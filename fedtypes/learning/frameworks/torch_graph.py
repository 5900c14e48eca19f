"""Traces a PyTorch module with `torch.fx`, and replays its graph in native operations."""

import copy
import functools
import operator
from collections.abc import Callable
from typing import Any

import attrs
from torch import fx, nn

import fedtypes as ft
from fedtypes.core.errors import FedtypesError
from fedtypes.core.tensor.array import Array
from fedtypes.core.types.leaves import count_leaves, unflatten
from fedtypes.learning.frameworks import torch_functions, torch_modules
from fedtypes.learning.frameworks.source import NativeForward, Unconvertible
from fedtypes.learning.frameworks.torch_functions import plain
from fedtypes.learning.model import ForwardOutput
from fedtypes.learning.weights import ModelWeights, by_name

# Modules whose `forward` only calls a function, so that tracing them needs no rule of their own.
_TRANSPARENT = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Embedding, nn.LayerNorm, nn.GroupNorm, nn.Identity, nn.Flatten),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Dropout, nn.Dropout2d),
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Hardtanh, nn.Softplus),
    *(nn.Sigmoid, nn.Tanh, nn.Softmax, nn.LogSoftmax),
)


class _Tracer(fx.Tracer):  # type: ignore[misc]
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: Any, qualified_name: str) -> bool:
        return type(module) not in _TRANSPARENT and bool(super().is_leaf_module(module, qualified_name))


class _Root(nn.Module):  # type: ignore[misc]
    """Gives a module one argument, a flat list, so that `torch.fx` leaves its defaults alone."""

    def __init__(self, module: Any, x_type: ft.Type, call: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.module, self._x_type, self._call = module, x_type, call

    def forward(self, leaves: Any) -> Any:
        return self._call(
            self.module, unflatten(self._x_type, (leaves[i] for i in range(count_leaves(self._x_type))))
        )


def convert(
    module: Any, names: ModelWeights, x_type: ft.Type, call: Callable[[Any, Any], Any]
) -> NativeForward:
    """The module's forward pass in native operations. `call(module, x)` is how it takes its inputs."""
    programs = {
        mode: _Program.trace(_Root(copy.deepcopy(module), x_type, call).train(mode)) for mode in (False, True)
    }

    def forward(weights: ModelWeights, x: Any, training: bool, key: Array) -> ForwardOutput:
        current = by_name(names, weights)
        predictions = programs[training].replay(current, x, key)
        return ForwardOutput(predictions, None, tuple(current[name] for name in names.non_trainable))

    return forward


@attrs.frozen
class _Program:
    """The graph of a module in one mode, and the name of each weight by the identity of its tensor."""

    root: Any
    graph: Any
    names: dict[int, str]

    @staticmethod
    def trace(root: Any) -> "_Program":
        tensors = [*root.module.named_parameters(), *root.module.named_buffers()]
        try:
            graph = _Tracer().trace(root)
        except Exception as error:  # The module's own code runs here, and may raise anything.
            first_line = str(error).partition("\n")[0]
            raise Unconvertible(f"torch.fx cannot trace it: {first_line}") from error
        return _Program(root, graph, {id(tensor): name for name, tensor in tensors})

    def replay(self, weights: dict[str, Array], x: Any, key: Array) -> Array:
        """The module's result. New values of its buffers go into `weights`."""
        values: dict[Any, Any] = {}
        for index, node in enumerate(self.graph.nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return plain(args[0])
            if node.op == "placeholder":
                values[node] = ft.tree_leaves(x)
                continue
            what, rule = self._rule(node, weights, ft.ops.random.fold_in(key, index))
            try:
                values[node] = rule(*args, **kwargs)
            except (TypeError, ValueError, AttributeError, IndexError) as error:
                if isinstance(error, FedtypesError) and not isinstance(error, TypeError):
                    raise  # The data is at fault, and not the conversion.
                raise Unconvertible(f"{what}: {getattr(error, 'message', error)}") from error
            if kwargs.get("inplace") or what.endswith("_`"):
                values[node.args[0]] = values[node]
        raise AssertionError("a graph ends with its output")

    def _rule(self, node: Any, weights: dict[str, Array], key: Array) -> tuple[str, Callable[..., Any]]:
        """What to call a node in a message, and the function that does what it does."""
        if node.op in ("call_function", "call_method"):
            name = node.target if node.op == "call_method" else node.target.__name__
            home = (
                "torch" if node.op == "call_method" else getattr(node.target, "__module__", None) or "torch"
            )
            is_known = home.split(".")[0] in ("torch", "_operator", "builtins", "math")
            return f"`{name}`", torch_functions.rule(name if is_known else f"{home}.{name}", key)
        target = operator.attrgetter(node.target)(self.root)
        if node.op == "get_attr":
            name = self.names.get(id(target))
            return (
                node.target,
                lambda: ft.ops.asarray(target.numpy(force=True)) if name is None else weights[name],
            )
        tensors = [*target.named_parameters(remove_duplicate=False), *target.named_buffers()]
        own = {part: self.names[id(tensor)] for part, tensor in tensors}
        return type(target).__name__, functools.partial(_call_module, target, own, weights, key)


def _call_module(
    module: Any, names: dict[str, str], weights: dict[str, Array], key: Array, /, *args: Any, **kwargs: Any
) -> Any:
    own = {part: weights[name] for part, name in names.items()}
    result = torch_modules.rule(module)(module, own, key, *args, **kwargs)
    weights.update({names[part]: value for part, value in own.items()})
    return result
