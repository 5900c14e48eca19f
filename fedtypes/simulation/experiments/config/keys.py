"""The dotted keys of a config's settings, as `--set` takes them."""

from collections.abc import Iterator, Mapping
from typing import Any


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under the dotted key that `--set` would give it."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from flatten(item, join(path, name))
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        for index, item in enumerate(value):
            yield from flatten(item, join(path, str(index)))
    else:
        yield path, value


def join(path: str, name: str) -> str:
    """The dotted key of `name` inside `path`."""
    return f"{path}.{name}" if path else name
