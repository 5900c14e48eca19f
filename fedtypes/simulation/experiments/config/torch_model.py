"""The model of a config that names a PyTorch module."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedtypes import learning
from fedtypes.core.containers import describe
from fedtypes.core.extras import require
from fedtypes.core.signatures import signature_of
from fedtypes.simulation.experiments.config.imports import IMPORT_PATH, import_callable
from fedtypes.simulation.experiments.config.toml import config_error, inline


def torch_model(
    input_type: Any,
    module: str,
    loss: Any,
    metrics: Sequence[Any] = (),
    *,
    arguments: Mapping[str, Any] | None = None,
    device: str | None = None,
    convert: bool = True,
    num_classes: int | None = None,
    seed: int = 0,
) -> learning.Model:
    """`from_torch_module` of what the import path `module` names.

    That is a module, or a class or function that makes one. It gets `arguments`, and `num_classes` if it has
    such a parameter, and draws its weights from `seed`.
    """
    torch = require("torch", "torch")
    if not isinstance(module, str) or not IMPORT_PATH.fullmatch(module):
        raise config_error(f"`module` must be a text of the form module:name, found {inline(module)}")
    if not isinstance(arguments, Mapping | None):
        raise config_error(f"`arguments` must be a table, found {inline(arguments)}")
    torch.manual_seed(seed)  # Before the import, which may make the module itself.
    made = import_callable(module, "module")
    if not isinstance(made, torch.nn.Module):
        keywords = _keywords(module, made, arguments or {}, num_classes)
        torch.manual_seed(seed)  # Again, as the second run of a sweep imports nothing.
        made = made(**keywords)
    elif arguments:
        raise config_error(f"{module} is a module already, so it takes no `arguments`")
    if not isinstance(made, torch.nn.Module):
        raise config_error(f"{module} must give a `torch.nn.Module`, found {describe(made)}")
    return learning.from_torch_module(made, input_type, loss, metrics, device=device, convert=convert)


def _keywords(
    name: str, maker: Callable[..., Any], arguments: Mapping[str, Any], num_classes: int | None
) -> dict[str, Any]:
    signature = signature_of(maker)
    takes_classes = num_classes is not None and "num_classes" in signature.parameters
    keywords = {**({"num_classes": num_classes} if takes_classes else {}), **arguments}
    try:
        signature.bind(**keywords)
    except TypeError as error:
        raise config_error(f"the `arguments` do not fit {name}: {error}") from None
    return keywords
