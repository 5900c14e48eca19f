"""Contexts in which PyTorch runs a module as fedtypes needs it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedtypes.learning.frameworks.aten.rules.random import FIXED_NORMAL, FIXED_UNIFORM
from fedtypes.learning.frameworks.source import seeds


@contextlib.contextmanager
def seeded(device: Any, key: int) -> Iterator[None]:
    """Draws PyTorch's random numbers from `key`, and afterwards restores the user's generators."""
    (seed,) = seeds(key, 1)
    if device.type == "cpu":
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    else:
        count = getattr(torch, device.type).device_count()
        with torch.random.fork_rng(devices=range(count), device_type=device.type):
            torch.manual_seed(seed)
            yield


class FixedDraws(TorchDispatchMode):  # type: ignore[misc]
    """Replaces random draws by the values that a conversion takes without a key: dropout keeps everything."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        match op.overloadpacket.__name__:
            case "bernoulli" | "bernoulli_":
                result.fill_(1)
            case "rand" | "rand_like" | "uniform_" as name:
                low, high = _two_settings(name, args)
                result.fill_(low + (high - low) * FIXED_UNIFORM)
            case "randn" | "randn_like" | "normal_" as name:
                mean, deviation = _two_settings(name, args)
                result.fill_(mean + deviation * FIXED_NORMAL)
        return result


def _two_settings(name: str, args: Any) -> tuple[float, ...]:
    given = tuple(args[1:]) if name.endswith("_") else ()
    return given + (0, 1)[len(given) :]


class SingleRow(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Lets batch norm train on one value for each channel, as a client's last batch may have.

    PyTorch refuses that. Here the value is its own mean, and the running statistics stay.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            function is torch.nn.functional.batch_norm
            and kwargs["training"]
            and args[0].numel() == args[0].shape[1]
        ):
            x, weight, bias = args[0] * 0, kwargs["weight"], kwargs["bias"]
            x = x if weight is None else x * weight.view_as(x)
            return x if bias is None else x + bias.view_as(x)
        return function(*args, **kwargs)


@contextlib.contextmanager
def plain_attention() -> Iterator[None]:
    """Turns off the fast path of `TransformerEncoder`, which gives other values at padded steps."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
