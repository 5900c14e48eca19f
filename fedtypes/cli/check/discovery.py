"""Finds the names of the computations in a module. A process is any object that holds some."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import attrs
import numpy as np

from fedtypes.cli.sources import Source
from fedtypes.core.language.computation import Computation
from fedtypes.core.language.datasets.dataset import Dataset
from fedtypes.core.language.higher_order import HigherOrder
from fedtypes.core.language.recovery import POISON, Poisoned
from fedtypes.core.spans import Span
from fedtypes.core.types import Type

_MAX_DEPTH = 4
_OPAQUE = (int, float, str, np.ndarray, Dataset, Type, FunctionType, ModuleType)  # These hold none.


@attrs.frozen(eq=False)
class Definition:
    """A computation, and how it is reached in a file: `train`, `process.next`, `by_name[adam].next`.

    Attributes:
        mechanism: That of its process, if it is the round of a private one.
        is_named: Whether the name leads to it from a checked file. If not, it only labels it.
        is_step: Whether other computations call it, and nothing runs it alone.
    """

    source: Source
    name: str
    computation: Computation | HigherOrder
    mechanism: Any = None
    is_named: bool = True
    is_step: bool = False

    @property
    def traced(self) -> Computation:
        """What has the graph."""
        return self.computation._generic if isinstance(self.computation, HigherOrder) else self.computation

    @property
    def is_private(self) -> bool:
        return self.name.startswith("_")

    @property
    def span(self) -> Span:
        return getattr(self.computation, "_span", None) or Span(str(self.source.path), 1)


def definitions_in(source: Source, namespace: Mapping[str, Any]) -> Iterator[Definition]:
    """The computations that the top-level names of a module lead to."""

    def search(name: str, value: Any, above: tuple[int, ...]) -> Iterator[Definition]:
        if issubclass(type(value), Computation | HigherOrder):
            yield Definition(source, name, value)
        elif value is not POISON and id(value) not in above and len(above) < _MAX_DEPTH:
            for step, part in _parts(value, namespace.get("__name__")):
                yield from search(name + step, part, (*above, id(value)))

    for name, value in list(namespace.items()):
        if name.isidentifier() and not name.startswith("__"):
            yield from search(name, value, ())


def _parts(value: Any, module: str | None) -> Iterable[tuple[str, Any]]:
    """What `value` holds, and the step to each. It runs no code of objects that are not processes."""
    kind: Any = type(value)
    if issubclass(kind, _OPAQUE):
        return ()
    if issubclass(kind, dict):
        return ((f"[{key}]", item) for key, item in dict.items(value) if type(key) in (str, int, float, bool))
    if kind in (list, tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    if issubclass(kind, type) and value.__module__ != module:
        return ()
    held = dict(zip(getattr(kind, "_fields", ()), value)) if issubclass(kind, tuple) else {}
    held |= vars(value) if kind.__dictoffset__ else {}
    held |= _read(value, _descriptors(kind, MemberDescriptorType))
    if any(issubclass(type(part), Computation) for part in held.values()):
        held |= _read(value, _descriptors(kind, property))
    return ((f".{name}", part) for name, part in held.items() if not str(name).startswith("_"))


@functools.lru_cache(maxsize=256)
def _descriptors(kind: Any, sort: type) -> list[str]:
    found = (name for base in kind.__mro__ for name, member in vars(base).items() if isinstance(member, sort))
    return [name for name in found if not name.startswith("__")]


def _read(value: Any, names: Iterable[str]) -> dict[str, Any]:
    found = {}
    for name in names:
        with contextlib.suppress(Exception, Poisoned):
            found[name] = getattr(value, name)
    return found
