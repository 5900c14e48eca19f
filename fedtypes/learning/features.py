"""A model's features: the inputs of its layers, as a forward pass notes them."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from fedtypes.core.checks import check_instance

_noted: ContextVar[dict[str, Any] | None] = ContextVar("features", default=None)


def record_features(layer: str, x: Any) -> None:
    """Notes, in a hand-written forward pass, that `x` is the input of `layer`. It costs nothing at run time.

    Models from layers, Keras and PyTorch note every layer's input by themselves. The first note counts.
    """
    check_instance("layer", layer, str)
    if (noted := _noted.get()) is not None:
        noted.setdefault(layer, x)


@contextlib.contextmanager
def recording() -> Iterator[Mapping[str, Any]]:
    """The features that are noted inside, by layer, in the order in which the layers began."""
    noted: dict[str, Any] = {}
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)
