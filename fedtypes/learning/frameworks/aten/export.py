"""Exports a module with its unknown sizes left open."""

import contextlib
import io
import logging
import math
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from fedtypes.learning.frameworks.source import Unconvertible

_RECURRENT = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "tanh", torch.rnn_relu: "relu"}

# PyTorch finds the shapes of a recurrent layer by unrolling it, which is slow and fixes the number of steps.
# So the graph gets this operator in its place, which has shapes and nothing else.
_LIBRARY = torch.library.Library("fedtypes", "FRAGMENT")
_LIBRARY.define(
    "recurrent(str cell, Tensor input, Tensor[] states, Tensor[] weights, bool has_biases, int layers, "
    "float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)


def _recurrent_shapes(cell: str, x: Any, states: list[Any], *settings: Any) -> list[Any]:
    *_, bidirectional, _ = settings
    output = x.new_empty(*x.shape[:2], states[0].shape[-1] * (1 + bidirectional))
    return [output, *map(torch.empty_like, states)]


_LIBRARY.impl("recurrent", _recurrent_shapes, "Meta")


def _max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PyTorch's own fixes the length, and that for images does not."""

    def pair(first: int, second: Any) -> tuple[int, Any]:
        return first, second[0] if isinstance(second, list | tuple) else second

    window = pair(1, kernel_size)
    if isinstance(window[1], torch.SymInt) and window[1] == input.shape[-1] and padding == 0:
        return torch.nn.functional.adaptive_max_pool1d(input, 1)
    steps = window if stride in (None, (), []) else pair(1, stride)
    settings = window, steps, pair(0, padding), pair(1, dilation)
    return torch.nn.functional.max_pool2d(input.unsqueeze(-2), *settings, *args, **kwargs).squeeze(-2)


class _Intercept(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees the calls that the graph would record badly, or not at all."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.register_hook:
            raise Unconvertible("it puts a gradient hook on a tensor")
        if function == torch.Tensor.data.__get__:
            return args[0].detach()
        if function == torch.Tensor.data.__set__:
            args[0].detach().copy_(args[1])
            return None
        if function in (torch.max_pool1d, torch.nn.functional.max_pool1d):
            return _max_pool1d(*args, **(kwargs or {}))
        if function in _RECURRENT and isinstance(args[3], bool):  # A packed sequence has other arguments.
            x, states, *rest = args
            states = [states] if isinstance(states, torch.Tensor) else list(states)
            return tuple(torch.ops.fedtypes.recurrent(_RECURRENT[function], x, states, *rest))
        return function(*args, **(kwargs or {}))


class _Root(torch.nn.Module):  # type: ignore[misc]
    """Gives a module flat arguments and results, and reports the tensor attributes that it assigns."""

    def __init__(
        self,
        module: Any,
        function: Callable[[Sequence[Any]], Sequence[Any]],
        on_assignment: Callable[[str], None],
    ) -> None:
        super().__init__()
        self.module, self._function, self._on_assignment = module, function, on_assignment

    def _tensor_attributes(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value
            for path, part in self.module.named_modules(prefix="module")
            for name, value in vars(part).items()
            if isinstance(value, torch.Tensor)
        }

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        buffers = [(part._buffers, dict(part._buffers)) for part in self.module.modules()]
        attributes = self._tensor_attributes()
        with _Intercept():
            outputs = tuple(self._function(inputs))
        for name, value in self._tensor_attributes().items():
            if value is not attributes.get(name):
                self._on_assignment(name)
        # The graph has writes into a buffer, and would miss an assignment of another tensor.
        for now, before in buffers:
            for name, buffer in before.items():
                if buffer is not None and now.get(name) is not buffer:
                    now[name] = buffer.copy_(now[name].detach())
        return outputs


def export(
    module: Any,
    function: Callable[[Sequence[Any]], Sequence[Any]],
    inputs: Sequence[Any],
    shapes: Sequence[Sequence[int | None]],
) -> Any:
    """The `ExportedProgram` of a function that calls `module`, for inputs like these of the given shapes."""
    if torch.__version__ < "2.6":  # PyTorch's version compares by its numbers.
        raise Unconvertible(f"conversion needs PyTorch 2.6 or newer, found {torch.__version__}")
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size is None}
        for shape in shapes
    )
    assigned: set[str] = set()
    try:
        with quiet(), _exportable_batch_norms(module), _symbolic_sqrt(), torch.enable_grad():
            root = _Root(module, function, assigned.add)
            exported = torch.export.export(root, tuple(inputs), dynamic_shapes=(dynamic,), strict=False)
    except Unconvertible:
        raise
    except Exception as error:  # The module's own code runs here, and may raise anything.
        raise Unconvertible(f"torch.export cannot trace it: {_cause(error)}") from error
    constants = exported.graph_signature.inputs_to_lifted_tensor_constants
    used = {constants.get(node.name) for node in exported.graph.nodes if node.users}
    if carried := sorted(used & assigned):
        raise Unconvertible(
            f"it carries `{carried[0].removeprefix('module.')}` from call to call, and not in a buffer"
        )
    return exported


def _cause(error: Exception) -> str:
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        return "its Python code depends on the values in a tensor"
    if "Constraints violated" in str(error):
        return "its Python code depends on a size that the input type leaves unknown"
    return str(error).partition("\n")[0]


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Hides what PyTorch says while it traces. A failure is no error here, and the description reports it."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@contextlib.contextmanager
def _symbolic_sqrt() -> Iterator[None]:
    """Lets `math.sqrt` take an unknown size, which it would otherwise fix."""
    plain = math.sqrt
    math.sqrt = lambda x: x**0.5 if isinstance(x, torch.SymInt) else plain(x)
    try:
        yield
    finally:
        math.sqrt = plain


@contextlib.contextmanager
def _exportable_batch_norms(module: Any) -> Iterator[None]:
    """With `momentum=None`, batch norm makes a Python number of its counter, which stops an export."""
    layers = [
        layer
        for layer in module.modules()
        if type(layer).forward is _BatchNorm.forward
        and (layer.momentum is None and layer.training and layer.track_running_stats)
    ]
    for layer in layers:
        layer.forward = types.MethodType(_cumulative_batch_norm, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _cumulative_batch_norm(layer: Any, x: Any) -> Any:
    running = layer.running_mean, layer.running_var
    of_batch = [statistic.clone() for statistic in running]
    output = torch.nn.functional.batch_norm(x, *of_batch, layer.weight, layer.bias, True, 1.0, layer.eps)
    count = layer.num_batches_tracked.add_(1)
    for statistic, value in zip(running, of_batch):
        statistic.add_((value - statistic) / count)
    return output
