"""How a PyTorch module is checked, copied, switched between modes and called."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

import fedtypes as ft
from fedtypes.core.containers import describe, fields_of
from fedtypes.core.errors import FedtypesTypeError, FedtypesValueError
from fedtypes.core.signatures import signature_of
from fedtypes.learning.frameworks.torch import sharing

_NARROW = (torch.bfloat16, torch.float16)


def tensors_of(module: Any) -> dict[str, Any]:
    """Its parameters and buffers by name. A tied one has only the first of its names."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def check_module(module: Any) -> None:
    """Raises unless this is a module whose weights fedtypes can hold."""
    if not isinstance(module, torch.nn.Module):
        raise FedtypesTypeError(f"expected a torch.nn.Module, found {describe(module)}")
    for name, tensor in tensors_of(module).items():
        if torch.nn.parameter.is_lazy(tensor):
            raise FedtypesValueError(f"{name} has no shape yet", hint="call the module once on a batch")
        if tensor.is_meta:
            raise FedtypesValueError(f"{name} has no values", hint="load the module's weights into memory")
        if tensor.is_complex() or (tensor.is_floating_point() and tensor.element_size() == 1):
            raise FedtypesTypeError(
                f"{name} is {tensor.dtype}, which fedtypes lacks", hint="call `module.float()`"
            )


def narrow_dtypes(module: Any) -> list[str]:
    """The 16-bit float types that its weights have."""
    found = {tensor.dtype for tensor in tensors_of(module).values()}
    return [str(dtype).removeprefix("torch.") for dtype in _NARROW if dtype in found]


def private_copy(module: Any) -> Any:
    """A copy on the CPU, with 16-bit floats widened, and with the gradient hooks that `deepcopy` drops."""
    copied = sharing.copy_module(module).cpu()
    if narrow_dtypes(module):
        copied._apply(lambda tensor: tensor.float() if tensor.dtype in _NARROW else tensor)
    for (name, original), own in zip(module.named_parameters(), copied.parameters()):
        if original._post_accumulate_grad_hooks:
            raise FedtypesValueError(
                f"{name} has a hook on its accumulated gradient, which fedtypes never makes",
                hint="use `register_hook`, or change the gradients in a `ClientRule`",
            )
        for hook in (original._backward_hooks or {}).values() if own.requires_grad else ():
            own.register_hook(hook)
    return copied


def held_in_eval(module: Any) -> list[str]:
    """The names of the parts that the user has switched to `eval()`, and that stay so in training.

    Pretrained modules arrive in `eval()` without anyone's choice, whole or inside a wrapper. So a part counts
    only if its parent is in training mode, and it is a single layer or has no trainable parameter.
    """
    held = []
    for name, part in _outermost_in_eval(module, "") if module.training else ():
        if not any(part.children()) or not any(p.requires_grad for p in part.parameters()):
            held.append(name)
        elif any(isinstance(layer, _NormBase) and layer.track_running_stats for layer in part.modules()):
            warnings.warn(
                f"`{name}` is in eval() but has trainable parameters, so training switches it to train() and "
                "moves its running statistics. To keep them, call train() on it, and eval() on each norm "
                "layer. To move them without this warning, call train() on the whole module.",
                stacklevel=4,
            )
    return held


def _outermost_in_eval(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if child.training:
            yield from _outermost_in_eval(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def call(module: Any, x: Any) -> Any:
    """Calls a module on a tensor. A struct gives its arguments, or one dict if the names are not theirs."""
    fields = fields_of(x)
    if fields is None:
        return module(x)
    if not all(name for name, _ in fields):
        return module(*(value for _, value in fields))
    named = {str(name): value for name, value in fields}
    return module(**named) if _takes_keywords(module, set(named)) else module(named)


def _takes_keywords(module: Any, names: set[str]) -> bool:
    parameters = signature_of(module.forward).parameters.values()
    explicit = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        return names <= explicit
    children = list(module.children())
    if not explicit and len(children) == 1:  # A wrapper that hands everything on, as those of peft do.
        return _takes_keywords(children[0], names)
    return bool(names & explicit) or all(p.kind is p.VAR_KEYWORD for p in parameters)


def predictions_in(result: Any, title: str) -> Any:
    """The `logits` of a module's result if it has some, and otherwise all its tensors."""
    logits = result.get("logits") if isinstance(result, Mapping) else getattr(result, "logits", None)
    if isinstance(logits, torch.Tensor):
        return logits
    result = dict(result) if isinstance(result, Mapping) else result
    leaves = ft.tree_leaves(result)
    if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        found = next((leaf for leaf in leaves if not isinstance(leaf, torch.Tensor)), result)
        raise FedtypesTypeError(
            f"{title} must return a tensor or a struct of tensors, found {describe(found)}"
        )
    return result
